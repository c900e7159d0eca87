"""Gives a process that the program has started its budget, once that process imports PyTorch.

Every Python that the program starts runs this file, whatever its version and its packages. So it imports next to
nothing, and its annotations are quoted.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_VARIABLE = "REMAT_LAUNCHER_SETTINGS"


def _take_budget() -> None:
    if not os.environ.get(_VARIABLE):
        return
    try:
        from remat._launcher import processes
    except ImportError as error:
        sys.stderr.write(f"remat: process {os.getpid()} has no budget, since {sys.executable} says: {error}\n")
    else:
        processes.start_child()


class _ImportWatcher:
    """Waits for the end of the import of torch, or of remat if that is what imports torch."""

    def __init__(self) -> None:
        self._is_finding = False

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in ("torch", "remat") or self._is_finding:
            return None
        from importlib.util import find_spec

        self._is_finding = True
        try:
            spec = find_spec(name)
        finally:
            self._is_finding = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        # A program may also find the spec only to see whether PyTorch is installed.
        def execute_and_take_budget(module: "ModuleType") -> None:
            if module.__name__ != name or self not in sys.meta_path:
                return execute(module)
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            execute(module)
            _take_budget()

        spec.loader.exec_module = execute_and_take_budget  # type: ignore[method-assign]
        return spec


def _run_hidden_sitecustomize() -> None:
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


# Inductor builds the PYTHONPATH of its workers and its probes from sys.path, so this also keeps those out.
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(os.path.abspath(__file__))]
if "torch" in sys.modules:
    _take_budget()
elif os.environ.get(_VARIABLE):
    sys.meta_path.insert(0, _ImportWatcher())
_run_hidden_sitecustomize()
