"""Builds a program while running it, so that each statement can be chosen to suit the tensors that exist."""

import itertools
import random

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from random_programs.interpreter import Statement, share_memory

# By name: the function that emits such statements, how often it is chosen, and the share of programs that use it.
KINDS = {}


def kind(weight, share=0.5):
    def register(function):
        KINDS[function.__name__] = (function, weight, share)
        return function

    return register


def is_float(tensor):
    return tensor.dtype == torch.float32 and tensor.numel() > 0 and tensor.dim() > 0


def is_matrix(tensor):
    return is_float(tensor) and tensor.dim() == 2


def is_writable(tensor):
    """No two of its elements lie in one place."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += (size - 1) * stride
    return is_float(tensor)


def is_contiguous(tensor):
    return is_float(tensor) and tensor.is_contiguous()


class Builder:
    """A variable's first letter says what it is.

    t: a tensor that needs no gradient      x: a leaf that needs one          y: a result with a graph
    a: a NumPy array                        p: a raw pointer                  s: a generator's state
    m: a module                             o: a module's optimizer           w: a view of a module's weight
    i: indices on the CPU
    """

    def __init__(self, seed, plain):
        self.random = random.Random(seed)
        self.plain = plain
        self.on_cpu = plain.device == "cpu"
        self.width = self.random.choice([8, 16, 24, 32, 48, 64])
        self.most_rows = self.random.choice([8, 32, 64, 128])
        # The module that a y, an o or a w belongs to.
        self.module_of = {}
        # Each y that no backward pass has finished with, even if it has been deleted.
        self.open_graphs = set()
        self._escaped = set()
        self._numbers = itertools.count()

    def __getitem__(self, name):
        return self.plain[name]

    def emit(self, source, **traits):
        self.plain.append(Statement(source, **traits))

    def new_name(self, letter="t"):
        return f"{letter}{next(self._numbers)}"

    def assign(self, expression, letter="t", **traits):
        name = self.new_name(letter)
        self.emit(f"{name} = {expression}", **traits)
        return name

    def one_of(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def number(self, least, most):
        return self.random.randint(least, most)

    def scalar(self):
        return self.number(1, 19) / 8

    def rows(self):
        return self.number(2, self.most_rows)

    def find(self, letters, suits=None):
        """A live variable, more often a recent one; or None. `suits` is given its name."""
        names = [name for name in self.plain.names() if name[0] in letters and (suits is None or suits(name))]
        return self.random.choice(names[-3:] if self.chance(0.5) else names) if names else None

    def fresh(self, shape=None):
        """A new contiguous float32 tensor."""
        shape = tuple(shape or (self.rows(), self.width))
        count = torch.Size(shape).numel()
        if count <= 1024 and self.chance(0.15):
            return self.assign(
                f"torch.tensor([i % 7 / {self.number(2, 9)} for i in range({count})], device=device).view{shape}"
            )
        return self.assign(
            self.one_of(
                f"torch.randn({shape}, device=device)",
                f"torch.rand({shape}, device=device)",
                f"torch.full({shape}, {self.scalar()}, device=device)",
                f"torch.linspace(-1, {self.scalar()}, {count}, device=device).view{shape}",
            )
        )

    def tensor(self, suits=is_float, apart_from=()):
        """A tensor that suits, which a fresh matrix must."""

        def will_do(name):
            return suits(self[name]) and not any(share_memory(self[name], self[other]) for other in apart_from)

        return self.find("t", will_do) or self.fresh()

    def partner(self, name, apart_from=()):
        """An expression with the shape of that tensor."""
        shape = self[name].shape

        def covers(other):
            value = self[other]
            return (
                is_float(value)
                and value.dim() == len(shape)
                and all(size >= wanted for size, wanted in zip(value.shape, shape, strict=True))
                and not any(share_memory(value, self[each]) for each in apart_from)
            )

        other = self.find("t", covers) or self.fresh(shape)
        return other if self[other].shape == shape else f"{other}[{', '.join(f':{size}' for size in shape)}]"

    def note_escape(self, name):
        self._escaped.add(StorageWeakRef(self[name].untyped_storage()))

    def may_grow(self, tensor):
        """Growing would leave an escaped pointer dangling, in plain PyTorch too."""
        storage = tensor.untyped_storage()
        return storage.resizable() and StorageWeakRef(storage) not in self._escaped
