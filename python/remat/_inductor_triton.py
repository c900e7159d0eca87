"""Makes each Triton kernel that Inductor launches an op of the engine's: its own, its templates and the user's."""

import functools
import re
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from remat import _C
from remat._triton import TritonKernel
from remat._triton_effects import Effects, effects_of, is_pointer

# Other kinds of kernel may leave a part of an output as it was.
_FILLING = (HeuristicType.POINTWISE, HeuristicType.REDUCTION, HeuristicType.PERSISTENT_REDUCTION)
_GENERATED_NAME = re.compile(r"(in|out|in_out)_ptr\d+")


class Description(NamedTuple):
    access: list[_C.Access]
    repeats: bool
    escaped: list[int]


def _effects_of_any_config(autotuner: CachingAutotuner) -> Effects | None:
    configs = [result.config for result in autotuner.compile_results] + list(autotuner.configs or ())
    device = autotuner.device_props
    try:
        # A kernel that was compiled in another process has come without its Python function.
        function = autotuner.fn if autotuner.fn.fn is not None else autotuner._reload_kernel().fn
        metas = [autotuner._create_compile_meta(config) for config in configs]
    except Exception:  # The kernel runs all the same.
        return None
    target = GPUTarget(device.type, device.cc, device.warp_size or 32)
    found = []
    for meta in metas:
        constants = {name: value for name, value in meta["constants"].items() if name in function.arg_names}
        effects = effects_of(function, meta["signature"], constants, target, meta["num_warps"])
        if effects is None:
            return None
        found.append(effects)
    if not found:
        return None
    return Effects(
        frozenset().union(*(effects.written for effects in found)),
        frozenset().union(*(effects.escaped for effects in found)),
        all(effects.repeats for effects in found),
    )


def describe(autotuner: CachingAutotuner, arguments: Sequence[Any]) -> Description:
    """The names that Inductor makes up say what a kernel does with a buffer. For any other name the IR does."""
    # A launch leaves out the constexpr parameters, and may add a grid after the others.
    names = [parameter.name for parameter in autotuner.fn.params if not parameter.is_constexpr]
    tensors = {name for name, value in zip(names, arguments, strict=False) if isinstance(value, torch.Tensor)}
    if tensors != {name for name in names if is_pointer(autotuner.triton_meta["signature"].get(name))}:
        return Description([_C.Access.UPDATE] * len(arguments), repeats=False, escaped=[])

    mutated = {*autotuner.mutated_arg_names, *autotuner.reset_to_zero_arg_names}
    is_generated = autotuner.heuristic_type != HeuristicType.USER_AUTOTUNE
    is_settled = is_generated and all(_GENERATED_NAME.fullmatch(name) for name in tensors)
    effects = None if is_settled else _effects_of_any_config(autotuner)
    if effects is None:
        inputs = {name for name in tensors if is_generated and name.startswith("in_ptr")}
        repeats = is_generated and "atomic_" not in autotuner.fn.src and "lookback" not in autotuner.fn.src
        effects = Effects(frozenset(tensors - inputs), frozenset(), repeats)

    def access(name: str) -> _C.Access:
        if name in mutated:
            return _C.Access.UPDATE
        if name not in effects.written:
            return _C.Access.READ
        fills = autotuner.heuristic_type in _FILLING and name.startswith("out_ptr")
        return _C.Access.OVERWRITE if fills else _C.Access.UPDATE

    return Description([*map(access, names)], effects.repeats, [*map(names.index, effects.escaped)])


def _kernel_for(autotuner: CachingAutotuner, arguments: Sequence[Any]) -> TritonKernel | None:
    # A tensor in a tuple or a descriptor is exposed when Triton takes its pointer, which cannot be in an op.
    if not all(value is None or isinstance(value, torch.Tensor | int | float) for value in arguments):
        return None
    name = autotuner.inductor_meta.get("kernel_name", autotuner.fn.__name__)
    return TritonKernel(name, *describe(autotuner, arguments))


def install() -> None:
    run = CachingAutotuner.run
    kernels: weakref.WeakKeyDictionary[CachingAutotuner, TritonKernel | None] = weakref.WeakKeyDictionary()

    @functools.wraps(run)
    def run_as_an_op(autotuner: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
        try:
            kernel = kernels[autotuner]
        except KeyError:
            kernel = kernels[autotuner] = _kernel_for(autotuner, args)
        if kernel is None:
            return run(autotuner, *args, **kwargs)
        # A first launch times each config. Inductor's own kernels then update copies, but a user's the real tensors.
        is_tuning = kwargs.get("benchmark_run", False) or (
            len(autotuner.launchers) != 1 and autotuner.heuristic_type == HeuristicType.USER_AUTOTUNE
        )
        return kernel.launch(functools.partial(run, autotuner, **kwargs), args, is_tuning)

    CachingAutotuner.run = run_as_an_op
