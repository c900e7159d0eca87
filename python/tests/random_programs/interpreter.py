"""Programs, and running them one statement at a time."""

import functools
import gc
from dataclasses import dataclass

import numpy
import torch

from random_programs import prelude

_PRELUDE = {name: value for name, value in vars(prelude).items() if not name.startswith("_")}


@dataclass
class Statement:
    source: str
    # What it may leave half written if it runs out of memory. With none, it has had no effect and can run again.
    spoils: tuple[str, ...] = ()
    # How many blocks it makes immovable, by letting their pointers escape.
    pins: int = 0
    # It raises after remat has given up the bytes that it was to overwrite, so those are recomputed if there is room.
    fails_to_overwrite: bool = False
    # With a host budget it makes sure of its memory first, which a planted failure would belie.
    writes_in_parts: bool = False
    has_threads: bool = False
    # The positions of earlier statements without which it would be forbidden, and not just fail.
    needs: tuple[int, ...] = ()

    @functools.cached_property
    def code(self):
        # The traceback of a crash then shows the statement.
        return compile(self.source, f"<{self.source.splitlines()[0]}>", "exec")


def is_generator_state(name):
    return name.startswith("s")


def extent(value):
    """The addresses of all the memory that a tensor or an array lies in. For plain runs only: it takes the pointer."""
    if isinstance(value, prelude.Pointer):
        value = value.owner
    if isinstance(value, numpy.ndarray):
        last = sum((size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True))
        return range(value.ctypes.data, value.ctypes.data + last + value.itemsize)
    storage = value.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _extents(value):
    if isinstance(value, torch.nn.Module):
        return [each for parameter in value.parameters() for each in _extents(parameter)]
    if isinstance(value, torch.optim.Optimizer):
        return []
    has_gradient = isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None
    return [extent(value), extent(value.grad)] if has_gradient else [extent(value)]


def share_memory(first, second):
    return first is second or any(
        ours.start < theirs.stop and theirs.start < ours.stop for ours in _extents(first) for theirs in _extents(second)
    )


class Interpreter:
    """A program's variables. Leaving the `with` block frees them."""

    def __init__(self, device, is_plain):
        self._globals = _PRELUDE | {"device": device}
        if is_plain:  # The profiler sees only its own thread.
            self._globals["in_threads"] = lambda *functions: [function() for function in functions]
        self._given = len(self._globals)
        torch.default_generator.manual_seed(0)
        if device != "cpu":
            torch.cuda.manual_seed(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._globals.clear()
        gc.collect()

    def __getitem__(self, name):
        return self._globals[name]

    def names(self):
        return [name for name in list(self._globals)[self._given :] if not name.startswith("_")]

    def execute(self, statement):
        """Returns what the statement has read."""
        prelude.reads.clear()
        exec(statement.code, self._globals)
        return list(prelude.reads)

    def snapshot(self):
        return {name: prelude.contents(self[name]) for name in self.names() if not is_generator_state(name)}

    def aliases_of(self, names):
        live = self.names()
        values = [self[name] for name in names if name in live]
        return {*names, *(name for name in live if any(share_memory(self[name], value) for value in values))}
