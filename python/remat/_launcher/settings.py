"""The command's settings, and how they reach the processes that the program starts."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Literal

_VARIABLE = "REMAT_LAUNCHER_SETTINGS"  # startup/sitecustomize.py has it too
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


@dataclass(frozen=True)
class Settings:
    budget_bytes: int | None
    host_budget: int | Literal["auto"]
    on_cpu: bool
    prints_stats: bool
    forecasts: bool
    report: str | None
    trace: str | None
    is_quiet: bool
    skips_checkpointing: bool
    fuses: bool

    def pass_on(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self))
        folders = os.environ.get("PYTHONPATH")
        if not folders:
            os.environ["PYTHONPATH"] = _STARTUP_FOLDER
        elif _STARTUP_FOLDER not in folders.split(os.pathsep):
            os.environ["PYTHONPATH"] = _STARTUP_FOLDER + os.pathsep + folders


def inherited() -> Settings | None:
    text = os.environ.get(_VARIABLE)
    return Settings(**json.loads(text)) if text else None


def disinherit() -> None:
    os.environ.pop(_VARIABLE, None)


class Disinheritance:
    """It does as `disinherit` in the process that unpickles it, which need not import remat, and so PyTorch."""

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return exec, (f"import os; os.environ.pop({_VARIABLE!r}, None)",)
