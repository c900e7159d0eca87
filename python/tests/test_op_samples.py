"""PyTorch's own op samples, with every result evicted."""

import functools
import warnings

import pytest
import torch
from sample_tables import (
    Sample,
    as_operands,
    assert_none_dropped_out,
    check_table,
    copies_of,
    gradients,
    load,
    plain_cases,
    tensors_in,
)
from support import stressed
from torch.utils._pytree import tree_map_only

UNINITIALIZED = "it returns uninitialized memory, which has no bits to compare"
JITERATOR = "it has no kernel for the CPU, and compiles slowly for a GPU"
# An op is left out by its name, in all modes; or as "name(out=)", in those with out=.
NO_CUDA_KERNEL = "PyTorch has no kernel for CUDA"
LEFT_OUT = {
    "empty": UNINITIALIZED,
    "empty_like": UNINITIALIZED,
    "empty_permuted": UNINITIALIZED,
    "empty_strided": UNINITIALIZED,
    "new_empty": UNINITIALIZED,
    "new_empty_strided": UNINITIALIZED,
    "torch.ops.aten._efficient_attention_forward": "without dropout, the seed that it returns is uninitialized",
    "torch.ops.aten._flash_attention_forward": "without dropout, the seed that it returns is uninitialized",
    "jiterator_2inputs_2outputs": JITERATOR,
    "jiterator_4inputs_with_extra_args": JITERATOR,
    "jiterator_binary": JITERATOR,
    "jiterator_binary_return_by_ref": JITERATOR,
    "jiterator_unary": JITERATOR,
    "_batch_norm_with_update(out=)": "its outs have other names than out",
    "equal(out=)": "it returns a bool, and has no out",
    "histogramdd(out=)": "no overload of it takes an out",
    "sparse.sampled_addmm(out=)": "its out must be sparse",
}
LEFT_OUT_ON = {
    "cpu": {
        "nn.functional.batch_norm.without_cudnn": "the table has it for CUDA only",
        "torch._scaled_mm_v2": "PyTorch 2.11 has no kernel for the CPU",
    },
    "cuda": {
        "histogram": NO_CUDA_KERNEL,
        "histogramdd": NO_CUDA_KERNEL,
        "narrow_copy(out=)": NO_CUDA_KERNEL,
        "sparse.mm.reduce": NO_CUDA_KERNEL,
    },
}

# How to make the out= tensor for a result.
OUTS = {
    "out of the right size": lambda shape, **options: torch.ones(shape, **options),
    "out that grows from nothing": lambda shape, **options: torch.empty(0, **options),
    "out that outgrows a buffer": lambda shape, **options: torch.ones(shape.numel() // 2, **options)[:0],
}
MODES = ["gradients", "no gradients", "operands on the host", "in parts", "fused", *OUTS]


def run(op, operands, mode, make_outs):
    sources = None if mode == "operands on the host" else []
    first, args, kwargs = inputs = copies_of(operands, sources)
    out = {"out": tree_map_only(functools.partial, lambda make: make(), make_outs)} if mode in OUTS else {}
    with torch.set_grad_enabled(mode != "no gradients"):
        results = op(first, *args, **kwargs | out)
    return [results, tensors_in(inputs), out], gradients(results, inputs)


def outs_for(op, operands, mode):
    first, args, kwargs = copies_of(operands, None)
    results = op(first, *args, **kwargs)

    def maker(result):
        return functools.partial(OUTS[mode], result.shape, dtype=result.dtype, device=result.device)

    return maker(results) if isinstance(results, torch.Tensor) else tuple(maker(each) for each in results)


def samples_of(op, device, mode):
    kind = torch.device(device).type
    supported = op.supported_dtypes(kind)
    preferred = [torch.float32, torch.int32, torch.complex64, *sorted(supported, key=str)]
    dtype = next((each for each in preferred if each in supported), None)
    if dtype is None:
        return
    has_gradient = (
        mode in ("gradients", "operands on the host", "in parts", "fused")
        and op.supports_autograd
        and dtype in op.supported_backward_dtypes(kind)
        and (dtype.is_floating_point or dtype.is_complex)
    )

    def prepare(operands):
        return functools.partial(run, op, operands, mode, outs_for(op, operands, mode) if mode in OUTS else None)

    # op.sample_inputs() inspects the whole stack, which takes longer than all else here.
    for sample in op.sample_inputs_func(op, device, dtype, has_gradient):
        # That driver takes its first pivots from uninitialized memory, so two equal runs prove nothing.
        if sample.kwargs.get("driver") == "gelsy":
            continue
        operands = as_operands((sample.input, sample.args, sample.kwargs), device)
        has_atomics = kind == "cuda" and op.gradcheck_nondet_tol > 0 and has_gradient
        yield Sample(functools.partial(prepare, operands), has_atomics)


def entries(device, mode):
    left_out = LEFT_OUT | LEFT_OUT_ON[torch.device(device).type]
    for op in load("common_methods_invocations").op_db:
        name = f"{op.full_name}(out=)" if mode in OUTS else op.full_name
        if op.full_name not in left_out and name not in left_out and (op.supports_out or mode not in OUTS):
            yield name, samples_of(op, device, mode)


def test_no_op_drops_out(device):
    """The other test fails for that too, but this one names the ops of all modes at once."""
    warnings.simplefilter("ignore")
    reasons = {}
    for mode in MODES:
        for name, samples in entries(device, mode):
            if (why := plain_cases(name, samples, 1)[1]) is not None:
                reasons.setdefault(name, why)
    assert_none_dropped_out(reasons)


@pytest.mark.parametrize("mode", MODES)
def test_op_samples(device, mode):
    has_host = mode == "operands on the host"
    options = {"defer_above": 64} if mode == "in parts" else {}
    if options and device != "cpu":  # Each new shape is rehearsed, which waits for the GPU many times.
        options["count"] = 1
    stats, cases = check_table(
        f"op_db, {mode}", entries(device, mode), device, has_host, fuses=mode == "fused", **options
    )
    assert any(op.name == "addmm in parts" for op in stats.ops) == (mode == "in parts")
    assert any("+" in op.name for op in stats.ops) == (mode == "fused")
    assert cases > (300 if mode in OUTS else 600)
    assert (stats.offloads if has_host else stats.recomputations) > cases


def test_unary_ops_in_parts_of_a_tensor_that_is_not_contiguous():
    """The table's own samples are too small for a part to be whole vectors, which the CPU checks in another way."""
    warnings.simplefilter("ignore")
    ops = [op for op in load("common_methods_invocations").unary_ufuncs if "jiterator" not in op.name]
    ops = [
        op for op in ops if torch.float32 in op.supported_dtypes("cpu") and not op.sample_kwargs("cpu", None, None)[0]
    ]
    assert len(ops) > 100
    x = torch.rand(8, 4096)

    def results(op):
        return [op(x.clone().T), op(x.clone()[:, :2048])]

    for op in ops:
        expected = results(op)
        with stressed("cpu", defer_above=16384):
            torch.testing.assert_close(results(op), expected, rtol=0, atol=0, equal_nan=True, msg=op.name)
