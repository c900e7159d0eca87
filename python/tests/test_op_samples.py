"""PyTorch's own op samples, forward and backward, with every result evicted.

REMAT_OP_SAMPLES sets how many samples of each op are run. The counts are printed at the end; run pytest with -s.
"""

import itertools
import os
import warnings

import pytest
import torch
from support import assert_identical, deterministic_algorithms, stressed
from torch.utils._pytree import tree_leaves, tree_map_only

import remat

SAMPLES_OF_EACH = int(os.environ.get("REMAT_OP_SAMPLES", 3))
SHARDS = 4


@pytest.fixture(scope="module")
def op_db():
    from torch.testing._internal.common_methods_invocations import op_db

    # That import forbids changes to torch.backends, which other tests make.
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True
    # Uninitialized memory, such as attention's seed without dropout, has no bits to compare. Jiterator compiles slowly.
    return [op for op in op_db if not any(part in op.name for part in ("empty", "_attention_forward", "jiterator"))]


def trusted(tensor):
    """What is made from a module's buffer has lineage, although the buffer is older than the budget."""
    module = torch.nn.Identity()
    module.register_buffer("sample", tensor)
    return module(tensor)


def run(op, sample, device):
    def as_a_result(tensor):
        is_plain = tensor.layout == torch.strided and tensor.device.type == torch.device(device).type
        if not is_plain or tensor.numel() == 0:
            return tensor
        # A copy of its whole storage keeps the strides and the offset. On the CPU, a tiny one would not be evicted.
        whole = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
        roomy = torch.cat([trusted(whole), whole.new_zeros(64)])
        return roomy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).requires_grad_(
            tensor.requires_grad
        )

    torch.manual_seed(0)
    first, args, kwargs = tree_map_only(torch.Tensor, as_a_result, (sample.input, sample.args, sample.kwargs))
    results = tree_leaves(op(first, *args, **kwargs))
    inputs = [each for each in tree_leaves((first, args, kwargs)) if isinstance(each, torch.Tensor)]
    ends = [
        each
        for each in results
        if isinstance(each, torch.Tensor) and each.requires_grad and each.layout == torch.strided
    ]
    leaves = [each for each in inputs if each.requires_grad]
    gradients = []
    if ends and leaves:
        gradients = torch.autograd.grad(ends, leaves, [torch.ones_like(end) for end in ends], allow_unused=True)
    return [0, results, inputs, gradients]


def assert_identical_but_for_rounding_in_gradients(actual, expected):
    assert_identical(actual[:-1], expected[:-1])
    torch.testing.assert_close(actual[-1], expected[-1], equal_nan=True)


def checks_for(op, kind):
    """Pairs of whether to ask PyTorch for deterministic algorithms, and how to compare."""
    # PyTorch marks the ops whose backward kernels use atomics. Two equal runs prove nothing there: the gradient of one
    # sample of grid_sample is the same in 97 runs of 100.
    if kind == "cuda" and op.gradcheck_nondet_tol > 0:
        return [(False, assert_identical_but_for_rounding_in_gradients), (True, assert_identical)]
    return [(False, assert_identical)]


def plain_result(op, sample, device, compare):
    """None if PyTorch alone fails on the sample, or does not repeat itself."""
    try:
        result = run(op, sample, device)
        compare(run(op, sample, device), result)
    except Exception:
        return None
    return result


@pytest.mark.parametrize("shard", range(SHARDS))
def test_op_samples(op_db, device, shard):
    warnings.simplefilter("ignore")
    kind = torch.device(device).type
    failures, ops, samples, recomputations = [], set(), 0, 0
    for op in op_db[shard::SHARDS]:
        dtype = next(
            (each for each in (torch.float32, torch.int32, torch.complex64) if each in op.supported_dtypes(kind)), None
        )
        if dtype is None:
            continue
        has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes(kind) and dtype != torch.int32
        for sample in itertools.islice(op.sample_inputs(device, dtype, requires_grad=has_gradient), SAMPLES_OF_EACH):
            for is_deterministic, compare in checks_for(op, kind):
                with deterministic_algorithms(is_deterministic):
                    if (expected := plain_result(op, sample, device, compare)) is None:
                        continue
                    if compare is assert_identical:
                        ops.add(op.full_name)
                        samples += 1
                    with stressed(device):
                        try:
                            compare(run(op, sample, device), expected)
                        except Exception as error:
                            failures.append(f"{op.full_name}: {str(error)[:200]}")
                        recomputations += remat.stats().recomputations
    print(f"\nop_db on {kind}: {samples} samples of {len(ops)} ops, bit for bit, with {recomputations} recomputations")
    assert not failures
    assert len(ops) > 140 and recomputations > samples
