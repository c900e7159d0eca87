"""C++ that is bound to Python directly, and not as an op, may read tensors through const pointers and keep them.

So each function and method of such a module first exposes its arguments.
"""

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

# The guard of each function, by that function's id.
_Guards = dict[int, Callable[..., Any]]


def _exposing_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    @not_a_frame_to_compile
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _is_tracing():
            for leaf in tree_leaves((args, kwargs)):
                _C.expose(leaf, False)
        return function(*args, **kwargs)

    return call


def _guard_members(owner: ModuleType | type, home: str, guards: _Guards, seen: set[int]) -> None:
    """`home` names the extension. What it only imports is passed over."""
    seen.add(id(owner))
    for name, member in list(vars(owner).items()):
        if isinstance(member, ModuleType | type):
            defined_in = member.__name__ if isinstance(member, ModuleType) else str(member.__module__)
            if id(member) not in seen and f"{defined_in}.".startswith(f"{home}."):
                _guard_members(member, home, guards, seen)
        elif isinstance(member, BuiltinFunctionType) and isinstance(owner, ModuleType):
            guards[id(member)] = _exposing_arguments(member)
            setattr(owner, name, guards[id(member)])
        # pybind11 keeps a class's functions in these. Of the special ones, only two are usually given tensors.
        elif type(member).__name__ in ("instancemethod", "staticmethod") and (
            not name.startswith("_pybind") and (not name.startswith("__") or name in ("__init__", "__call__"))
        ):
            guard = _exposing_arguments(member.__func__)
            setattr(owner, name, staticmethod(guard) if isinstance(member, staticmethod) else guard)


def _guard_if_extension(module: ModuleType, guards: _Guards) -> None:
    spec = getattr(module, "__spec__", None)
    if spec is None or not isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
        return
    if spec.name.partition(".")[0] in ("torch", "functorch", "remat"):
        return
    if hasattr(ctypes.CDLL(spec.origin, mode=os.RTLD_NOLOAD), "THPVariableClass"):
        _guard_members(module, module.__name__, guards, set())


def _guard_custom_classes() -> None:
    """The methods of torch.classes. Those of TorchScript's modules have the same type, and run only ops."""
    call: Any = torch._C.ScriptMethod.__call__
    guarded = _exposing_arguments(call)

    @functools.wraps(call)
    @not_a_frame_to_compile
    def call_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_custom = self.owner._type().qualified_name().startswith("__torch__.torch.classes.")
        return (guarded if is_custom else call)(self, *args, **kwargs)

    torch._C.ScriptMethod.__call__ = call_method
    torch._C.ScriptClass.__call__ = _exposing_arguments(torch._C.ScriptClass.__call__)


def install() -> None:
    _guard_custom_classes()
    exec_module = importlib.machinery.ExtensionFileLoader.exec_module

    def exec_and_guard(loader: importlib.machinery.ExtensionFileLoader, module: ModuleType) -> None:
        exec_module(loader, module)
        _guard_if_extension(module, {})

    importlib.machinery.ExtensionFileLoader.exec_module = exec_and_guard  # type: ignore[method-assign, assignment]

    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    guards: _Guards = {}
    for module in modules:
        _guard_if_extension(module, guards)
    # `from extension import function` may have bound them already.
    for module in modules if guards else ():
        names = vars(module)
        names.update({name: guards[id(member)] for name, member in names.items() if id(member) in guards})
