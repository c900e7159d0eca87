"""Custom ops are ordinary: their operands move and wait on the host, and what follows them is recomputed."""

import ctypes

import pytest
import torch
from support import (
    MIB,
    assert_identical,
    bytes_before_any_tensor,
    check_same_bits,
    on_the_host,
    recomputed_ops,
    small_llama,
    stressed,
)

import remat


@pytest.fixture
def define(request, device):
    """Defines a custom op whose name is this test's own."""

    def decorate(function, mutates=()):
        name = "".join(letter for letter in request.node.name if letter.isalnum())
        op = torch.library.custom_op(f"remat_tests::{name}", function, mutates_args=mutates)
        op.full_name = f"remat_tests::{name}"
        return op

    return decorate


def alias_of(tensor):
    """The same bytes through a raw pointer, as a kernel of another library would get them."""
    if tensor.is_cuda:
        return torch.from_dlpack(tensor)
    memory = (ctypes.c_byte * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


def double_through_pointers(x: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(x)
    torch.mul(alias_of(x), 2, out=alias_of(result))
    return result


def test_what_surrounds_an_unknown_op_is_recomputed(device, define):
    double = define(double_through_pointers)

    def program():
        x = torch.rand(4096, device=device)
        for _ in range(4):
            before = x.sin()
            x = double(before).cos()
        if remat._C.has_budget(device):
            assert remat._C.is_evicted(before) and remat._C.is_evicted(x)
            assert "tensors whose raw pointer was taken" not in remat.stats().unevictable
        return before, x

    assert {"sin", "cos"} <= recomputed_ops(check_same_bits(program, device))


def test_an_allowed_op_is_recomputed_with_its_random_numbers(device, define):
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return double_through_pointers(x) + torch.rand_like(x)

    op = define(noisy)
    remat.allow_recompute(op.full_name)
    stats = check_same_bits(lambda: op(op(torch.rand(4096, device=device))), device)
    assert op.full_name.partition("::")[2] in recomputed_ops(stats)


def test_an_allowed_op_that_reads_another_tensor_is_not_recomputed(device, define):
    hidden = []

    def add_hidden(x: torch.Tensor) -> torch.Tensor:
        return x + hidden[0]

    op = define(add_hidden)
    remat.allow_recompute(op.full_name)

    def program():
        hidden[:] = [torch.rand(4096, device=device)]
        first = op(torch.rand(4096, device=device))
        hidden[0] += 1
        return first, op(first), hidden.pop()

    check_same_bits(program, device)


def test_a_write_that_the_schema_leaves_out_is_found(device, define):
    def bump(x: torch.Tensor) -> torch.Tensor:
        alias_of(x).add_(1)
        return x * 2

    op = define(bump)

    def program():
        results = []
        for _ in range(5):
            x = torch.rand(4099, device=device)
            results += [x.exp(), op(x), x]
        return results

    check_same_bits(program, device)


@pytest.mark.parametrize("of_result", [False, True], ids=["operand", "result"])
def test_an_alias_that_outlives_the_call_keeps_its_bytes(device, define, of_result):
    kept = []

    def keep(x: torch.Tensor) -> torch.Tensor:
        result = x * 2
        kept.append(torch.from_dlpack(result if of_result else x))
        return torch.from_dlpack(kept[-1]) if of_result else result

    op = define(keep)

    def program():
        results = [op(torch.rand(4096, device=device)) for _ in range(4)]
        aliases = [kept.pop().clone() for _ in range(4)]
        return results, aliases

    check_same_bits(program, device)


def test_a_mutating_op_updates_tensors_that_wait_on_the_host(device, define):
    def step(weight: torch.Tensor, change: torch.Tensor) -> None:
        alias_of(weight).add_(alias_of(change))

    op = define(step, mutates=["weight"])

    def program():
        weights = [torch.rand(MIB // 8).to(device, copy=True).requires_grad_() for _ in range(16)]
        for weight in weights * 3:
            op(weight.detach(), torch.rand(MIB // 8, device=device))
        return [weight.sum().item() for weight in weights]

    on_the_host(program, device)


def test_an_op_that_is_defined_again_has_its_new_schema(device):
    def program():
        results = []
        for schema, kernel in [("(Tensor x) -> ()", lambda x: None), ("(Tensor(a!) x) -> ()", zero_through_pointer)]:
            with torch.library._scoped_library("remat_again", "FRAGMENT") as library:
                library.define(f"touch{schema}")
                library.impl("touch", kernel, "CompositeExplicitAutograd")
                for _ in range(3):
                    x = torch.rand(4096, device=device)
                    torch.ops.remat_again.touch(x)
                    results.append(x)
        return results

    def zero_through_pointer(x):
        alias_of(x).zero_()

    check_same_bits(program, device)


def test_an_op_that_raises_leaves_its_operands_free_to_move(device, define):
    def refuse(x: torch.Tensor) -> torch.Tensor:
        x.data_ptr()
        raise ValueError("no")

    op = define(refuse)
    with stressed(device):
        x = torch.ones(4096, device=device)
        with pytest.raises(ValueError, match="no"):
            op(x)
        assert "tensors whose raw pointer was taken" not in remat.stats().unevictable
        assert (x + 1).sum().item() == 8192


def test_out_of_memory_names_the_op_and_the_remedy(device, define):
    double = define(double_through_pointers)
    with remat.budget(bytes_before_any_tensor(device) + 8 * MIB, device=device):
        with pytest.raises(remat.OutOfMemory, match=rf'remat.allow_recompute\("{double.full_name}"\)'):
            [double(torch.rand(MIB // 4, device=device)).sin() for _ in range(12)]
        remat.allow_recompute(double.full_name)
        assert len([double(torch.rand(MIB // 4, device=device)).sin() for _ in range(12)]) == 12


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("double", "library::op"),
        ("remat_tests::nothing", "there is no op"),
        ("aten::index_add", "PyTorch's own"),
        ("inductor::resize_storage_bytes_", "write to none"),
    ],
)
def test_names_that_cannot_be_allowed(name, complaint):
    with pytest.raises(ValueError, match=complaint):
        remat.allow_recompute(name)


def test_torchvisions_ops_are_recomputed(device):
    import torchvision

    def program():
        features = torch.randn(2, 8, 16, 16, device=device)
        boxes = torch.tensor([[0, 1, 1, 9, 9], [1, 2, 3, 12, 14.0]], device=device)
        offsets, weight = torch.randn(2, 18, 14, 14, device=device), torch.randn(4, 8, 3, 3, device=device)
        return torchvision.ops.roi_align(features, boxes, 5), torchvision.ops.deform_conv2d(features, offsets, weight)

    assert {"roi_align", "deform_conv2d"} <= recomputed_ops(check_same_bits(program, device))


def test_torchaos_int8_weights_train_an_adapter(device):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def program():
        frozen = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64)).to(device)
        quantize_(frozen.requires_grad_(False), Int8WeightOnlyConfig())
        x = torch.randn(32, 64, device=device, requires_grad=True)
        frozen(x).square().sum().backward()
        return x.grad

    check_same_bits(program, device)


def test_qlora(device, tmp_path):
    import peft
    import transformers

    small_llama("cpu", hidden_size=128, intermediate_size=384, num_hidden_layers=8).save_pretrained(tmp_path)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)

    def program():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=nf4, use_cache=False, device_map=device, attn_implementation="eager"
        )
        model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.05, target_modules="all-linear")).train()
        ids = torch.randint(3, 500, (8, 64), device=device)
        model(ids, labels=ids).loss.backward()
        return [each.grad for each in model.parameters() if each.requires_grad]

    # The step holds about 90 MiB with no budget.
    stats = check_same_bits(program, device, room=16 * MIB)
    assert any("4bit" in name for name in recomputed_ops(stats))


def test_4_bit_weights_wait_on_the_host(device):
    import bitsandbytes

    def program():
        layers = [bitsandbytes.nn.Linear4bit(256, 256, quant_type="nf4").to(device) for _ in range(96)]
        model = torch.nn.Sequential(*(torch.nn.Sequential(each, torch.nn.LayerNorm(256)) for each in layers))
        return model.to(device)(torch.randn(2, 256, device=device)).tolist()

    on_the_host(program, device, room=2 * MIB)


def test_an_8_bit_optimizer_with_a_host_budget(device):
    import bitsandbytes

    def program():
        model = torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(24)]).to(device)
        optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
        for _ in range(2):
            model(torch.randn(8, 256, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [each.double().sum().item() for each in model.parameters()]

    on_the_host(program, device)


def test_the_same_op_gives_the_same_bits_with_a_budget_set_later(device, define):
    double = define(double_through_pointers)
    early = torch.rand(4096, device=device)
    with stressed(device):
        assert_identical([double(early) for _ in range(3)], [early * 2] * 3)
