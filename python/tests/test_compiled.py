"""Kernels that Inductor generates, and Triton's, are evicted and recomputed like any op."""

import contextvars

import pytest
import torch
from support import check_same_bits, recomputed_ops, stressed, train
from torch import nn

import remat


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


def evicted_now(tensor):
    remat._C.evict_all(str(tensor.device))
    return remat._C.is_evicted(tensor)


def test_eviction_keeps_writes_through_rebound_pointers_on_cuda(cuda):
    from triton_kernels import fill_after_early_return, swap_in_for

    def program():
        flags, source = torch.ones(16, device=cuda), torch.randn(2048, device=cuda)
        filled, front, back = (torch.zeros(1024, device=cuda) for _ in range(3))
        fill_after_early_return[(16,)](flags, source, filled, 64)
        swap_in_for[(1,)](source, front, back, 2, 1024)
        return filled, front, back

    assert {"fill_after_early_return", "swap_in_for"} <= recomputed_ops(check_same_bits(program, cuda))


def test_eviction_keeps_atomics_in_a_helper_on_cuda(cuda):
    from triton_kernels import count_through_module

    def program():
        total = torch.zeros(1024, dtype=torch.int32, device=cuda)
        count_through_module[(8,)](torch.ones(1024, device=cuda), total)
        return total + 1

    assert "count_through_module" not in recomputed_ops(check_same_bits(program, cuda))


@pytest.mark.parametrize("how", ["store", "add"])
def test_eviction_keeps_writes_through_descriptors_on_cuda(cuda, how):
    import triton
    from triton_kernels import through_descriptors

    def program():
        triton.set_allocator(lambda count, *_: torch.empty(count, dtype=torch.int8, device=cuda))
        target, weight = torch.ones(32, 32, device=cuda), torch.ones(32, 32, device=cuda, requires_grad=True)
        through_descriptors[(1,)](torch.randn(32, 32, device=cuda), target, how, 32)
        (target * weight).sum().backward()  # which recomputes on autograd's thread
        return target, weight.grad

    stats = contextvars.copy_context().run(check_same_bits, program, cuda)
    assert ("through_descriptors" in recomputed_ops(stats)) == (how == "store")


def test_a_tensor_whose_address_a_kernel_keeps_stays_in_place_on_cuda(cuda):
    from triton_kernels import follow_address, keep_address

    with stressed(cuda):
        source, target = torch.full([1024], 7.0, device=cuda), torch.zeros(1024, device=cuda)
        addresses = torch.zeros(1024, dtype=torch.int64, device=cuda)
        keep_address[(1,)](source, addresses)
        assert not evicted_now(source)
        follow_address[(1,)](addresses, target)
        assert target.sum().item() == 7


def test_tuning_leaves_no_versions_to_recompute_on_cuda(cuda):
    from triton_kernels import tuned_scale

    kernel = tuned_scale()
    with remat.budget("1GiB", device=cuda):
        source = torch.randn(4096, device=cuda)
        while_tuning, afterwards = torch.empty_like(source), torch.empty_like(source)
        for target in (while_tuning, afterwards):
            kernel[lambda meta: (4096 // meta["BLOCK"],)](source, target, 4096, 3.0)
        assert evicted_now(afterwards) and evicted_now(source)
        remat.reset_stats()
        assert torch.equal(while_tuning, source * 3) and torch.equal(afterwards, source * 3)
        assert remat.stats().recomputations <= 4


def check_inputs_are_only_read(function, shapes, cuda, kernel_name, **options):
    """A kernel that wrote a parameter could not be recomputed."""
    compiled = torch.compile(function, fullgraph=True, **options)

    def program():
        parameters = [nn.Parameter(torch.randn(shape, device=cuda, dtype=torch.float16)) for shape in shapes]
        with torch.no_grad():
            return compiled(*parameters)

    with stressed(cuda):
        program()  # which compiles and tunes
    assert any(kernel_name in name for name in recomputed_ops(check_same_bits(program, cuda)))


def test_flex_attention_is_recomputed_on_cuda(cuda):
    from torch.nn.attention.flex_attention import flex_attention

    check_inputs_are_only_read(lambda *inputs: flex_attention(*inputs), [(2, 2, 256, 64)] * 3, cuda, "triton_tem")


def test_a_tuned_product_is_recomputed_on_cuda(cuda):
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
    check_inputs_are_only_read(lambda a, b: (a @ b).relu(), [(128, 128)] * 2, cuda, "triton_tem", options=options)


@pytest.mark.parametrize("is_tuned", [False, True], ids=["constexpr before a tensor", "tuned"])
def test_a_users_kernel_under_inductor_is_recomputed_on_cuda(cuda, is_tuned):
    from triton_kernels import copy_either_way, tuned_scale

    scale = tuned_scale()

    def function(source):
        target = torch.empty_like(source)
        if is_tuned:
            scale[lambda meta: (1024 // meta["BLOCK"],)](source, target, 1024, 3.0)
        else:
            copy_either_way[(1,)](source, True, target, None, 1024)
        return target

    check_inputs_are_only_read(function, [(1024,)], cuda, "scale" if is_tuned else "copy_either_way")
