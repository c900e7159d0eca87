"""Chains of elementwise ops. Only tests make a CPU fuse, and there a loop runs the formulas in place of a kernel."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import MIB, assert_identical, bytes_before_any_tensor, fusing, run_python, small_llama, train

import remat
from remat import _C

aten = torch.ops.aten
FLOATS = [torch.bfloat16, torch.float16, torch.float32]

UNARY = {
    **{name: getattr(torch, name) for name in "neg abs exp log erf sqrt rsqrt reciprocal tanh sigmoid relu".split()},
    **{f"pow {exponent}": lambda x, exponent=exponent: x**exponent for exponent in (1, 2, 3, 0.5, -0.5, -1)},
    **{f"to {dtype}": lambda x, dtype=dtype: x.to(dtype, copy=True) for dtype in [*FLOATS, torch.bool]},
    "silu": F.silu,
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "clone": torch.clone,
    "add a number": lambda x: x + 1.7,
    "subtract from a number": lambda x: 2 - x,
    "multiply by a number": lambda x: x * 1.7,
    "multiply by a short number": lambda x: aten.mul.Scalar(x, 3),
    "divide by a number": lambda x: x / 1.7,
    "compare with a number": lambda x: x <= 1.7,
}
BINARY = {
    **{name: getattr(torch, name) for name in "add sub rsub mul div lt le gt ge eq ne".split()},
    **{name: getattr(aten, f"{name}_backward") for name in "tanh sigmoid silu gelu".split()},
    "tanh gelu's gradient": lambda g, x: aten.gelu_backward(g, x, approximate="tanh"),
    "relu's gradient": lambda g, x: aten.threshold_backward(g, x, 0),
    "add with alpha": lambda x, y: torch.add(x, y, alpha=1.7),
    "multiply by a mask": lambda x, y: x * (y > 0),
    "where": lambda x, y: torch.where(y > 1, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 1, 1.7),
    "in place": lambda x, y: x.clone().mul_(y).neg_(),
    "copy in place": lambda x, y: x.neg().copy_(y),
}
FORMULAS = [(name, function, 1) for name, function in UNARY.items()]
FORMULAS += [(f"{name} of two", function, 2) for name, function in BINARY.items()]


@contextlib.contextmanager
def unchecked(also_compiles_for=0):
    """No formula is left to ATen for giving other bits."""
    _C.set_fusion_switches(False, also_compiles_for)
    try:
        yield
    finally:
        _C.set_fusion_switches(True, 0)


def every_value(dtype, device, seed):
    """For float32, each value of the upper 16 bits, with zeros below and with noise."""
    generator = torch.Generator().manual_seed(seed)
    upper = torch.randperm(1 << 16, generator=generator).int()
    if dtype != torch.float32:
        return upper.to(torch.int16).view(dtype).to(device)
    noise = torch.randint(1 << 16, upper.shape, generator=generator).int()
    return torch.cat([upper << 16, upper << 16 | noise]).view(dtype).to(device)


def bits_of(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def chains_in(stats):
    return {op.name for op in stats.ops if "+" in op.name}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("function, arity", [each[1:] for each in FORMULAS], ids=[each[0] for each in FORMULAS])
def test_each_formula_gives_what_aten_does(device, function, arity, dtype):
    operands = [every_value(dtype, device, seed) for seed in range(arity)]
    if device == "cpu":  # Its kernels have formulas of their own, which differ most where a step overflows.
        operands = [each.where((each.abs() < 4) & (each.abs() > 1 / 8), 0.5) for each in operands]
    expected = function(*operands)
    with fusing(device), unchecked():
        actual = function(*[each.clone() for each in operands])
        assert _C.is_deferred(actual)
    if device != "cpu":
        return assert_identical(bits_of(actual), bits_of(expected))
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=4 * tolerance, equal_nan=True)


def test_nvrtc_compiles_every_formula(monkeypatch, tmp_path):
    monkeypatch.setenv("REMAT_PLAN_CACHE", str(tmp_path / "plans"))
    assert _C.can_compile_chains()
    # A GPU before Ampere has no instructions for bfloat16.
    for dtype, capability in [(torch.bfloat16, 90), (torch.float16, 90), (torch.float32, 90), (torch.bfloat16, 75)]:
        with fusing("cpu"), unchecked(capability):
            operands = torch.rand(2, 64, dtype=dtype)
            results = [function(*operands[:arity]) for _, function, arity in FORMULAS]
            _C.finish_terms("cpu")
            assert not any(map(_C.is_deferred, results))
    kernels = [each.read_bytes() for each in (tmp_path / "plans.kernels").iterdir()]
    assert len(kernels) >= 8 and all(b"\x7fELF" in each for each in kernels)


def test_a_formula_that_differs_from_atens_is_left_to_it():
    """A GPU divides by a number through its reciprocal, and a CPU does not."""
    with fusing("cpu"):
        x = torch.randn(4096)
        quotient, product = x / 1.7, x * 1.7
        assert not _C.is_deferred(quotient) and _C.is_deferred(product)
        assert any("div to float32 is not fused" in note for note in remat.stats("cpu").notes)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_copies_keep_the_bits_of_nans(device, dtype):
    def copies(x):
        return [x.view(-1, 64).t().contiguous(), torch.cat([x, x]), torch.where(x == x, -x, x)]

    x = every_value(dtype, device, 0)
    expected = copies(x)
    with fusing(device):
        actual = copies(x.clone())
        assert all(map(_C.is_deferred, actual))
    assert_identical(list(map(bits_of, actual)), list(map(bits_of, expected)))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + x[:3],
        lambda x: x[0].mul_(x),
        lambda x: x.add_(x.t()),
        lambda x: x[:1].expand(8, 8).neg_(),
        lambda x: x - (x > 0),
        lambda x: (x > 0).mul_(x),
        lambda x: x.half().masked_fill(x > 0, 1e9),
        lambda x: x.masked_fill(x, 0),
        lambda x: F.gelu(x, approximate="cubic"),
        lambda x: x.clone(memory_format=torch.channels_last),
        lambda x: torch.cat([x, x[:, :3]]),
        lambda x: torch.cat([x, x], 2),
        lambda x: aten.select_backward(x, [2, 8, 8], 0, 2),
        lambda x: aten.slice_backward(x, [8, 16], 1, 0, 3, 1),
    ],
)
def test_an_error_comes_from_its_own_op(device, mistake):
    with pytest.raises((RuntimeError, IndexError)) as plainly:
        mistake(torch.ones(8, 8, device=device) * 2)
    with fusing(device), pytest.raises(plainly.type) as fused:
        mistake(torch.ones(8, 8, device=device) * 2)
    assert str(fused.value) == str(plainly.value)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(1),
        lambda x: x[2:4].zero_(),
        lambda x: x.copy_(torch.arange(64.0)),
        lambda x: torch._foreach_mul_([x], 5),
        lambda x: torch.from_dlpack(x.__dlpack__()).fill_(7),
        lambda x: x.untyped_storage().fill_(0),
        lambda x: x.resize_(256).zero_(),
    ],
)
def test_a_write_does_not_reach_a_result_that_waits(device, write):
    with fusing(device):
        x = torch.full([64], 2.0, device=device)
        result = (x * 3).neg()
        assert _C.is_deferred(result)
        write(x)
        assert result.tolist() == [-6] * 64


def test_a_sum_of_gradients_takes_a_term_without_writing_it(device):
    def gradient():
        x = torch.linspace(-1, 1, 4096, device=device).view(64, 64).requires_grad_()
        ((x * 3).sum(0) + (x @ x.detach()).sum(0)).square().sum().backward()
        return x.grad

    expected = gradient()
    with fusing(device):
        assert_identical(gradient(), expected)
        assert "mul+add_" in chains_in(remat.stats(device))


def test_room_is_kept_for_a_slices_gradient_that_only_a_waiting_sum_reads(device):
    """Both take 1 MiB while the sum is written. The program itself never holds more than three such tensors."""
    with fusing(device):  # The formula is checked while there is room.
        torch.ones(64, device=device).add(torch.ones(64, device=device))
    with fusing(device, bytes_before_any_tensor(device) + 3 * MIB + MIB // 2):
        row, integers = torch.ones(512, device=device), torch.ones(512, 512, dtype=torch.int32, device=device)
        total = aten.select_backward(row, [512, 512], 0, 0) + row
        assert _C.is_deferred(total)
        twos = integers + 1  # It is not fused, and ends no chain.
        assert total.sum().item() == 513 * 512 and twos[0, 0].item() == 2
        assert remat.stats(device).evictions == 0


def test_a_stack_is_one_kernel_with_what_it_reads(device):
    x = torch.randn(64, 32, device=device)
    expected = torch.stack([-x, x], -1)
    with fusing(device):
        x = x.clone()
        assert_identical(torch.stack([-x, x], -1), expected)
        assert any("neg" in name and "cat" in name for name in chains_in(remat.stats(device)))


@pytest.mark.parametrize("is_stressed", [False, True])
@pytest.mark.parametrize(
    "copy, is_exact",
    [
        (lambda x: x.float().bfloat16(), True),
        (lambda x: x.clone().t(), True),
        (lambda x: x.half().bfloat16(), False),
        (lambda x: x.t().contiguous(), False),
        (lambda x: x.view(-1)[64:].clone().view(63, 64), False),
        (lambda x: x.view(torch.float16).bfloat16(), False),
    ],
)
def test_a_product_reads_the_original_of_a_copy(device, copy, is_exact, is_stressed):
    def products(x):
        copied = copy(x)
        first = copied @ x
        has_waited = _C.is_deferred(copied)
        second = torch.addmm(first, copied, x)
        x.add_(1)
        return has_waited, [first, second, copied @ x, copied]

    x = (torch.randn(64, 64, device=device) / 2**20).bfloat16()
    _, expected = products(x.clone())
    with fusing(device):
        _C.set_stressed(device, is_stressed)
        try:
            has_waited, actual = products(x.clone())
            assert_identical(actual, expected)
        finally:
            _C.set_stressed(device, False)
    assert has_waited == is_exact


def test_a_copy_to_the_host_does_not_wait(cuda):
    with fusing(cuda):
        result = (torch.ones(64, 32, device=cuda) * 3).t().to("cpu", torch.bfloat16)
    assert_identical(result, torch.full([32, 64], 3, dtype=torch.bfloat16))


def test_another_stream_sees_finished_values(cuda):
    with fusing(cuda):
        result = torch.ones(1 << 24, device=cuda) * 3
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            assert result.min().item() == 3


def test_ops_are_held_back_until_the_program_waits(cuda):
    with remat.budget(None, device=cuda):
        x = torch.ones(1 << 20, device=cuda)
        for wait in torch.cuda.synchronize, torch.cuda.Event().record, torch.cuda.current_stream().synchronize:
            result = x * 2
            assert _C.is_deferred(result)
            wait()
            assert not _C.is_deferred(result)


def test_set_fusion_lasts_from_one_budget_to_the_next(cuda):
    for enabled in False, True:
        with remat.budget(None, device=cuda):
            remat.set_fusion(enabled, device=cuda)
        with remat.budget(None, device=cuda):
            assert _C.is_deferred(torch.ones(1 << 20, device=cuda) * 2) == enabled


@pytest.mark.parametrize("flags", [[], ["--no-fusion"]], ids=str)
def test_the_launcher_fuses_unless_told_not_to(cuda, flags, tmp_path):
    source = "import torch, remat; print(remat._C.is_deferred(torch.ones(1 << 20, device='cuda') * 2))"
    finished = run_python(tmp_path, source, "-m", "remat", *flags)
    assert finished.stdout == f"{not flags}\n", finished.stderr


def test_set_fusion_leaves_a_cpu_unfused():
    with remat.budget(None, device="cpu"):
        remat.set_fusion(True, device="cpu")
        assert not _C.is_deferred(torch.ones(1 << 20) * 2)


@pytest.mark.parametrize("share", [None, 0.6])
def test_a_llama_trains_to_the_same_bits_in_less_memory(device, share):
    def run():
        torch.manual_seed(0)
        model = small_llama(device, num_hidden_layers=4).bfloat16()
        tokens = torch.randint(512, [2, 256], device=device)
        return train(model, lambda: model(tokens, labels=tokens, use_cache=False).loss)

    expected = run()
    before = bytes_before_any_tensor(device)
    with remat.budget(before + 256 * MIB, device=device):
        _C.fuse_from(device, None)
        run()
        unfused_peak = remat.stats(device).peak_bytes - before
    with fusing(device, before + (256 * MIB if share is None else int(share * unfused_peak))):
        assert_identical(run(), expected)
        stats = remat.stats(device)
    assert any("mul" in name for name in chains_in(stats))
    assert stats.peak_bytes - before < 0.9 * unfused_peak and (stats.recomputations > 0) == (share is not None)


def test_terms_are_written_before_an_op_is_judged_too_large(device):
    """The waiting result keeps 2 MiB that the program has let go. Its own bytes are half that."""
    with fusing(device):  # The formulas are checked while there is room.
        torch.ones(64, device=device).abs().add(torch.ones(64, device=device))
    with fusing(device, bytes_before_any_tensor(device) + 7 * MIB + MIB // 2):
        rows = torch.ones(512, 1024, device=device)[::2]
        rows = rows.abs() + rows
        counts = torch.arange(3 * MIB // 8, device=device) + 1
        assert not _C.is_deferred(counts) and remat.stats(device).evictions == 0
        assert rows[0, 0].item() == 2
