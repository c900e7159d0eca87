"""Gives the budget to the launcher's process and to each that descends from it, but not to PyTorch's own workers."""

import atexit
import contextvars
import functools
import multiprocessing.spawn
import os
import sys
from multiprocessing.process import BaseProcess
from types import FunctionType
from typing import Any

import remat
from remat import _budget
from remat._launcher import settings
from remat._launcher.settings import Settings

# A process that runs a function of one of these loads data or compiles.
_WORKER_MODULES = ("torch.utils.data.", "torchdata.", "torch._inductor.")

_is_starting_worker = contextvars.ContextVar("is_starting_worker", default=False)
_settings: Settings | None = None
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
    if device is None:
        _budget.set_budget_at_first_gpu_use(given.budget_bytes, host=given.host_budget_bytes)
    else:
        remat.set_budget(given.budget_bytes, host=given.host_budget_bytes, device=device)
    _settings, _started_process = given, os.getpid()
    _install()


def _stop() -> None:
    global _settings
    _budget.stop_waiting_for_gpu()
    if _settings is not None and _settings.on_cpu:
        remat.clear_budget("cpu")
    _settings = None
    settings.disinherit()


def _print_stats() -> None:
    global _settings
    given, _settings = _settings, None
    if given is None or not given.prints_stats or _started_process != os.getpid():
        return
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
            _print_stats()

    BaseProcess._bootstrap = bootstrap_with_budget  # type: ignore[attr-defined]


@functools.cache
def _install() -> None:
    atexit.register(_print_stats)
    _tell_spawned_workers()
    _follow_forks()
