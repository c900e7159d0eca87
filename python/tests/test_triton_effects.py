"""What remat finds in a Triton kernel's IR. None of it needs a GPU."""

import pytest
import torch
import triton
import triton_kernels as kernels
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
from triton.backends.compiler import GPUTarget

from remat import _C, _inductor_triton
from remat._triton import effects_of_launch

HOPPER, BLACKWELL = GPUTarget("cuda", 90, 32), GPUTarget("cuda", 100, 32)
X, INTEGERS = torch.ones(8), torch.ones(8, dtype=torch.int64)


@pytest.mark.parametrize(
    ("name", "arguments", "written", "repeats"),
    [
        ("rotate_pair", (X, X, 8, 8), "first second", True),
        ("scale_if", (X, X, None, 0, 2.0), "target", True),
        ("scale_if", (X, X, X, 0, 2.0), "target copy", True),
        ("multiply", (X, X, X, 64, 16), "product", True),
        ("fill_after_early_return", (X, X, X, 8), "target", True),
        ("swap_in_for", (X, X, X, 2, 8), "front back", True),
        ("rotate_in_while", (X, X, X, X, 2), "first second third", True),
        ("choose_in_if", (X, X, X, 0), "left right", True),
        ("choose_with_where", (X, X, X), "left right", True),
        ("copy_through_helpers", (X, X), "target", True),
        ("through_descriptors", (X, X, "store", 32), "target", True),
        ("through_descriptors", (X, X, "scatter", 32), "target", True),
        ("through_descriptors", (X, X, "add", 32), "target", False),
        ("sum_with_atomics", (INTEGERS,), "total", False),
        ("count_through_module", (X, INTEGERS), "total", False),
        ("follow_address", (INTEGERS, X), "target", False),
        ("copy_from_annotated", (X, X), "target", True),
        ("copy_from_annotated", (4096, X), "target", False),
        ("with_assembly", (X, X, "tanh.approx.f32 $0, $1;", True), "target", True),
        ("with_assembly", (X, X, "tanh.approx.f32 $0, $1;", False), "target", False),
        ("with_assembly", (X, X, "mov.u32 $0, %smid;", True), "target", False),
        ("pointer_into_assembly", (X, X), "target", False),
        ("does_not_compile", (X, X), "source target", False),
    ],
)
def test_what_a_kernel_writes_and_whether_it_repeats(name, arguments, written, repeats):
    effects = effects_of_launch(getattr(kernels, name), arguments, BLACKWELL)
    assert (effects.written, effects.repeats, effects.escaped) == (set(written.split()), repeats, set())


def test_an_address_that_outlives_the_launch():
    effects = effects_of_launch(kernels.keep_address, (X, INTEGERS), HOPPER)
    assert (effects.escaped, effects.repeats) == ({"source"}, False)


def test_block_pointers():
    effects = effects_of_launch(kernels.copy_with_block_pointers, (X, X, 8), HOPPER)
    has_them = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)
    assert (effects.written, effects.repeats) == (({"target"}, True) if has_them else ({"source", "target"}, False))


def test_ligers_inputs_are_only_read():
    from liger_kernel.ops.swiglu import _swiglu_forward_kernel as kernel

    values = [8 if each.is_constexpr else X if each.name.endswith("_ptr") else 2 for each in kernel.params]
    effects = effects_of_launch(kernel, values, HOPPER)
    assert (effects.written, effects.repeats) == ({"c_ptr"}, True)


def under_inductor(kind, function, signature, constants=None, **options):
    """As the code that Inductor generates would wrap the function."""
    device = DeviceProperties(type="cuda", index=0, multi_processor_count=132, cc=90, warp_size=32)
    meta = {"signature": dict(zip(function.arg_names, signature, strict=True)), "device": device}
    meta |= {"constants": constants or {}, "configs": [{}]}
    inductor_meta = {"kernel_name": "kernel", "force_disable_caches": True}
    return kind(triton_meta=meta, inductor_meta=inductor_meta, filename=__file__, **options)(triton.jit(function.fn))


def access_in(description):
    names = {_C.Access.READ: "read", _C.Access.UPDATE: "update"}
    return " ".join(names[access] for access in description.access)


def test_a_templates_inputs_are_only_read_wherever_it_was_compiled():
    def template():
        signature = ["*fp32", "*fp32", "*fp32", "i32", "constexpr"]
        options = {"num_stages": 2, "num_warps": 4}
        return under_inductor(triton_heuristics.template, kernels.multiply, signature, {"SIDE": 16}, **options)

    def described(autotuner):
        description = _inductor_triton.describe(autotuner, (X, X, X, 64, 1, 1, 1))
        return access_in(description), description.repeats

    assert described(template()) == ("read read update read", True)
    from_worker = template()
    from_worker.prepare_for_pickle()
    assert described(from_worker)[0] == "update update update read"
    from_worker._reload_kernel = template
    assert described(from_worker) == ("read read update read", True)


@pytest.mark.parametrize(
    ("directions", "access"),
    [([True], "read update"), ([False], "update read"), ([True, False], "update update")],
)
def test_a_users_kernel_under_inductor_writes_what_any_of_its_configs_does(directions, access):
    configs = [{"FORWARD": forward, "num_warps": 4, "num_stages": 2} for forward in directions]
    signature = ["*fp32", "constexpr", "*fp32", "constexpr", "i32"]
    autotuner = under_inductor(
        triton_heuristics.user_autotune, kernels.copy_either_way, signature, {"unused": None}, configs=configs
    )
    description = _inductor_triton.describe(autotuner, (X, X, -1, 8, 1, 1, 1))
    assert (access_in(description), description.repeats) == (f"{access} read read", True)
    # Arguments that do not match the signature say that Inductor's convention has changed.
    description = _inductor_triton.describe(autotuner, (X, True, X, -1, 8))
    assert set(access_in(description).split()) == {"update"} and not description.repeats
