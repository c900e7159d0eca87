"""Lets torch.save write a model that is larger than the budget.

It first takes every tensor's storage, which would bring all of them to the device for good, and only then writes them.
So a tensor that may wait on the host hands it a stand-in, which is copied from the tensor when its turn comes.
"""

import contextvars
import functools
from typing import Any

import torch

from remat import _C

_BEFORE_PYTORCHS_TAGGERS = 7
# By the identity of each real storage, so that tensors which share one still do. It is None outside torch.save.
_StandIns = dict[int, torch.UntypedStorage]
_stand_ins: contextvars.ContextVar[_StandIns | None] = contextvars.ContextVar("stand_ins", default=None)


def storage_that_may_wait_on_host(tensor: object) -> tuple[int, torch.Tensor] | None:
    """The identity of such a tensor's storage, and a flat view of all of it. Nothing is brought back."""
    if type(tensor) is not torch.Tensor or not _C.may_wait_on_host(tensor):
        return None
    if tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return None
    storage = torch._C.TensorBase.untyped_storage(tensor)  # with no hook
    count, left_over = divmod(storage.nbytes(), tensor.element_size())
    return None if left_over else (storage._cdata, tensor.detach().as_strided([count], [1], 0))


def _stand_in_for(tensor: torch.Tensor, stand_ins: _StandIns) -> torch.UntypedStorage | None:
    if not (found := storage_that_may_wait_on_host(tensor)):
        return None
    identity, whole = found
    if identity not in stand_ins:
        stand_in = stand_ins[identity] = torch.UntypedStorage(whole.nbytes, device="meta")
        # torch.save reads any storage that is not on the CPU through this method.
        vars(stand_in).update(cpu=lambda: whole.to("cpu", copy=True).untyped_storage(), remat_device=str(tensor.device))
    return stand_ins[identity]


def install() -> None:
    save, reduce = torch.serialization._save, torch.Tensor._reduce_ex_internal

    @functools.wraps(save)
    def save_in_turn(*args: Any, **kwargs: Any) -> Any:
        outside = _stand_ins.set({})
        try:
            return save(*args, **kwargs)
        finally:
            _stand_ins.reset(outside)

    @functools.wraps(reduce)
    def reduce_with_stand_in(tensor: torch.Tensor, protocol: int) -> Any:
        stand_ins = _stand_ins.get()
        stand_in = None if stand_ins is None else _stand_in_for(tensor, stand_ins)
        if stand_in is None:
            return reduce(tensor, protocol)
        alias = tensor.detach().requires_grad_(tensor.requires_grad)
        vars(alias)["untyped_storage"] = lambda: stand_in
        return reduce(alias, protocol)

    torch.serialization._save = save_in_turn
    torch.Tensor._reduce_ex_internal = reduce_with_stand_in
    torch.serialization.register_package(
        _BEFORE_PYTORCHS_TAGGERS, lambda storage: getattr(storage, "remat_device", None), lambda *_: None
    )
