"""Kernels that Inductor generates, and Triton's, are evicted and recomputed like any op."""

import pytest
import torch
from support import check_same_bits, recomputed_ops, stressed, train
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 256), nn.Linear(128, 64)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        hidden = nn.functional.dropout(nn.functional.silu(gate) * value, 0.1)
        return x + self.down(torch.cat([hidden[:, 64:].sin(), hidden[:, :64].softmax(-1)], -1))


@pytest.mark.parametrize("whole", [False, True], ids=["layers", "whole model"])
def test_compiled_training(device, whole):
    def program():
        model = nn.Sequential(Block(), Block()).to(device)
        for part in [model] if whole else model:
            part.compile(fullgraph=True)
        return train(model, lambda: model(torch.randn(48, 64, device=device)).square().mean())

    # Inductor compiles and tunes its kernels in the first run, so that one's bits may not repeat.
    torch.manual_seed(0)
    with stressed(device):
        while_compiling = program()
    torch.manual_seed(0)
    torch.testing.assert_close(while_compiling, program())
    stats = check_same_bits(program, device)
    assert any(name.startswith(("triton_", "cpp_fused")) for name in recomputed_ops(stats))
    assert recomputed_ops(stats) & {"mm", "addmm"}


def test_compiled_code_may_build_modules():
    import transformers.modeling_utils  # noqa: F401  # remat looks for it whenever a module is built

    @torch.compile(fullgraph=True, backend="eager")
    def activate(x):
        return nn.Sequential(nn.ReLU(), nn.Tanh())(x)

    with stressed("cpu"):
        assert torch.equal(activate(torch.ones(2)), torch.ones(2).tanh())


def test_patched_methods_still_compile():
    @torch.compile(backend="aot_eager")
    def function(x):
        return x * sum(x[:2].long().tolist()) + torch.from_numpy(x.numpy() * 2)

    check_same_bits(lambda: function(torch.arange(3000.0) + 1), "cpu")


def test_triton_kernels_on_cuda(cuda):
    import triton
    from triton_kernels import rotate_pair, scale, sum_with_atomics

    def program():
        results = []
        for count in (3000, 5000):
            x, y = torch.randn(2, count, device=cuda).clone().unbind()
            a, b = x.exp(), y.exp()
            scaled = torch.empty_like(a)
            scale[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](a, scaled, count, factor=3.0, BLOCK=256)  # noqa: B023
            rotate_pair[(triton.cdiv(count, 256),)](a, b, count, 256)
            total = torch.zeros(1, dtype=torch.int32, device=cuda)
            sum_with_atomics[(8,)](total)
            results += [scaled, a, b, total]
        return results

    recomputed = recomputed_ops(check_same_bits(program, cuda))
    assert {"scale", "rotate_pair"} <= recomputed and "sum_with_atomics" not in recomputed


def test_which_arguments_a_triton_kernel_writes():
    from triton_kernels import rotate_pair, scale_if, sum_with_atomics

    from remat._triton_writes import GPUTarget, written_arguments

    def written(kernel, *arguments):
        bound = dict(zip(kernel.arg_names, arguments, strict=True))
        names = written_arguments(kernel, bound, GPUTarget("cuda", 90, 32))
        return {name for name in names if isinstance(bound[name], torch.Tensor)}

    x = torch.ones(8)
    assert written(rotate_pair, x, x, 8, 8) == {"first", "second"}
    assert written(sum_with_atomics, x.int()) == {"total"}
    assert written(scale_if, x, x, None, 0, 2.0) == {"target"}
    assert written(scale_if, x, x, x, 0, 2.0) == {"target", "copy"}
