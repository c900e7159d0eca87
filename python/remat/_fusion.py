"""Which devices fuse."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from remat import _C
from remat._modules import not_a_frame_to_compile

# A kernel on fewer elements takes no longer than the host does to launch it.
_LEAST_ELEMENTS = 1 << 16

is_on_by_default = True
_choices: dict[str, bool] = {}
_ever_fused: set[str] = set()


def _after_deferred_work(wait: Callable[..., Any]) -> Callable[..., Any]:
    """Values are right without this. It is for programs that time their ops."""

    @functools.wraps(wait)
    @not_a_frame_to_compile
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            for name in list(_ever_fused):
                _C.finish_terms(name)
        return wait(*args, **kwargs)

    return call


@functools.cache
def _prepare_for_gpus() -> bool:
    if not _C.can_compile_chains():
        warnings.warn("remat runs unfused, since it cannot find NVRTC, which comes with PyTorch's wheels", stacklevel=1)
        return False
    for owner, name in [
        (torch._C, "_cuda_synchronize"),
        (torch._C, "_accelerator_synchronizeDevice"),
        (torch.cuda.Stream, "synchronize"),
        (torch.cuda.Event, "record"),
    ]:
        setattr(owner, name, _after_deferred_work(getattr(owner, name)))
    return True


def start(name: str) -> None:
    """Call when the device gets a budget."""
    fuses = _choices.get(name, is_on_by_default) and name != "cpu" and _prepare_for_gpus()
    if fuses:
        _ever_fused.add(name)
    _C.fuse_from(name, _LEAST_ELEMENTS if fuses else None)


def choose(name: str, enabled: bool) -> None:
    _choices[name] = enabled
    start(name)
