"""Records one step of an unmodified program, for --forecast, --stats, --report and --trace."""

import contextlib
import ctypes
import os
import sys
import threading
import time

import torch

import remat
from remat import _C, _steps
from remat._launcher.settings import Settings

# The first step makes the optimizer's state, and the second is the first that has it.
_LAST_STEP = 3


def is_first_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return bool(torch.distributed.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"


def _stop_program() -> None:
    """It unwinds, so the program's files are closed whole. A backward pass hands the exception to its caller."""
    main = threading.main_thread()
    if threading.current_thread() is not main and not _steps.is_in_backward():
        # Or else the main thread would go on as if training had finished, and perhaps save the model.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(main.ident or 0), ctypes.py_object(SystemExit))
    sys.exit(0)


class StepRecording:
    """Each step up to the last replaces the one before, since the program may end at any of them."""

    def __init__(self, given: Settings) -> None:
        self._given = given
        self._process = os.getpid()
        self._started_at = time.time()
        self._device: str | None = None
        self._steps = 0
        self._updates_in_profile = 0
        self._running: tuple[contextlib.ExitStack, remat.Profile] | None = None
        self.profile: remat.Profile | None = None

    def start(self, device: str) -> None:
        self._device = device
        _steps.listeners.append(self._after_step)
        # A program with no optimizer is one step. That could be long, so --stats alone does not wait for it.
        if self._given.forecasts or self._given.report or self._given.trace:
            self._begin()

    def _begin(self) -> None:
        if self._device is None or not _C.has_budget(self._device):
            return
        blocks = contextlib.ExitStack()
        if self._given.trace and is_first_rank():
            blocks.enter_context(remat.trace(self._given.trace, device=self._device))
        self._running = blocks, blocks.enter_context(remat.profile(device=self._device))

    def _end(self, is_kept: bool) -> None:
        running, self._running = self._running, None
        if running is not None and is_kept:
            running[0].close()
            self.profile, self._updates_in_profile = running[1], _steps.current.updates.total()
        elif running is not None:
            running[0].__exit__(GeneratorExit, GeneratorExit(), None)  # which writes no trace

    def _after_step(self) -> None:
        if self._process != os.getpid() or self._steps == _LAST_STEP:
            return
        self._steps += 1
        self._end(is_kept=True)
        if self._steps < _LAST_STEP:
            return self._begin()
        self._save_report()
        if self._given.forecasts:
            _stop_program()

    def _save_report(self) -> None:
        if self._given.report and self.profile is not None and is_first_rank():
            self.profile.save_report(self._given.report)

    def _has_been_written(self) -> bool:
        """By a child, of which this process is only the launcher."""
        paths = filter(None, (self._given.report, self._given.trace))
        return any(os.path.exists(path) and os.path.getmtime(path) > self._started_at for path in paths)

    def finish(self) -> None:
        if self._steps == _LAST_STEP:
            return
        has_run = self._device is not None and bool(remat.stats(self._device).ops)
        # The last step may still await an idle optimizer.
        is_fuller = self._steps == 0 or _steps.current.updates.total() > self._updates_in_profile
        self._end(is_kept=is_fuller and has_run and not self._has_been_written())
        self._steps = _LAST_STEP
        self._save_report()
