"""Tells the engine which module is running, and when an optimizer is."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from remat import _C, _steps
from remat._progress import watcher

Function = TypeVar("Function", bound=Callable[..., Any])

_running_profiles = 0


def not_a_frame_to_compile(function: Function) -> Function:
    """Dynamo may trace through it, but never starts there: all callers would share its few slots for compiled code."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


@contextlib.contextmanager
def noting_shapes() -> Iterator[None]:
    global _running_profiles
    _running_profiles += 1
    try:
        yield
    finally:
        _running_profiles -= 1


def _note_shapes(inputs: object, outputs: object) -> None:
    _C.note_call(
        *([leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)] for tree in (inputs, outputs))
    )


def _note_update(optimizer: torch.optim.Optimizer) -> None:
    _C.leave_optimizer(dict(optimizer.state))
    _steps.note_update(optimizer)


def _note_compiled_updates() -> None:
    """At the first eager call after them: usually `zero_grad`, or else the model's."""
    for optimizer in _steps.take_compiled_updates():
        _note_update(optimizer)


def install() -> None:
    # Global module hooks would do this too, but torch.compile would trace them and warn of them.
    original = torch.nn.Module.__call__
    is_pytorchs = original is torch.nn.Module._wrapped_call_impl
    enter, leave = _C.enter_module, _C.leave_module
    is_tracing = torch.compiler.is_dynamo_compiling
    note_shapes = torch.compiler.disable(_note_shapes)
    after_inference = torch.compiler.disable(watcher.after_inference)
    note_update, note_new = torch.compiler.disable(_note_update), torch.compiler.disable(_steps.note_new)
    compiled_updates, note_compiled_updates = _steps.compiled_updates, torch.compiler.disable(_note_compiled_updates)

    # PyTorch's profiler looks in this function's frames for a variable called `self`.
    @functools.wraps(original)
    @not_a_frame_to_compile
    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(self, *args, **kwargs)
        if compiled_updates:
            note_compiled_updates()
        # Python looks for Ctrl-C after each call, which here would skip leave(). It does not after unpacking.
        (outer,) = map(enter, (self,))
        try:
            # PyTorch's own does no more than this, and its frame would double what this one costs.
            if is_pytorchs and self._compiled_call_impl is None:
                result = self._call_impl(*args, **kwargs)
            else:
                result = original(self, *args, **kwargs)
            if _running_profiles:
                note_shapes((args, kwargs), result)
            if not outer and not torch.is_grad_enabled() and time.monotonic() >= watcher.due_at:
                after_inference()
            return result
        finally:
            leave(outer)

    @not_a_frame_to_compile
    def before_step(*_: object) -> None:
        if not is_tracing():
            _C.enter_optimizer()

    @not_a_frame_to_compile
    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if is_tracing():
            _steps.mark_compiled_update(optimizer)
        else:
            note_update(optimizer)

    initialize = torch.optim.Optimizer.__init__

    @functools.wraps(initialize)
    @not_a_frame_to_compile
    def initialize_and_note(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if not is_tracing():
            note_new(self)

    # No hook follows a step that raises. But each runs within a range for the profiler, which always ends.
    end_range = torch.autograd.profiler.record_function.__exit__

    @functools.wraps(end_range)
    @not_a_frame_to_compile
    def end_range_and_step(self: Any, kind: type[BaseException] | None, *rest: Any) -> Any:
        if kind is not None and self.name.startswith("Optimizer.step#"):
            _C.leave_optimizer({})
        result = end_range(self, kind, *rest)
        if kind is None and not is_tracing() and compiled_updates:
            note_compiled_updates()
        return result

    torch.nn.Module.__call__ = call
    torch.optim.Optimizer.__init__ = initialize_and_note
    torch.autograd.profiler.record_function.__exit__ = end_range_and_step
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
