"""Lets a program's own custom ops be recomputed."""

import torch

from remat import _C


def allow_recompute(name: str) -> None:
    """Promises that the custom op "library::op" gives the same bits whenever it has the same arguments.

    It must have no effect but its results, and may draw from its device's default generator.
    """
    if not isinstance(name, str):
        raise TypeError(f'allow_recompute() takes a name such as "library::op", not {type(name).__name__}')
    library, separator, op = name.partition("::")
    if not separator or not library or not op or "." in op:
        raise ValueError(f'an op is named as "library::op", not as "{name}"')
    if library == "aten":
        raise ValueError(f"{name} is PyTorch's own, and is recomputed wherever it repeats its bits")
    if not torch._C._jit_get_schemas_for_operator(name):
        raise ValueError(f"there is no op {name}; call allow_recompute() after it has been defined")
    if _C.allow_recompute(name) == 0:
        raise ValueError(
            f"{name} cannot be recomputed: it must take tensors or flat lists of them, write to none, return new ones, "
            "and have a schema that says so"
        )
