"""Makes each kernel that torch.compile generates an op of the engine's, so that its results can be recomputed.

Without this they would still run right, but every tensor that they touch would become unevictable.
"""

import functools
import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remat import _C


def _watch_cpu_kernels() -> None:
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import CodeCacheFuture, LambdaFuture

    compile_kernel = AsyncCompile.cpp_pybinding

    @functools.wraps(compile_kernel)
    def compile_as_an_op(compiler: Any, argtypes: list[str], source_code: str) -> Any:
        compiled = compile_kernel(compiler, argtypes, source_code)
        parameters = re.search(r"void\s+kernel\(([^)]*)\)", source_code)
        if parameters is None:
            return compiled

        def access(parameter: str) -> _C.Access:
            if "const " in parameter:
                return _C.Access.READ
            return _C.Access.WRITE if re.search(r"\bout_ptr", parameter) else _C.Access.UPDATE

        kernel = _C.Kernel(
            "cpp_fused", [access(each) for each in parameters[1].split(",")], "atomic_add" not in source_code
        )

        def as_an_op(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: kernel.launch(function, args)

        if isinstance(compiled, CodeCacheFuture):
            return LambdaFuture(lambda: as_an_op(compiled.result()))
        return as_an_op(compiled)

    AsyncCompile.cpp_pybinding = compile_as_an_op


def _watch_buffers() -> None:
    import torch._inductor.utils as inductor_utils

    guards = torch._C._dynamo.guards
    guards._empty_strided_cpu = functools.partial(_C.empty_strided, False)
    guards._empty_strided_cuda = functools.partial(_C.empty_strided, True)

    # Inductor takes each input's pointer, only to see whether it is aligned.
    copy_misaligned = inductor_utils.copy_misaligned_inputs

    def copy_misaligned_inputs(inputs: list[Any], indices: Sequence[int], *args: Any, **kwargs: Any) -> Any:
        return copy_misaligned(inputs, _C.possibly_misaligned(inputs, indices), *args, **kwargs)

    inductor_utils.copy_misaligned_inputs = copy_misaligned_inputs
    if hasattr(guards, "copy_if_misaligned"):
        copy = guards.copy_if_misaligned
        guards.copy_if_misaligned = lambda tensor: copy(tensor) if _C.possibly_misaligned([tensor], [0]) else tensor


def install() -> None:
    _watch_buffers()
    _watch_cpu_kernels()
    if importlib.util.find_spec("triton") is not None:
        from remat import _inductor_triton, _triton

        _inductor_triton.install()
        _triton.install()
