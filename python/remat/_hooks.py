"""What remat changes on PyTorch's Python side. It is done once, at the first budget, and stays."""

import functools

from remat import _compiled, _modules, _pointers


@functools.cache
def install() -> None:
    _modules.install()
    _pointers.install()
    _compiled.install()
