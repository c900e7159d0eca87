"""Covers the ways to a tensor's bytes that pass by both the dispatcher and the storage's trap."""

import ctypes
import functools
import importlib.machinery
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from remat import _C
from remat._modules import not_a_frame_to_compile

_is_tracing = torch.compiler.is_dynamo_compiling


def _expose_before(owner: type, name: str) -> None:
    original = getattr(owner, name)
    # From a GPU these read a copy, which an op makes.
    only_on_cpu = name in ("numpy", "tolist")

    @functools.wraps(original)
    @not_a_frame_to_compile
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_tracing() and not (only_on_cpu and self.is_cuda):
            _C.expose(self, True)
        return original(self, *args, **kwargs)

    setattr(owner, name, method)


def _exposing_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    @not_a_frame_to_compile
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _is_tracing():
            for leaf in tree_leaves((args, kwargs)):
                _C.expose(leaf, False)
        return function(*args, **kwargs)

    return call


def _guard_if_extension(module: ModuleType) -> None:
    """C++ that is bound to Python directly, and not as an op, may read tensors through const pointers."""
    spec = getattr(module, "__spec__", None)
    if spec is None or not isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
        return
    if spec.name.partition(".")[0] in ("torch", "functorch", "remat"):
        return
    if not hasattr(ctypes.CDLL(spec.origin, mode=os.RTLD_NOLOAD), "THPVariableClass"):
        return
    for name, member in list(vars(module).items()):
        if isinstance(member, BuiltinFunctionType):
            setattr(module, name, _exposing_arguments(member))


def install() -> None:
    for name in ("data_ptr", "const_data_ptr", "numpy", "tolist", "untyped_storage", "__dlpack__"):
        if hasattr(torch.Tensor, name):
            _expose_before(torch.Tensor, name)
    _expose_before(torch.UntypedStorage, "resize_")

    exec_module = importlib.machinery.ExtensionFileLoader.exec_module

    def exec_and_guard(loader: importlib.machinery.ExtensionFileLoader, module: ModuleType) -> None:
        exec_module(loader, module)
        _guard_if_extension(module)

    importlib.machinery.ExtensionFileLoader.exec_module = exec_and_guard  # type: ignore[method-assign, assignment]
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            _guard_if_extension(module)
