"""Finds the ends of a program's training steps: a step is over once each of its optimizers has updated."""

import weakref
from collections import Counter
from collections.abc import Callable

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


class _Marks:
    """It has an attribute for each optimizer whose compiled update has yet to be noted."""


current = Step()
_marks = _Marks()
compiled_updates = vars(_marks)
_optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()
_last_optimizer: weakref.ref[torch.optim.Optimizer] | None = None


def has_optimizer() -> bool:
    return _last_optimizer is not None and _last_optimizer() is not None


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != _NO_BACKWARD)


def note_new(optimizer: torch.optim.Optimizer) -> None:
    """An optimizer that is older than the budget counts only from its first update, and never if that is compiled."""
    current.awaited[id(optimizer)] = _optimizers[id(optimizer)] = optimizer


def mark_compiled_update(optimizer: torch.optim.Optimizer) -> None:
    """Dynamo traces this. A call would break the graph, but it repeats a store after each run, with no new guard."""
    setattr(_marks, str(id(optimizer)), True)


def take_compiled_updates() -> list[torch.optim.Optimizer]:
    keys = [int(key) for key in list(compiled_updates) if compiled_updates.pop(key, False)]
    return [optimizer for optimizer in map(_optimizers.get, keys) if optimizer is not None]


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
