"""Finds the ends of a program's training steps: a step is over once each of its optimizers has updated."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

# An optimizer that has sat out this many updates of another counts as idle. A GAN's generator often sits out five.
_MOST_UPDATES = 10
_NO_BACKWARD = -1

listeners: list[Callable[[], None]] = []


class Step:
    """It knows optimizers by `id`, since a subclass need not be hashable."""

    def __init__(self, last: "Step | None" = None) -> None:
        self.updates: Counter[int] = Counter()
        self.updated: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()
        self.awaited = last.updated if last else self.updated.copy()
        self.last_backward = _NO_BACKWARD


current = Step()
_last_optimizer: weakref.ref[torch.optim.Optimizer] | None = None


def has_optimizer() -> bool:
    return _last_optimizer is not None and _last_optimizer() is not None


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != _NO_BACKWARD)


@functools.cache
def await_new_optimizers() -> None:
    """Without this, an optimizer counts only from its first update."""
    original = torch.optim.Optimizer.__init__

    @functools.wraps(original)
    def initialize(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        current.awaited[id(self)] = self

    torch.optim.Optimizer.__init__ = initialize


def _end_step() -> None:
    global current
    try:
        for listener in list(listeners):
            listener()
    finally:
        current = Step(current)


def note_update(optimizer: torch.optim.Optimizer) -> None:
    global _last_optimizer
    _last_optimizer = weakref.ref(optimizer)
    step, key = current, id(optimizer)
    step.awaited.pop(key, None)
    step.updated[key] = optimizer
    step.updates[key] += 1
    if step.awaited and step.updates[key] < _MOST_UPDATES:
        return
    if not is_in_backward():
        _end_step()
    elif step.last_backward != torch._C._current_graph_task_id():
        # Ended here, the next step would begin with activations whose lineage it has not seen.
        step.last_backward = torch._C._current_graph_task_id()
        torch.autograd.Variable._execution_engine.queue_callback(_end_step)
