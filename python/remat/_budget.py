"""Setting and clearing a device's budget."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch

from remat import _C, _cuda, _fusion, _hooks, _host, _progress

Device: TypeAlias = torch.device | str | int | None
Size: TypeAlias = int | float | str | None
HostSize: TypeAlias = Size  # or "auto"
HostBytes: TypeAlias = int | Literal["auto"]

NO_GPU = 'PyTorch sees no GPU. For a budget on the CPU, give device="cpu" or --device cpu'


@dataclass
class _WaitingBudget:
    """The launcher's, until the process shows which GPU is its own."""

    count: int | None
    host_count: HostBytes
    # What the program has set for it meanwhile. Each takes the device's name.
    choices: list[Callable[[str], None]]
    # Those of a thread that is in no op and no mode.
    included_keys: torch._C.DispatchKeySet = field(default_factory=torch._C._dispatch_tls_local_include_set)
    excluded_keys: torch._C.DispatchKeySet = field(default_factory=torch._C._dispatch_tls_local_exclude_set)


_budgeted: list[str] = []  # The last is the default.
_waiting: _WaitingBudget | None = None


class OutOfMemory(torch.OutOfMemoryError):  # type: ignore[misc]
    """An op did not fit the budget, even after evicting. All tensors keep their values, and the program can go on."""

    __module__ = "remat"


def name_of(device: Device) -> str:
    """The device's name with its index. None stands for the current GPU."""
    named = torch.device("cuda" if device is None else device)
    if named.type == "cpu":
        return "cpu"
    if named.type != "cuda":
        raise ValueError(f"remat works on cpu and cuda, not on {named}")
    if not torch.cuda.is_available():
        raise RuntimeError(NO_GPU)
    index = torch.cuda.current_device() if named.index is None else named.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"there is no {named}: PyTorch sees {torch.cuda.device_count()}, numbered from 0")
    return f"cuda:{index}"


def name_of_budgeted(device: Device) -> str:
    """The same, but None stands for the device that was last given a budget. Asking about a GPU counts as its use."""
    if device is None and _budgeted:
        return _budgeted[-1]
    if device is None and _waiting is None:
        raise RuntimeError("no budget has been set; call remat.set_budget() first. With None it is the whole device")
    name = name_of(device)
    _place_waiting_budget(name)
    return name


def budgeted_devices() -> list[str]:
    """Those that have or had a budget."""
    return sorted(_budgeted)


def bytes_in(size: Size) -> int | None:
    if size is None:
        return None
    if isinstance(size, str):
        count = _C.parse_bytes(size)
    else:
        count = int(size) if isinstance(size, float) else operator.index(size)
    if count < 1024:
        hint = f'; did you mean "{str(size).strip()}GiB"?' if count > 0 or isinstance(size, float) and size > 0 else ""
        raise ValueError(f"a budget of {size!r} is less than 1 KiB{hint}")
    return min(count, 2**63)


def host_bytes_in(size: HostSize) -> HostBytes:
    return "auto" if isinstance(size, str) and size.strip().lower() == "auto" else bytes_in(size or None) or 0


def _set(name: str, count: int | None, host_count: HostBytes) -> None:
    """A GPU's budget takes the place of one that waits, unless it fails."""
    waiting = None if name == "cpu" else stop_waiting_for_gpu()
    is_new = not _C.has_budget(name)
    try:
        if name != "cpu" and is_new:
            _cuda.make_cublas_workspaces(name)
        _hooks.install()
        host_count = _host.automatic_budget(name) if host_count == "auto" else host_count
        _C.set_budget(name, count, host_count)
    except BaseException:
        if waiting is not None:
            _wait_for_gpu(waiting)
        raise
    if is_new:
        _fusion.start(name)
    _progress.note_budget(name, count, host_count)
    if name not in _budgeted:
        _budgeted.insert(0, name)
    for choose in waiting.choices if waiting is not None else ():
        choose(name)


def _wait_for_gpu(waiting: _WaitingBudget) -> None:
    global _waiting
    _waiting = waiting
    _C.on_first_gpu_use(_place_waiting_budget)


