"""Runs a script or a module as `python script.py` and `python -m module` do.

runpy's public functions take `__main__` away after the last line, while threads and exit handlers still need it.
"""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from types import ModuleType, TracebackType


def _new_main_module() -> ModuleType:
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    # Under the second name, multiprocessing looks for the classes of what a child sends back.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    return main


def _starts_path_with_a_folder() -> bool:
    return not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))


def _leave_launcher_out_of_traceback() -> None:
    """Python itself then reports the exception, and chooses the exit status."""
    report = sys.excepthook

    def report_from_program(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        sys.excepthook = report
        entry = frames
        while entry is not None:
            if entry.tb_frame.f_globals is globals():
                frames = entry.tb_next
            entry = entry.tb_next
        report(kind, error.with_traceback(frames), frames)

    sys.excepthook = report_from_program


def _run_script(script: str, main: ModuleType) -> None:
    path = os.path.join(os.getcwd(), script)
    is_archive_or_folder = pkgutil.get_importer(path) is not None
    if _starts_path_with_a_folder():
        del sys.path[0]
    if is_archive_or_folder:
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    if _starts_path_with_a_folder():
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader: importlib.machinery.SourceFileLoader | importlib.machinery.SourcelessFileLoader
    if path.endswith(".pyc"):
        loader = importlib.machinery.SourcelessFileLoader("__main__", path)
        code = loader.get_code("__main__")
        assert code is not None
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(code, vars(main))


def run(program: str, arguments: list[str], is_module: bool) -> None:
    main = _new_main_module()
    sys.argv = ["-m" if is_module else program, *arguments]
    try:
        if is_module:
            runpy._run_module_as_main(program)  # type: ignore[attr-defined]  # as the interpreter does
        else:
            _run_script(program, main)
    except SystemExit:
        raise
    except BaseException:
        _leave_launcher_out_of_traceback()
        raise
