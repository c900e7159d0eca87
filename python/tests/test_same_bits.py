"""Each program gives plain PyTorch's bits with every result evicted."""

import copy
import io

import pytest
import torch
from support import check_same_bits, mlp, recomputed_ops, threads, train
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import remat


def test_dropout(device):
    def program():
        model = mlp(device)
        return train(model, lambda: model(torch.randn(32, 64, device=device)).square().mean())

    assert {"addmm", "gelu", "randn"} <= recomputed_ops(check_same_bits(program, device))


def test_a_generator_of_the_programs_own(device):
    def program():
        generator = torch.Generator(device).manual_seed(5)
        first = torch.randn(2000, generator=generator, device=device)
        second = torch.empty(2000, device=device).uniform_(generator=generator)
        generator.manual_seed(6)
        return first + second, torch.rand(3, generator=generator, device=device)

    check_same_bits(program, device)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_updates_its_statistics_once(device, memory_format):
    def program():
        blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for _ in range(3)]
        model = nn.Sequential(
            *(layer for block in blocks for layer in block),
            nn.MaxPool2d(2),
            nn.InstanceNorm2d(8, track_running_stats=True),
        )
        model.to(device, memory_format=memory_format)
        images = torch.randn(4, 8, 12, 12, device=device).contiguous(memory_format=memory_format)
        trained = train(model, lambda: model(images).sin().mean())
        return trained, model.eval()(images)

    assert any("batch_norm" in name for name in recomputed_ops(check_same_bits(program, device)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_gradient_scaler(device, dtype):
    def program():
        model = mlp(device)
        kind = torch.device(device).type
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler(kind, init_scale=2.0**26, backoff_factor=2**-6)
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast(kind, dtype):
                loss = model(torch.randn(32, 64, device=device)).float().square().sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), scaler.get_scale()

    check_same_bits(program, device)


def test_hooks(device):
    def program():
        model = mlp(device)
        seen = []
        model[0].register_forward_hook(lambda _module, _inputs, output: output * 2)
        model[1].register_forward_pre_hook(lambda _module, inputs: seen.append(inputs[0]))
        model[2].register_full_backward_hook(lambda _module, _inputs, outputs: seen.append(outputs[0]))
        model[1][0].weight.register_hook(lambda gradient: gradient.clamp_(-0.01, 0.01))
        model[2][0].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
        return train(model, lambda: model(torch.randn(32, 64, device=device)).sum()), seen

    check_same_bits(program, device)


def test_an_optimizer_that_steps_within_backward(device):
    def step(parameter):
        with torch.no_grad():
            parameter -= 0.1 * parameter.grad
        parameter.grad = None

    def program():
        model = mlp(device)
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        outputs = [model(torch.randn(32, 64, device=device)) for _ in range(1)]
        outputs[0].square().sum().backward()
        return outputs, model.state_dict()

    check_same_bits(program, device)


class ScaledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.mark_dirty(x)
        ctx.kept_aside = x.sign()
        x.mul_(scale)
        ctx.save_for_backward(x, scale)
        return x

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return gradient * scale * ctx.kept_aside.abs(), (gradient * x / scale).sum(0)


def test_a_custom_function(device):
    def program():
        model = mlp(device)
        scale = torch.rand(64, device=device).add(1).requires_grad_()
        trained = train(model, lambda: ScaledInPlace.apply(model(torch.randn(32, 64, device=device)) + 1, scale).sum())
        return trained, scale.grad

    check_same_bits(program, device)


def test_double_backward(device):
    def program():
        model = mlp(device)

        def penalty():
            x = torch.randn(32, 64, device=device, requires_grad=True)
            (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
            return (gradient.norm(dim=1) - 1).square().mean()

        return train(model, penalty)

    check_same_bits(program, device)


def test_function_transforms(device):
    def program():
        weight, rows = torch.randn(48, 48, device=device), torch.randn(6, 48, device=device)
        per_row = torch.func.vmap(torch.func.grad(lambda w, row: (w @ row).tanh().sum()), (None, 0))(weight, rows)
        return per_row, torch.func.jvp(torch.sin, (weight,), (weight * 2,))

    check_same_bits(program, device)


def test_accumulation_and_a_retained_graph(device):
    def program():
        model = mlp(device)
        total = torch.zeros((), device=device)
        for _ in range(4):
            loss = model(torch.randn(32, 64, device=device)).square().mean()
            loss.backward(retain_graph=True)
            loss.backward()
            total += loss.detach()
        return total, [parameter.grad for parameter in model.parameters()]

    check_same_bits(program, device)


def optimizers():
    for name, kind in vars(torch.optim).items():
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer:
            yield pytest.param(kind, {}, id=name)
            for option in {"foreach", "fused"} & set(kind.__init__.__code__.co_varnames):
                yield pytest.param(kind, {option: True}, id=f"{name}-{option}")


@pytest.mark.parametrize(("kind", "options"), sorted(optimizers(), key=lambda case: case.id))
def test_every_optimizer(device, kind, options):
    def program():
        table = nn.Embedding(50, 40, sparse=kind is torch.optim.SparseAdam).to(device)
        linear = nn.Linear(40, 40, bias=False).to(device)
        trained = [table.weight] if table.sparse else [table.weight, linear.weight]
        optimizer = kind(trained, lr=0.01, **options)
        words = torch.randperm(50, device=device)[:30]

        def closure():
            optimizer.zero_grad()
            loss = linear(linear(table(words)).tanh()).square().mean()
            loss.backward()
            return loss

        losses = [optimizer.step(closure) for _ in range(3)]
        return losses, trained, optimizer.state_dict()["state"]

    try:
        program()
    except RuntimeError as error:
        assert "fused" in str(error)  # PyTorch has no such kernel for this device.
        del options["fused"]
    check_same_bits(program, device)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_model_that_already_checkpoints(device, use_reentrant):
    def program():
        model = mlp(device)

        def loss():
            x = torch.randn(32, 64, device=device, requires_grad=True)
            for block in model:
                x = checkpoint(block, x, use_reentrant=use_reentrant)
            return x.square().mean()

        return train(model, loss)

    check_same_bits(program, device)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_on_packed_sequences(device, kind):
    def program():
        model = kind(16, 32, num_layers=2).to(device)

        def loss():
            x = torch.randn(9, 4, 16, device=device).tanh()
            lengths = torch.tensor([4, 3, 2, 1]) * 2
            packed, _ = model(nn.utils.rnn.pack_padded_sequence(x, lengths))
            return nn.utils.rnn.pad_packed_sequence(packed)[0].square().sum() + model(x)[0].sum()

        return train(model, loss)

    check_same_bits(program, device)


def test_a_transformer_with_attention_dropout(device):
    def program():
        model = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True).to(device)
        x = torch.randn(2, 24, 32, device=device)
        trained = train(model, lambda: model(x).sin().mean())
        with torch.inference_mode():
            return trained, model.eval()(x)

    check_same_bits(program, device)


def test_writes_through_views_and_out_arguments(device):
    def program():
        a = torch.randn(64, 64, device=device)
        before = a * 2
        a[3:9].mul_(5)
        a.t()[0] = 7
        pieces = torch.empty(2, 64, 64, device=device)
        pieces[0].copy_(a)
        torch.mm(a, before, out=pieces[1])
        grown = torch.zeros(8, device=device).resize_(4000).fill_(2)
        grown_by_out = torch.add(a, 1, out=torch.empty(0, device=device))
        between = a.exp()
        a.zero_()
        return before, pieces, grown, grown_by_out, between, a, torch.complex(before, between).conj() @ (before * 1j)

    check_same_bits(program, device)


def test_a_result_outlives_a_write_to_the_weights(device):
    early = mlp(device)  # It is made before the budget.

    def program():
        results = []
        for model in (early, mlp(device)):
            saved = copy.deepcopy(model.state_dict())
            results.append(model(torch.randn(32, 64, device=device)))
            model[0][0].weight.data.mul_(2)
            results.append(model(torch.randn(32, 64, device=device)))
            model.load_state_dict(saved)
        return results

    check_same_bits(program, device)


def test_an_op_that_may_not_repeat_is_never_run_twice(device):
    with remat.budget("1GiB", device=device), threads(2):
        index, rows = torch.randint(10, (5000,), device=device), torch.randn(5000, 100, device=device)
        last_rows = torch.zeros(10, 100, device=device).index_copy_(0, index, rows)
        sums = torch.zeros(10, 100, device=device).index_add(0, index, rows)
        counts = torch.zeros(1000, dtype=torch.long, device=device).index_add(0, index, index)
        remat._C.evict_all(device)
        # Only a GPU adds floats with atomics.
        assert [remat._C.is_evicted(each) for each in (last_rows, sums, counts)] == [False, device == "cpu", True]
        held = remat.stats().unevictable["results of ops that may not repeat their bits"]
        assert held == (4096 if device == "cpu" else 8192)


@pytest.mark.parametrize("queries", [1, 4, 63, 64, 200])
def test_attention_on_few_queries_reads_the_same_twice_on_cuda(cuda, queries):
    with remat.budget("1GiB", device=cuda), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        query = torch.randn(16, 32, queries, 128, device=cuda, dtype=torch.bfloat16)
        keys, values = (torch.randn(16, 8, 1500, 128, device=cuda, dtype=torch.bfloat16) for _ in range(2))
        result = functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)
        first = result.cpu()
        for _ in range(10):
            remat._C.evict_all(cuda)
            assert remat._C.is_evicted(result) == (queries >= 64)
            assert torch.equal(result.cpu(), first)


def test_saving_and_resuming(device):
    def program():
        model = mlp(device)
        optimizer = torch.optim.Adam(model.parameters())
        x = torch.randn(32, 64, device=device)
        train(model, lambda: functional.mse_loss(model(x), x), optimizer=optimizer)
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "output": model(x)}, file := io.BytesIO()
        )
        saved = torch.load(io.BytesIO(file.getvalue()))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        if remat._C.has_budget(device):
            remat.reset_stats()
        return saved["output"], train(model, lambda: functional.mse_loss(model(x), x), optimizer=optimizer)

    # Saving takes the weights' pointers, and they must still be recomputed from.
    assert "addmm" in recomputed_ops(check_same_bits(program, device))
