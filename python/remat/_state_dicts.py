"""Copies of a model's tensors, for a writer that would otherwise take raw pointers to all of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from remat import _C


def _copy_outside_any_budget(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return torch.frombuffer(bytearray(storage.nbytes()), dtype=torch.uint8).untyped_storage().copy_(storage)


def _replace_with_copies(_model: torch.nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    for name, tensor in state.items():
        if not name.startswith(prefix) or type(tensor) is not torch.Tensor or not _C.may_wait_on_host(tensor):
            continue
        if tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            continue
        storage = tensor.untyped_storage()
        if storage not in copies:
            copies[storage] = _copy_outside_any_budget(storage)
        copy = torch.empty(0, dtype=tensor.dtype, device="cpu")
        state[name] = copy.set_(copies[storage], tensor.storage_offset(), tensor.shape, tensor.stride())


@contextlib.contextmanager
def state_dict_on_cpu(model: torch.nn.Module) -> Iterator[None]:
    """In this block, `model.state_dict()` gives copies on the CPU of the tensors that may wait on the host.

    Tied weights stay tied.
    """
    with model.register_state_dict_post_hook(_replace_with_copies):
        yield
