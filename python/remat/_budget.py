"""Setting and clearing a device's budget."""

import contextlib
import operator
from collections.abc import Iterator
from typing import TypeAlias

import torch

from remat import _C, _cuda, _hooks

Device: TypeAlias = torch.device | str | int | None
Size: TypeAlias = int | float | str | None

_last_budgeted: str | None = None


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
        raise RuntimeError('PyTorch sees no GPU. For a budget on the CPU, give device="cpu" or --device cpu')
    index = torch.cuda.current_device() if named.index is None else named.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"there is no {named}: PyTorch sees {torch.cuda.device_count()}, numbered from 0")
    return f"cuda:{index}"


def name_of_budgeted(device: Device) -> str:
    """The same, but None stands for the device that was last given a budget."""
    if device is None and _last_budgeted is None:
        raise RuntimeError("no budget has been set; call remat.set_budget() first. With None it is the whole device")
    return _last_budgeted if device is None and _last_budgeted is not None else name_of(device)


def _bytes_in(size: Size) -> int | None:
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


def set_budget(size: Size = None, *, host: Size = None, device: Device = None) -> None:
    """Keeps the device's tensors and workspaces within `size`: bytes, text such as "20GiB", or None for all of it.

    With `host`, tensors that do not fit may wait in that much of the host's memory, weights and optimizer state too.
    The device is the current GPU unless one is named. The budget can be changed at any time.
    """
    global _last_budgeted
    count, host_count = _bytes_in(size), _bytes_in(host or None) or 0
    name = name_of(device)
    if name != "cpu" and not _C.has_budget(name):
        _cuda.make_cublas_workspaces(name)
    _hooks.install()
    _C.set_budget(name, count, host_count)
    _last_budgeted = name


def clear_budget(device: Device = None) -> None:
    """Hands the device back to PyTorch's own allocator. Tensors that were made under the budget stay usable."""
    if device is None and _last_budgeted is None:
        return
    name = name_of_budgeted(device)
    if _C.has_budget(name):
        _C.clear_budget(name)


@contextlib.contextmanager
def budget(size: Size = None, *, host: Size = None, device: Device = None) -> Iterator[None]:
    """Sets a budget for a `with` block, and then puts back what was there before."""
    name = name_of(device)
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


def set_policy(policy: str, *, device: Device = None) -> None:
    """Chooses what is evicted: "auto", "dtr", "lru" or "size"."""
    _C.set_policy(name_of_budgeted(device), policy)


def set_recompute_limit(recomputations: int, *, device: Device = None) -> None:
    """The most recomputations that one op may cause before it raises OutOfMemory; 0 for the default."""
    if operator.index(recomputations) < 0:
        raise ValueError(f"the limit is a number of recomputations, not {recomputations}")
    _C.set_recompute_limit(name_of_budgeted(device), recomputations)
