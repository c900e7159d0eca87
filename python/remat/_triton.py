"""Makes each launch of a Triton kernel, such as Liger's, an op of the engine's."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, MockTensor, mangle_type

from remat import _C
from remat._triton_effects import Effects, effects_of, is_pointer

_MOST_VARIANTS = 4096
_DEFAULT_WARPS = 4
_is_tuning = contextvars.ContextVar("is_tuning", default=False)


class TritonKernel:
    """A kernel as the engine knows it. `escaped` has the positions of the arguments whose address it may keep."""

    def __init__(self, name: str, access: list[_C.Access], repeats: bool, escaped: Iterable[int] = ()) -> None:
        self._usual = _C.Kernel(name, access, repeats)
        # An autotuner runs a kernel thousands of times on the same tensors. Recomputing must not go through those.
        self._tuning = _C.Kernel(name, access, False)
        self._escaped = tuple(escaped)

    def launch(self, function: Callable[..., Any], arguments: tuple[Any, ...], is_tuning: bool) -> Any:
        for position in self._escaped:
            if isinstance(arguments[position], torch.Tensor):
                arguments[position].data_ptr()  # which keeps it in place
        return (self._tuning if is_tuning else self._usual).launch(function, arguments)


def effects_of_launch(
    function: JITFunction, values: Sequence[Any], target: GPUTarget, num_warps: int = _DEFAULT_WARPS
) -> Effects:
    """They hold for any values of the arguments that are neither constexpr nor None."""
    signature, constants, tensors = {}, {}, set()
    for parameter, value in zip(function.params, values, strict=True):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        if isinstance(value, torch.Tensor):
            tensors.add(parameter.name)
            value = MockTensor(value.dtype)  # Triton would take a real tensor's pointer, and so make it unevictable.
        signature[parameter.name] = parameter.annotation_type or mangle_type(value)
    effects = effects_of(function, signature, constants, target, num_warps)
    if effects is None:
        return Effects(frozenset(tensors), frozenset(), repeats=False)
    # An annotation can make a pointer of an integer.
    has_only_tensors = tensors == {name for name, type_name in signature.items() if is_pointer(type_name)}
    return Effects(effects.written, effects.escaped, effects.repeats and has_only_tensors)


def _describe(function: JITFunction, values: Sequence[Any], num_warps: int) -> TritonKernel:
    effects = effects_of_launch(function, values, driver.active.get_current_target(), num_warps)
    access = [_C.Access.WRITE if name in effects.written else _C.Access.READ for name in function.arg_names]
    return TritonKernel(function.__name__, access, effects.repeats, map(function.arg_names.index, effects.escaped))


def _variant_of(function: JITFunction, values: Sequence[Any]) -> tuple[Hashable, ...] | None:
    """What the kernel's effects can depend on. It is None for a launch that cannot be an op."""
    variant = []
    for parameter, value in zip(function.params, values, strict=True):
        kind = type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            variant.append(value.dtype)
        elif parameter.is_constexpr and value is not inspect.Parameter.empty:
            variant.append(value)
        elif value is None or isinstance(value, (int, float)):
            variant.append(kind)
        else:
            # A tensor in a tuple or a descriptor is exposed when Triton takes its pointer, which cannot be in an op.
            return None
    return tuple(variant)


def _watch_launches() -> None:
    run = JITFunction.run
    kernels: dict[Hashable, TritonKernel] = {}

    @functools.wraps(run)
    def run_as_an_op(function: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        options = dict(kwargs)
        values = (*args, *[options.pop(each.name, each.default) for each in function.params[len(args) :]])
        variant = None if warmup or len(values) > len(function.params) else _variant_of(function, values)
        if variant is None:
            return run(function, *args, grid=grid, warmup=warmup, **kwargs)
        num_warps = kwargs.get("num_warps") or _DEFAULT_WARPS
        key = (function, variant, num_warps)
        kernel = kernels.get(key)
        if kernel is None:
            if len(kernels) >= _MOST_VARIANTS:
                kernels.clear()
            kernel = kernels[key] = _describe(function, values, num_warps)
        # A grid's function may read variables that change before a recomputation.
        fixed_grid = tuple(grid(dict(zip(function.arg_names, values, strict=True)))) if callable(grid) else grid
        # triton.set_allocator sets a context variable, which autograd's threads would lack when they recompute.
        in_context = contextvars.copy_context().run
        launch = functools.partial(in_context, run, function, grid=fixed_grid, warmup=False, **options)
        return kernel.launch(launch, values, _is_tuning.get())

    JITFunction.run = run_as_an_op


def _watch_tuning() -> None:
    time_config = Autotuner._bench

    @functools.wraps(time_config)
    def time_as_tuning(autotuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        outside = _is_tuning.set(True)
        try:
            return time_config(autotuner, *args, **kwargs)
        finally:
            _is_tuning.reset(outside)

    Autotuner._bench = time_as_tuning


def install() -> None:
    _watch_launches()
    _watch_tuning()
