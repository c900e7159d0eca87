"""Seeded programs of kernels that read, overwrite and update several buffers at once, as Inductor's do."""

import os
import random

import pytest
import torch
from support import assert_identical, bytes_before_any_tensor

import remat
from remat._C import Access, Kernel

ROW = 8192


def launch(accesses, tensors):
    def function(*buffers):
        read = [each for each, access in zip(buffers, accesses, strict=True) if access in (Access.READ, Access.UPDATE)]
        mixed = sum((each[0] for each in read), buffers[0].new_ones([]))
        for index, (buffer, access) in enumerate(zip(buffers, accesses, strict=True)):
            if access == Access.UPDATE:
                buffer.mul_(3).add_(mixed)
            elif access != Access.READ:
                (buffer if access == Access.OVERWRITE else buffer[: ROW // 2]).fill_(mixed + index)

    Kernel("mix", accesses, True).launch(function, tuple(tensors))


def program(seed, device):
    choices = random.Random(seed)

    def blank():
        return torch.empty(ROW * choices.randint(1, 3), dtype=torch.int32, device=device)

    held = [blank().fill_(index) for index in range(3)]
    for _ in range(30):
        old = choices.sample(held[-6:], choices.randint(1, 3))
        new = [blank() for _ in range(choices.randint(0, 2))]
        accesses = choices.choices(
            [Access.READ, Access.UPDATE, Access.WRITE, Access.OVERWRITE], [8, 3, 1, 1], k=len(old)
        )
        launch(accesses + [Access.OVERWRITE] * len(new), old + new)
        held += new
        if len(held) > 3 and choices.random() < 0.2:
            del held[choices.randrange(len(held))]
    del old, new
    return [held.pop().sum().item() for _ in range(len(held))]


@pytest.mark.parametrize("seed", range(int(os.environ.get("REMAT_KERNEL_SEEDS", 8))))
def test_random_kernels(device, seed):
    expected = program(seed, device)
    outside = bytes_before_any_tensor(device)
    with remat.budget(outside + 26 * 4 * ROW, device=device):
        for _ in range(3):  # The last follows a plan.
            assert_identical(program(seed, device), expected)
            assert remat.stats().resident_bytes == outside
            remat._C.wait_for_plan(device)
        assert remat.stats().recomputations > 0
