"""Lets safetensors write a model that is larger than the budget.

It takes a raw pointer to every tensor, as do the libraries that look for tied weights before they call it. That would
bring all of them to the device for good, so they are given copies.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from remat._modules import not_a_frame_to_compile
from remat._saving import storage_that_may_wait_on_host


def _copy_outside_any_budget(whole: torch.Tensor) -> torch.Tensor:
    return torch.frombuffer(bytearray(whole.nbytes), dtype=torch.uint8).copy_(whole.view(torch.uint8))


def _replace_with_copies(_model: torch.nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    copies: dict[int, torch.Tensor] = {}
    for name, tensor in state.items():
        if name.startswith(prefix) and (found := storage_that_may_wait_on_host(tensor)):
            identity, whole = found
            if identity not in copies:
                copies[identity] = _copy_outside_any_budget(whole)
            state[name] = (
                copies[identity].view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            )


@contextlib.contextmanager
def state_dict_on_cpu(model: torch.nn.Module) -> Iterator[None]:
    """In this block, `model.state_dict()` gives copies on the CPU of the tensors that may wait on the host.

    Tied weights stay tied.
    """
    with model.register_state_dict_post_hook(_replace_with_copies):
        yield


@functools.cache
def _cover_save_pretrained(model_class: Any) -> None:
    original = model_class.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with state_dict_on_cpu(model):
            return original(model, *args, **kwargs)

    model_class.save_pretrained = save_pretrained


@not_a_frame_to_compile
def _cover_transformers_if_imported(*_: object) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if model_class := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _cover_save_pretrained(model_class)


def install() -> None:
    _cover_transformers_if_imported()
    # A later import is noticed when a model is built.
    torch.nn.modules.module.register_module_module_registration_hook(_cover_transformers_if_imported)
