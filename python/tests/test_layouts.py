"""A result that is deferred, in a chain or in parts, has the strides that ATen would have given it."""

import random

import pytest
import torch
from support import assert_identical, check_same_bits

import remat
from remat import _C

aten = torch.ops.aten
SEEDS = 200


def in_some_layout(choices, sizes, dtype, device):
    sizes = [1 if choices.random() < 0.15 else size for size in sizes][choices.choice([0, 0, 0, 1]) :]
    order = choices.sample(range(len(sizes)), len(sizes)) if choices.random() < 0.6 else list(range(len(sizes)))
    step = choices.choice([1, 1, 2])
    tensor = torch.randn([sizes[dim] * step for dim in order], device=device)
    tensor = tensor > 0 if dtype == torch.bool else tensor.to(dtype)
    tensor = tensor[(slice(None, None, step),) * len(sizes)].permute([order.index(dim) for dim in range(len(sizes))])
    return tensor.expand([size if size > 1 or choices.random() < 0.7 else -1 for size in sizes])


LAID_OUT = [
    lambda x, y, mask: x * y,
    lambda x, y, mask: torch.rsub(x, y),
    lambda x, y, mask: 2 - x,
    lambda x, y, mask: x.expand(torch.broadcast_shapes(x.shape, y.shape)).neg(),
    lambda x, y, mask: x**2,
    lambda x, y, mask: x > 0,
    lambda x, y, mask: aten.threshold_backward(x, y, 0),
    lambda x, y, mask: torch.where(mask, x, y),
    lambda x, y, mask: x.masked_fill(mask, 2),
    lambda x, y, mask: x.expand(torch.broadcast_shapes(x.shape, y.shape)).clone(),
    lambda x, y, mask: x.half(),
    lambda x, y, mask: (x * y)[::100].half(),
    lambda x, y, mask: (x * y)[:1].clone(),
    lambda x, y, mask: x.clone(memory_format=torch.channels_last if x.dim() == 4 else torch.contiguous_format),
    lambda x, y, mask: torch.cat([x, -x, x[..., :1]], -1)[..., 1:].abs(),
    lambda x, y, mask: torch.cat([x, x]),
    lambda x, y, mask: torch.stack([-x, x], -1),
    lambda x, y, mask: torch.stack([x, x], 1),
    lambda x, y, mask: aten.slice_backward(x, [*x.shape[:-1], 2 * x.shape[-1] + 1], -1, 1, 2**62, 2),
    lambda x, y, mask: aten.select_backward(x, [3, *x.shape], 0, -1),
    lambda x, y, mask: (x * y).transpose(0, -1)[1:].neg().flatten() * 2,
]


def results(seed, device):
    choices = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [choices.choice([1, 2, 3, 4, 8, 16]) for _ in range(choices.randint(2, 4))]
    operands = [in_some_layout(choices, sizes, dtype, device) for dtype in (torch.float32, torch.float32, torch.bool)]
    for function in LAID_OUT:
        yield function(*operands)


@pytest.mark.parametrize("way", ["fused", "in parts"])
def test_results_have_eagers_strides_and_values(device, way):
    # On a GPU each new shape in parts is rehearsed, which waits for it many times.
    seeds = range(SEEDS if way == "fused" or device == "cpu" else SEEDS // 20)
    expected = [list(results(seed, device)) for seed in seeds]
    deferred = 0
    with remat.budget(None, device=device):
        _C.fuse_from(device, 1) if way == "fused" else _C.defer_above(device, 32)
        for seed in seeds:
            for position, (ours, theirs) in enumerate(zip(results(seed, device), expected[seed], strict=True)):
                deferred += _C.is_deferred(ours)
                assert ours.stride() == theirs.stride(), (seed, position)
                assert_identical(ours, theirs)
        _C.fuse_from(device, None)
        _C.defer_above(device, None)
    # A GPU runs few seeds in parts, and most of their results are too small.
    assert deferred > len(seeds) * len(LAID_OUT) / (2 if len(seeds) == SEEDS else 3)


@pytest.mark.parametrize("stride", [2, 3, 4, 500])
def test_a_row_in_parts_passes_its_own_stride_on_only_to_a_copy(stride):
    def strides():
        row = (torch.ones(64, 32) * 2).as_strided((1, 128), (stride, 1))
        return [each.stride() for each in (row + torch.ones(1, 128), row.clone(), row.half())]

    expected = strides()
    with remat.budget(None, device="cpu"):
        _C.defer_above("cpu", 32)
        actual = strides()
        _C.defer_above("cpu", None)
    assert actual == expected


@pytest.mark.parametrize("rows", [2, 4096])
def test_zeros_that_have_no_bytes(device, rows):
    """Autograd gives a ZeroTensor as the gradient of sgn, and as the tangent of a constant."""

    def program():
        x = torch.randn(rows, 32, device=device, requires_grad=True)
        (zeros,) = torch.autograd.grad((x * 2).sgn().sum(), x)
        assert zeros._is_zerotensor()
        uses = [zeros.clone(), zeros + x, x * zeros, zeros.exp(), zeros.half(), torch.cat([zeros, x]), zeros.T @ x]
        tangent = torch.func.jvp(lambda y: (y * x.detach() + x.detach()).sin(), (x,), (x,))[1]
        return [(each + 1).detach() for each in (*uses, tangent, torch.empty_like(x).copy_(zeros))]

    check_same_bits(program, device)
