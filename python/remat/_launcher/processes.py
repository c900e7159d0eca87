"""Gives the budget to the launcher's process and to each that descends from it, but not to PyTorch's own workers."""

import atexit
import contextvars
import functools
import logging
import multiprocessing.spawn
import os
import sys
from multiprocessing.process import BaseProcess
from types import FunctionType
from typing import Any

import remat
from remat import _budget, _checkpointing, _fusion, _progress
from remat._launcher import settings
from remat._launcher.recording import StepRecording, is_first_rank
from remat._launcher.settings import Settings

# A process that runs a function of one of these loads data or compiles.
_WORKER_MODULES = ("torch.utils.data.", "torchdata.", "torch._inductor.")

_is_starting_worker = contextvars.ContextVar("is_starting_worker", default=False)
_settings: Settings | None = None
_recordings: list[StepRecording] = []  # The last is this process's. To drop a parent's would remove its open trace.
_started_process = 0  # A fork copies these, so it is told apart by its id.
_launcher_process = 0


def start_launcher(given: Settings, device: str | None) -> None:
    """With no device, the budget goes to the first GPU that this process uses."""
    global _launcher_process
    _stop()  # This launcher may have been started under another.
    _start(given, device)
    _launcher_process = os.getpid()
    given.pass_on()


def start_child() -> None:
    """A GPU that the command names is the launcher's alone, since ranks that shared it would miss their own."""
    inherited = settings.inherited()
    if inherited is not None and _started_process != os.getpid():
        _start(inherited, "cpu" if inherited.on_cpu else None)


def _start(given: Settings, device: str | None) -> None:
    global _settings, _started_process
    _log_to_stderr()
    _progress.logger.setLevel(logging.ERROR if given.is_quiet else logging.INFO if is_first_rank() else logging.WARNING)
    _checkpointing.is_skipped = given.skips_checkpointing
    _fusion.is_on_by_default = given.fuses
    if device is None:
        _budget.set_budget_at_first_gpu_use(given.budget_bytes, host=given.host_budget)
    else:
        remat.set_budget(given.budget_bytes, host=given.host_budget, device=device)
    _settings, _started_process = given, os.getpid()
    _recordings.append(StepRecording(given))
    if given.forecasts or given.prints_stats or given.report or given.trace:
        _budget.choose_for(device, _recordings[-1].start)
    _install()


@functools.cache
def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("remat: %(message)s"))
    _progress.logger.addHandler(handler)
    _progress.logger.propagate = False  # or else a program that sets up logging would show each line twice


def _stop() -> None:
    global _settings
    _budget.stop_waiting_for_gpu()
    if _settings is not None and _settings.on_cpu:
        remat.clear_budget("cpu")
    _settings = None
    settings.disinherit()


def _finish() -> None:
    global _settings
    given, _settings = _settings, None
    if given is None or _started_process != os.getpid():
        return
    if given.prints_stats:
        _print_stats()
    _recordings[-1].finish()
    profile = _recordings[-1].profile
    if (given.forecasts or given.prints_stats) and profile is not None and is_first_rank():
        forecast = profile.forecast or "remat: a step has too many ops for a forecast"
        print(forecast, file=sys.stdout if given.forecasts else sys.stderr, flush=True)


def _print_stats() -> None:
    is_launcher = _launcher_process == os.getpid()
    devices = _budget.budgeted_devices()
    if is_launcher and not devices:
        print("remat: the program's first process used no GPU", file=sys.stderr)
    for stats in map(remat.stats, devices):
        if is_launcher:
            print(stats, file=sys.stderr)
        elif stats.ops:
            # In one piece, since the ranks end together.
            print(f"Process {os.getpid()}:\n{stats}\n", end="", file=sys.stderr, flush=True)


def _is_worker(process: BaseProcess) -> bool:
    """A pool's process has the function that sets it up among its arguments."""
    for part in (vars(process).get("_target"), *vars(process).get("_args", ())):
        function = part.func if isinstance(part, functools.partial) else part
        if isinstance(function, FunctionType) and (function.__module__ or "").startswith(_WORKER_MODULES):
            return True
    return False


def _tell_spawned_workers() -> None:
    """A spawned process imports the program, and so PyTorch, before it learns what it is to run."""
    start, get_preparation_data = BaseProcess.start, multiprocessing.spawn.get_preparation_data

    @functools.wraps(start)
    def start_and_note(process: BaseProcess) -> None:
        outside = _is_starting_worker.set(_is_worker(process))
        try:
            start(process)
        finally:
            _is_starting_worker.reset(outside)

    @functools.wraps(get_preparation_data)
    def get_data_and_tell(name: str) -> dict[str, Any]:
        data = get_preparation_data(name)
        return data | {"remat": settings.Disinheritance()} if _is_starting_worker.get() else data

    BaseProcess.start = start_and_note  # type: ignore[method-assign, assignment]
    multiprocessing.spawn.get_preparation_data = get_data_and_tell


def _follow_forks() -> None:
    """A fork ends any budget and imports nothing anew. It also ends with no exit handlers."""
    bootstrap = BaseProcess._bootstrap  # type: ignore[attr-defined]

    @functools.wraps(bootstrap)
    def bootstrap_with_budget(process: BaseProcess, /, *args: Any, **kwargs: Any) -> Any:
        if _is_worker(process):
            _stop()
        else:
            start_child()
        try:
            return bootstrap(process, *args, **kwargs)
        finally:
            _finish()

    BaseProcess._bootstrap = bootstrap_with_budget  # type: ignore[attr-defined]


@functools.cache
def _install() -> None:
    atexit.register(_finish)
    _tell_spawned_workers()
    _follow_forks()
