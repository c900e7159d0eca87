"""A recomputation runs under the settings of its first run, and leaves the program's as they were."""

import threading

import pytest
import torch
from support import MIB, assert_identical, bytes_before_any_tensor, check_same_bits, recomputed_ops, stressed, threads

import remat


def test_switches_that_change_before_a_recomputation(device):
    def program():
        x = torch.randn(200_000, device=device)
        a = torch.randn(256, 256, device=device)
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("medium")
        try:
            with threads(1):
                results = x.sum().expand(2000) * x[:2000], torch.arange(2000, device=device).view(2, -1) / 3, a @ a
        finally:
            torch.set_default_dtype(torch.float32)
            torch.set_float32_matmul_precision("highest")
        with torch.autocast(torch.device(device).type), torch.inference_mode():
            return [result.clone() for result in results]

    check_same_bits(program, device)


def test_denormals_stay_flushed():
    def program():
        tiny = torch.full([4096], 1e-30)
        kept = tiny * 1e-10
        torch.set_flush_denormal(True)
        try:
            return (tiny * 1e-10).view(torch.int32), kept.view(torch.int32) + 0
        finally:
            torch.set_flush_denormal(False)

    check_same_bits(program, "cpu")


def test_a_precision_that_was_inherited_still_is(device):
    library = torch.backends.mkldnn if device == "cpu" else torch.backends.cuda
    own = library.matmul.fp32_precision
    library.matmul.fp32_precision = "none"
    try:
        with stressed(device):
            x = torch.randn(256, 256, device=device)
            product = x @ x
            expected = product.tolist()
            torch.backends.fp32_precision = "tf32"
            assert product.tolist() == expected and library.matmul.fp32_precision == "tf32"
            torch.backends.fp32_precision = "ieee"
            assert library.matmul.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision = "none"
        library.matmul.fp32_precision = own


def test_linear_algebra_turns_tf32_off_within_itself_on_cuda(cuda):
    def program():
        a = (torch.randn(512, 512, device=cuda) / 23).requires_grad_()
        cube = torch.linalg.matrix_power(a, 3)
        torch.linalg.inv(a @ a.T + torch.eye(512, device=cuda)).sum().backward()
        return cube, a.grad

    torch.set_float32_matmul_precision("high")
    try:
        check_same_bits(program, cuda)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_timed_convolution_is_recomputed_by_the_same_algorithm_on_cuda(cuda):
    seen = []

    class Compare(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.kept, ctx.first = x.detach(), x.cpu()
            return x + 0

        @staticmethod
        def backward(ctx, gradient):
            seen.append((threading.current_thread(), torch.equal(ctx.kept.cpu(), ctx.first)))
            return gradient

    def read_elsewhere():
        with pytest.raises(RuntimeError, match="cudnn.benchmark"):
            output.sum()
        seen.append("refused")

    convolution = torch.nn.Conv2d(64, 64, 3, padding=1)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True), torch.autograd.set_multithreading_enabled(True):
        with stressed(cuda):
            output = convolution.to(cuda)(torch.randn(8, 64, 56, 56, device=cuda))
            Compare.apply(output).sum().backward()
            other = threading.Thread(target=read_elsewhere)
            other.start()
            other.join()
            assert "convolution" in recomputed_ops(remat.stats())
    assert seen == [(threading.current_thread(), True), "refused"]


def test_a_convolution_changes_its_algorithm_only_where_it_would_fail_on_cuda(cuda, capfd):
    def convolve(side):
        torch.manual_seed(0)
        return torch.nn.functional.conv2d(
            torch.randn(16, 64, side, side, device=cuda), torch.randn(64, 64, 3, 3, device=cuda), padding=1
        )

    # cuDNN's usual algorithm for this layout transposes the input and the output, in a workspace as large as both.
    side, tensor_bytes = 64, 16 * MIB
    outside = bytes_before_any_tensor(cuda)
    with remat.budget(outside + 5 * tensor_bytes):
        others = [torch.ones(MIB, device=cuda) for _ in range(16)]
        with_room = convolve(side).cpu()
        assert remat.stats().evictions > 0 and not remat.stats().notes
        del others
    assert_identical(with_room, convolve(side).cpu())

    with remat.budget(outside + int(2.2 * tensor_bytes)):
        cramped = convolve(side - 1)
        remat._C.evict_all(cuda)
        assert not remat._C.is_evicted(cramped) and "chose another kernel" in remat.stats().notes[0]
    assert "remat: warning: convolution found no room" in capfd.readouterr().err
