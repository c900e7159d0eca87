"""Finds which of its arguments a Triton kernel may write, from its IR."""

from typing import Any

import torch
from torch._higher_order_ops import triton_kernel_wrap as analysis
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, MockTensor, mangle_type


def _written_in_ir(functions: dict[str, Any], names: list[str]) -> set[str]:
    entry = next(iter(functions))
    analysis.get_tma_stores.reset()
    if hasattr(analysis, "analyze_kernel_mutations"):
        analysis.analyze_kernel_mutations.reset()
        written = analysis.analyze_kernel_mutations(functions, entry, len(names))
        return {name for name, is_written in zip(names, written, strict=True) if is_written}
    analysis.analyze_kernel_access.reset()
    accesses = analysis.analyze_kernel_access(functions, entry, len(names), tuple(names), None)
    return {each.name for each in accesses.read_writes.writes}


def written_arguments(function: JITFunction, bound: dict[str, Any], target: GPUTarget) -> set[str]:
    """The answer holds for any values of the arguments that are neither constexpr nor None.

    PyTorch's own way to the IR takes every number for a constant, and so would miss a store under `if flag:`.
    """
    constants = {
        parameter.name: value
        for parameter, value in zip(function.params, bound.values(), strict=True)
        if parameter.is_constexpr or value is None
    }
    variables = [name for name in bound if name not in constants]
    signature = dict.fromkeys(bound, "constexpr")
    for name in variables:
        value = bound[name]  # Triton would take a real tensor's pointer, and so make it unevictable.
        signature[name] = mangle_type(MockTensor(value.dtype) if isinstance(value, torch.Tensor) else value)

    backend = make_backend(target)
    options = backend.parse_options({})
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    try:
        module = ASTSource(function, signature, constants).make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
        return _written_in_ir(analysis.ttir_to_functions(module), variables)
    except Exception:  # The launch itself reports a kernel that does not compile.
        return set(variables)
