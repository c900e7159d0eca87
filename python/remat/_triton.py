"""Makes each launch of a Triton kernel, such as Liger's, an op of the engine's."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from remat import _C
from remat._triton_writes import written_arguments

_MOST_VARIANTS = 4096
_kernels: dict[Hashable, _C.Kernel] = {}


def _may_not_repeat(function: JITFunction, seen: set[int]) -> bool:
    """Whether it or a function that it calls uses atomics, assembly, or an address that it reads from a tensor."""
    seen.add(id(function))
    if any(word in function.src for word in ("atomic_", "inline_asm", "pointer_type")):
        return True
    scope = function.get_capture_scope()
    called = (scope.get(name) for name in function.fn.__code__.co_names + function.fn.__code__.co_freevars)
    return any(
        isinstance(each, JITFunction) and id(each) not in seen and _may_not_repeat(each, seen) for each in called
    )


def _describe(function: JITFunction, bound: dict[str, Any]) -> _C.Kernel:
    # Which arguments a kernel writes can depend on its constants, its dtypes, and which arguments are None.
    variant = tuple(
        repr(value) if parameter.is_constexpr else (type(value), getattr(value, "dtype", None))
        for parameter, value in zip(function.params, bound.values(), strict=True)
    )
    key = (function, variant)
    if key not in _kernels:
        if len(_kernels) == _MOST_VARIANTS:
            _kernels.clear()
        written = written_arguments(function, bound, driver.active.get_current_target())
        access = [_C.Access.WRITE if name in written else _C.Access.READ for name in bound]
        _kernels[key] = _C.Kernel(function.__name__, access, not _may_not_repeat(function, set()))
    return _kernels[key]


def install() -> None:
    run = JITFunction.run
    plain_types = (torch.Tensor, torch.nn.Parameter)

    @functools.wraps(run)
    def run_as_an_op(function: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        bound = dict(zip(function.arg_names, args, strict=False))
        options = dict(kwargs)
        for parameter in function.params[len(args) :]:
            bound[parameter.name] = options.pop(parameter.name, parameter.default)
        # A tensor in a tuple or a descriptor is exposed when Triton takes its pointer, which cannot be within an op.
        is_simple = len(args) <= len(bound) and all(
            type(value) in plain_types or value is None or isinstance(value, int | float) or parameter.is_constexpr
            for parameter, value in zip(function.params, bound.values(), strict=True)
        )
        if warmup or not is_simple:
            return run(function, *args, grid=grid, warmup=warmup, **kwargs)
        # A grid's function may read variables that change before a recomputation.
        fixed_grid = tuple(grid(bound)) if callable(grid) else grid
        launch = functools.partial(run, function, grid=fixed_grid, warmup=False, **options)
        return _describe(function, bound).launch(launch, tuple(bound.values()))

    JITFunction.run = run_as_an_op
