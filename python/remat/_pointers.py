"""Covers Python's ways to a tensor's bytes, which pass by both the dispatcher and the storage's trap."""

import faulthandler
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.data._utils import signal_handling

from remat import _C
from remat._modules import not_a_frame_to_compile

_is_tracing = torch.compiler.is_dynamo_compiling

# These call data_ptr() only to find tied weights or to check an alignment. They get an address that stands for the
# tensor and never changes, so that saving or loading a model does not keep it on the device. A wrong entry cannot
# corrupt anything: on the CPU such an address reads right, and on a GPU it is invalid.
_COMPARING_CODE = (
    "accelerate.",
    "huggingface_hub.serialization.",
    "peft.tuners.tuners_utils.",
    "safetensors.torch.",
    "torch._dynamo.utils.",
    "torch._tensor.__deepcopy__",
    "torch._tensor._reduce_ex_internal",
    "torch.nn.modules.rnn.",
    "torch.serialization.",
    "transformers.integrations.moe.",
    "transformers.modeling_utils.",
    "transformers.pytorch_utils.",
    "transformers.trainer.",
)
# It also hands the address of a tensor on the CPU to write().
_WRITING_CODE = "safetensors.torch._to"


@functools.lru_cache(maxsize=1024)
def _name_if_comparing(module: str, code: CodeType) -> str | None:
    name = f"{module}.{code.co_name}"
    return name if name.startswith(_COMPARING_CODE) else None


def _comparing_caller(frame: FrameType) -> str | None:
    while (module := frame.f_globals.get("__name__")) == "torch.storage" and frame.f_back is not None:
        frame = frame.f_back  # TypedStorage passes the call on.
    return _name_if_comparing(module, frame.f_code)


def _cover_data_ptr(owner: type) -> None:
    original = owner.data_ptr  # type: ignore[attr-defined]

    @functools.wraps(original)
    @not_a_frame_to_compile
    def data_ptr(self: Any) -> Any:
        if not _is_tracing():
            caller = _comparing_caller(sys._getframe(1))
            if caller is None:
                _C.expose(self, True)
            elif (address := _C.address_to_compare(self, caller.startswith(_WRITING_CODE))) is not None:
                return address
        return original(self)

    owner.data_ptr = data_ptr  # type: ignore[attr-defined]


def _expose_before(owner: type, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    @not_a_frame_to_compile
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # From a GPU, numpy() reads a copy that an op makes.
        if not _is_tracing() and not (name == "numpy" and self.is_cuda):
            _C.expose(self, True)
        return original(self, *args, **kwargs)

    setattr(owner, name, method)


def _borrow_during(owner: type, name: str, *, position: int = 0, writes: bool = False) -> None:
    """The method uses the bytes of its argument at that position, and keeps no pointer."""
    original = getattr(owner, name)

    @functools.wraps(original)
    @not_a_frame_to_compile
    def method(*args: Any, **kwargs: Any) -> Any:
        if _is_tracing() or len(args) <= position:
            return original(*args, **kwargs)
        return _C.call_borrowing(args[position], writes, functools.partial(original, *args, **kwargs))

    setattr(owner, name, method)


def _list_a_copy_if_in_parts() -> None:
    """A few rows may be wanted of a tensor that does not fit."""
    original = torch.Tensor.tolist

    @functools.wraps(original)
    @not_a_frame_to_compile
    def tolist(self: Any) -> Any:
        return original(self.detach().clone() if not _is_tracing() and _C.is_in_parts(self) else self)

    torch.Tensor.tolist = tolist


def _followed_by(function: Callable[..., Any], action: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            action()

    return call


def install() -> None:
    _cover_data_ptr(torch.Tensor)
    _cover_data_ptr(torch.UntypedStorage)
    for name in ("const_data_ptr", "numpy", "__dlpack__"):
        if hasattr(torch.Tensor, name):
            _expose_before(torch.Tensor, name)
    # The second would share the storage's allocator, which is its trap.
    for name in ("resize_", "new"):
        _expose_before(torch.UntypedStorage, name)

    _borrow_during(torch.Tensor, "tolist")
    _list_a_copy_if_in_parts()
    _borrow_during(torch.UntypedStorage, "_write_file")
    _borrow_during(torch.UntypedStorage, "_set_from_file", writes=True)
    _borrow_during(torch._C.PyTorchFileWriter, "write_record", position=2)

    # These take over the signal by which C++ gets the bytes of a tensor on the CPU.
    for owner, name in [
        (faulthandler, "enable"),
        (faulthandler, "disable"),
        (signal_handling, "_set_worker_signal_handlers"),
    ]:
        setattr(owner, name, _followed_by(getattr(owner, name), _C.handle_faults))

    if torch.distributed.is_available():
        group = torch.distributed.ProcessGroup
        group._start_coalescing = _followed_by(group._start_coalescing, lambda: _C.set_coalescing(True))
        group._end_coalescing = _followed_by(group._end_coalescing, lambda: _C.set_coalescing(False))
