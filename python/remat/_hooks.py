"""What remat changes on PyTorch's Python side. It is done once, at the first budget, and stays."""

import functools

import torch

from remat import _compiled, _cuda, _modules, _pointers, _saving, _state_dicts


@functools.cache
def install() -> None:
    _modules.install()
    _pointers.install()
    _saving.install()
    _state_dicts.install()
    _compiled.install()
    if torch.backends.cuda.is_built():
        _cuda.install()