def stop_waiting_for_gpu() -> _WaitingBudget | None:
    global _waiting
    waiting, _waiting = _waiting, None
    if waiting is not None:
        _C.on_first_gpu_use(None)
    return waiting


def _place_waiting_budget(name: str) -> None:
    waiting = _waiting
    if waiting is None or name == "cpu":
        return
    # This may run within an op, under autocast or on a side stream. It must do as it would before the program.
    with (
        torch._C._ForceDispatchKeyGuard(waiting.included_keys, waiting.excluded_keys),
        torch._C.DisableTorchFunction(),
        torch.cuda.stream(torch.cuda.default_stream(name)),
    ):
        _set(name, waiting.count, waiting.host_count)


@contextlib.contextmanager
def _cuda_check_by_nvml() -> Iterator[None]:
    """Otherwise torch.cuda.is_available() starts the driver, which a fork cannot use."""
    variable = "PYTORCH_NVML_BASED_CUDA_CHECK"
    before = os.environ.get(variable)
    os.environ[variable] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before


def set_budget_at_first_gpu_use(size: Size, *, host: HostSize) -> None:
    """It does not start CUDA. So the process can still fork or choose its card, and may never claim one."""
    choices = [] if _waiting is None else _waiting.choices  # A fork keeps its parent's.
    waiting = _WaitingBudget(bytes_in(size), host_bytes_in(host), choices)
    with _cuda_check_by_nvml():  # Inductor asks whether there is a GPU as it is imported.
        _hooks.install()
    _wait_for_gpu(waiting)


def set_budget(size: Size = None, *, host: HostSize = None, device: Device = None) -> None:
    """Keeps the device's tensors and workspaces within `size`: bytes, text such as "20GiB", or None for all of it.

    With `host`, tensors that do not fit may wait in that much of the host's memory, weights and optimizer state too.
    "auto" takes what the machine can spare.
    The device is the current GPU unless one is named. The budget can be changed at any time.
    """
    count, host_count = bytes_in(size), host_bytes_in(host)
    name = name_of(device)
    _set(name, count, host_count)
    _budgeted.remove(name)
    _budgeted.append(name)


def clear_budget(device: Device = None) -> None:
    """Hands the device back to PyTorch's own allocator. Tensors that were made under the budget stay usable."""
    if device is None and not _budgeted:
        stop_waiting_for_gpu()
        return
    name = _budgeted[-1] if device is None else name_of(device)
    if name != "cpu":
        stop_waiting_for_gpu()
    if _C.has_budget(name):
        _C.clear_budget(name)


@contextlib.contextmanager
def budget(size: Size = None, *, host: HostSize = None, device: Device = None) -> Iterator[None]:
    """Sets a budget for a `with` block, and then puts back what was there before."""
    name = name_of(device)
    _place_waiting_budget(name)
    had_one = _C.has_budget(name)
    before = (_C.budget_bytes(name), _C.host_budget_bytes(name)) if had_one else (None, 0)
    set_budget(size, host=host, device=name)
    try:
        yield
    finally:
        if had_one:
            _C.set_budget(name, *before)
        else:
            clear_budget(name)


def choose_for(device: Device, choose: Callable[[str], None]) -> None:
    # At the top of a script this is no sign of which GPU the process will use.
    if _waiting is not None and device is None and not _budgeted:
        _waiting.choices.append(choose)
    else:
        choose(name_of_budgeted(device))


def set_policy(policy: str, *, device: Device = None) -> None:
    """Chooses what is evicted: "auto", "dtr", "lru" or "size"."""
    choose_for(device, lambda name: _C.set_policy(name, policy))


def set_fusion(enabled: bool, *, device: Device = None) -> None:
    """Whether a chain of elementwise ops runs as one kernel. The bits are the same either way. A CPU never fuses."""
    choose_for(device, lambda name: _fusion.choose(name, enabled))


def set_recompute_limit(recomputations: int, *, device: Device = None) -> None:
    """The most recomputations that one op may cause before it raises OutOfMemory; 0 for the default."""
    if operator.index(recomputations) < 0:
        raise ValueError(f"the limit is a number of recomputations, not {recomputations}")
    choose_for(device, lambda name: _C.set_recompute_limit(name, recomputations))
