"""Programs whose largest tensors do not fit the budget."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import MIB, assert_identical, bytes_before_any_tensor, small_llama, stressed, threads, train
from torch import nn

import remat

WIDTH = 32


class Scale:
    """A GPU checks parts on pages of 16 MiB, so all is larger there."""

    def __init__(self, device):
        self.device = device
        bytes_before_any_tensor(device)  # cuBLAS takes its workspaces now, and not out of a large block later.
        self.rows, self.classes, self.room = (1024, 2048, 4 * MIB) if device == "cpu" else (16384, 32768, 1024 * MIB)

    def normal(self, *shape):
        return torch.randn(shape, device=self.device)

    def labels(self, *shape):
        return torch.randint(self.classes, shape, device=self.device)


def in_parts(stats):
    return {op.name.removesuffix(" in parts") for op in stats.ops if op.name.endswith(" in parts") and op.runs > 0}


def check(program, device, room=None, host=None, fuses_on_cpu=False):
    """The program takes a Scale, whose logits in float32 are twice the room. Returns the ops that ran in parts."""
    scale = Scale(device)

    def run():
        torch.manual_seed(0)
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), program(scale))

    expected = run()
    budget = bytes_before_any_tensor(device) + int((room or 1) * scale.room)
    with remat.budget(budget, host=host and host * scale.room, device=device):
        if fuses_on_cpu:
            remat._C.fuse_from(device, 4096)
        actual = run()
        stats = remat.stats(device)
    assert_identical(actual, expected)
    assert stats.peak_bytes <= stats.budget_bytes and not stats.notes
    return in_parts(stats)


def room_for_columns(device, on_cpu, on_gpu):
    """On a GPU, a thin product of columns agrees in no smaller shape, so its operand has to be written."""
    return on_cpu if device == "cpu" else on_gpu


def products_in_parts(device):
    """With that room, a GPU's products read written operands."""
    return room_for_columns(device, {"mm"}, set())


def with_head(loss_of, dtype=torch.float32, batch=2, is_trained=False, steps=2):
    """`loss_of` takes logits of [batch, length, classes], labels, and a function that makes other logits."""

    def program(scale):
        body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()).to(scale.device, dtype)
        head = nn.Linear(WIDTH, scale.classes, bias=False).to(scale.device, dtype).requires_grad_(is_trained)
        inputs = scale.normal(batch, scale.rows // batch, WIDTH).to(dtype)
        labels = scale.labels(batch, scale.rows // batch)
        model = nn.Sequential(body, head)
        return train(model, lambda: loss_of(model(inputs), labels, lambda: head(inputs).detach()), steps)

    return program


def cross_entropy(logits, labels, other=None, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


def picked(logits, labels):
    return logits.gather(-1, labels.unsqueeze(-1)).squeeze(-1)


def scaled_in_place(logits, labels, other):
    logits = logits[:, :-1]
    logits.div_(0.7)
    return picked(logits.log_softmax(-1), labels[:, 1:]).mean()


def log_probabilities_by_text(logits, labels, other):
    return (picked(logits, labels) - torch.stack([torch.logsumexp(each, -1) for each in logits])).mean()


def distillation(logits, labels, other):
    return F.kl_div(logits.log_softmax(-1), other().log_softmax(-1), reduction="none", log_target=True).sum(-1).mean()


def with_entropy(logits, labels, other):
    return cross_entropy(logits, labels) + (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


LOSSES = {
    "cross-entropy": cross_entropy,
    "summed": lambda logits, labels, other: cross_entropy(logits, labels, reduction="sum") / 1000,
    "some ignored": lambda logits, labels, other: cross_entropy(logits, labels.masked_fill(labels % 3 == 0, -100)),
    "smoothed": lambda logits, labels, other: cross_entropy(logits, labels, label_smoothing=0.1),
    "shifted": lambda logits, labels, other: cross_entropy(logits[:, :-1].contiguous(), labels[:, 1:]),
    "capped": lambda logits, labels, other: cross_entropy(30 * torch.tanh(logits / 30), labels),
    "z-loss": lambda logits, labels, other: cross_entropy(logits, labels) + logits.logsumexp(-1).square().mean(),
    "scaled in place": scaled_in_place,
    "log-probabilities by text": log_probabilities_by_text,
    "distillation": distillation,
    "entropy": with_entropy,
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(device, name):
    assert "mm" in check(with_head(LOSSES[name]), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_trained_head(device, dtype, batch):
    program = with_head(cross_entropy, dtype, batch, is_trained=True)
    ops = check(program, device, room=room_for_columns(device, 1, 3))
    assert products_in_parts(device) | {"nll_loss_forward"} <= ops


def test_a_wide_head_trains_with_no_room_for_its_logits_gradient(cuda):
    def program(scale):
        head = nn.Linear(4096, scale.classes, bias=False, device=cuda, dtype=torch.bfloat16)
        inputs = scale.normal(1, 2 * scale.rows, 4096).bfloat16()
        loss = cross_entropy(head(inputs), scale.labels(1, 2 * scale.rows))
        loss.backward()
        return loss, head.weight.grad

    assert "mm" in check(program, cuda, room=2.25)


@pytest.mark.parametrize("count", [2, 3])
def test_with_several_threads(count):
    with threads(count):
        assert "mm" in check(with_head(LOSSES["capped"]), "cpu")


def test_a_formula_that_depends_on_the_position_is_never_split_otherwise():
    """With three threads, the CPU's SiLU takes its scalar formula for a few elements in the middle."""

    def program(scale):
        return F.silu(scale.normal(1001, WIDTH) @ scale.normal(WIDTH, 1003)).amax(1), F.silu(
            scale.normal(1001, 1) * scale.normal(1003)
        )[333]

    with threads(3):
        check(program, "cpu", room=2.5)


LAYOUTS = {
    "channels-last": lambda x: x.permute(0, 3, 1, 2),
    "batch second": lambda x: x.transpose(0, 1),
    "every other row": lambda x: x[:, :, ::2],
    "long rows with gaps": lambda x: x.view(8, -1)[:, :8192],
}
OPS_OF_ANY_LAYOUT = {
    "gelu": F.gelu,
    "gelu's gradient": lambda x: torch.ops.aten.gelu_backward(x, x),
    "logit": lambda x: x.logit(0.01),
    "silu": F.silu,
    "softmax": lambda x: x.softmax(1),
    "sum": lambda x: x.sum(1),
    "norm": lambda x: x.norm(dim=-1),
    "layer norm": lambda x: F.layer_norm(x, x.shape[-1:]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", OPS_OF_ANY_LAYOUT)
def test_a_part_may_be_contiguous_where_the_whole_is_not(device, op, layout):
    """The CPU's GELU goes to oneDNN, and its logit to MKL, only if it is contiguous."""

    def program():
        return OPS_OF_ANY_LAYOUT[op](LAYOUTS[layout](torch.randn(4, 16, 16, 128, device=device) * 2)).clone()

    torch.manual_seed(0)
    expected = program()
    torch.manual_seed(0)
    with stressed(device, defer_above=16384):
        assert_identical(program(), expected)
        assert in_parts(remat.stats(device))


@pytest.mark.parametrize("host", [None, 4])
def test_a_language_model_whose_logits_outlive_the_step(device, host):
    def program(scale):
        model = small_llama(
            device, vocab_size=4 * scale.classes, num_hidden_layers=2, hidden_size=16, intermediate_size=32
        )
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        seen = []
        for length in (scale.rows // 2, scale.rows // 2 - 7, scale.rows // 2):
            tokens = scale.labels(1, length)
            with torch.nn.attention.sdpa_kernel(
                torch.nn.attention.SDPBackend.FLASH_ATTENTION if device == "cpu" else torch.nn.attention.SDPBackend.MATH
            ):
                output = model(tokens, labels=tokens, use_cache=False)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seen += [output.loss.detach(), output.logits.argmax(-1), output.logits[0, -1].tolist()]
        return seen, model.state_dict()

    ops = check(program, device, room=room_for_columns(device, 3, 6), host=host)
    assert products_in_parts(device) | {"nll_loss_forward", "argmax"} <= ops


def test_a_wide_mlp(device):
    def program(scale):
        gate, up = (nn.Linear(WIDTH, scale.classes).to(device).requires_grad_(False) for _ in range(2))
        down = nn.Linear(scale.classes, WIDTH).to(device).requires_grad_(False)
        norm = nn.LayerNorm(scale.classes, elementwise_affine=False)
        inputs = scale.normal(scale.rows, WIDTH).requires_grad_()
        outputs = down(norm(F.silu(gate(inputs)) * up(inputs)))
        outputs.square().mean().backward()
        return outputs, inputs.grad

    assert {"addmm", "mm"} <= check(program, device, room=1.5)


def adapted_mlp(scale):
    """As peft computes it under autocast: each adapter's input is cast to float32 and back."""
    sizes = [(WIDTH, scale.classes // 2)] * 2 + [(scale.classes // 2, WIDTH)]
    layers = [[scale.normal(*shape).mul(0.1).bfloat16() for shape in ((a, b), (a, 4), (4, b))] for a, b in sizes]

    def layer(index, x):
        weight, down, up = layers[index]
        return x @ weight + x.float().bfloat16() @ down @ up * 0.5

    inputs = scale.normal(scale.rows, WIDTH).bfloat16().requires_grad_()
    hidden = -layer(0, inputs) * layer(1, inputs)
    hidden *= scale.normal(scale.classes // 2).bfloat16()
    outputs = layer(2, hidden)
    outputs.float().square().sum().backward()
    return outputs, inputs.grad


@pytest.mark.parametrize("host", [None, 4])
def test_elementwise_ops_are_fused_within_parts(device, host):
    ops = check(adapted_mlp, device, host=host, fuses_on_cpu=True)
    assert ops and products_in_parts(device) <= ops


def test_a_fused_part_runs_none_of_pytorchs_casts(device):
    scale = Scale(device)
    left, right = scale.normal(scale.rows, WIDTH), scale.normal(WIDTH, scale.classes)

    def casts(least_elements):
        remat._C.fuse_from(device, least_elements)
        logits = (left.clone() @ right.clone()).bfloat16().float().half().float()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            logits.amax(1)
        events = profile.profiler.kineto_results.events()
        return sum(event.name() == "aten::copy_" and "c10::Half" in event.dtypes() for event in events)

    with remat.budget(bytes_before_any_tensor(device) + scale.room, device=device):
        assert casts(4096) == 0 < casts(None)


def test_a_contrastive_loss(device):
    def program(scale):
        count = scale.rows * 3 // 2
        images, texts = (scale.normal(count, WIDTH).requires_grad_() for _ in range(2))
        logits = F.normalize(images) @ F.normalize(texts).T * 10
        labels = torch.arange(count, device=device)
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        return loss, images.grad, texts.grad

    assert "mm" in check(program, device, room=room_for_columns(device, 2, 4))


@pytest.mark.parametrize("room", [1, 2, 3, 4])
def test_a_symmetric_contrastive_loss(device, room):
    def program(scale):
        count = scale.rows * 3 // 2
        images = scale.normal(count, WIDTH).requires_grad_()
        texts = scale.normal(count, WIDTH).requires_grad_(room_for_columns(device, True, False))
        logits = F.normalize(images) @ F.normalize(texts).T
        logits *= 10
        labels = torch.arange(count, device=device)
        loss = F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)
        loss.backward()
        return loss, images.grad, texts.grad

    assert "mm" in check(program, device, room=room)


def test_a_graphs_edges():
    def program(scale):
        nodes = scale.normal(500, WIDTH).requires_grad_()
        weight = scale.normal(WIDTH, WIDTH)
        sources, targets = torch.randint(500, (2, 65536))
        messages = torch.relu((nodes[sources] - nodes.index_select(0, targets)) @ weight)
        sums = torch.zeros_like(nodes).index_add_(0, targets, messages)
        sums.square().mean().backward()
        return sums, nodes.grad

    with threads(1):  # With more, plain PyTorch does not repeat the gradient of indexing.
        assert check(program, "cpu")


def test_attention_by_heads_and_convolution_by_images(device):
    def program(scale):
        side = 256 if device == "cpu" else 4096
        query = scale.normal(2, 16, side, 8)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            attended = F.scaled_dot_product_attention(query, query, query, is_causal=False)
        images = scale.normal(scale.rows // 16, 1, 32, 32)
        features = F.conv2d(images, scale.normal(scale.classes // 64, 1, 3, 3), padding=1)
        return attended, features.relu().amax((2, 3))

    assert {"bmm", "amax"} <= check(program, device)


def test_any_of_a_tensor_that_is_never_written_can_be_read(device):
    def program(scale):
        left, right = scale.normal(scale.rows, WIDTH), scale.normal(WIDTH, scale.classes)
        product = left @ right
        left.zero_()
        product[5] = 1
        product[:, 7] *= 2
        reads = [product[3, 4].item(), product[5].tolist(), product[:, 7].clone(), product[::100, ::50].cpu().clone()]
        reads += [
            product[10:12].median(),
            product.T[9] + 0,
            product.topk(3).indices,
            torch.cat([product[1], product[-1]]),
        ]
        return reads, str(product), product.shape, product.stride()

    assert "clone" in check(program, device)


def test_all_of_it_can_be_copied_to_the_host(cuda):
    assert check(lambda scale: (scale.normal(scale.rows, WIDTH) @ scale.normal(WIDTH, scale.classes)).cpu(), cuda)


def test_an_error_comes_from_its_own_op():
    scale = Scale("cpu")
    with remat.budget(scale.room, device="cpu"):
        logits = scale.normal(scale.rows, WIDTH) @ scale.normal(WIDTH, scale.classes)
        labels = scale.labels(scale.rows)
        labels[-3] = scale.classes
        with pytest.raises(IndexError, match=f"Target {scale.classes} is out of bounds"):
            F.cross_entropy(logits, labels)
        with pytest.raises(IndexError, match="out of range"):
            scale.normal(scale.classes, WIDTH).index_select(0, labels.repeat(64))
        with pytest.raises(RuntimeError, match="must match the size"):
            logits + scale.normal(scale.rows + 1, 1)
        with pytest.raises(RuntimeError, match="same dtype"):
            logits @ scale.normal(scale.classes, 4).double()
        assert remat._C.is_deferred(logits)


def test_an_op_that_cannot_be_split_is_named(device):
    scale = Scale(device)
    with remat.budget(bytes_before_any_tensor(device) + scale.room, device=device):
        logits = scale.normal(scale.rows, WIDTH) @ scale.normal(WIDTH, scale.classes)
        with pytest.raises(remat.OutOfMemory, match=rf"sum needs all of a float32\[{scale.rows}, {scale.classes}\]"):
            logits.sum()
        assert logits.sum(1).shape == (scale.rows,)


def test_an_op_that_fails_leaves_its_operand_usable():
    """Had it written the second product, the sum would need two tensors that do not fit together."""

    def program(scale):
        left, right = scale.normal(scale.rows, WIDTH), scale.normal(WIDTH, scale.classes // 4)
        total = left @ right + (2 * left) @ right
        if remat._C.has_budget("cpu"):
            with pytest.raises(remat.OutOfMemory, match="sum needs all of"):
                total.sum()
        return total.amax(1)

    assert "amax" in check(program, "cpu", room=1.02)


def test_an_operand_that_is_needed_all_at_once_is_kept():
    scale = Scale("cpu")
    with remat.budget(scale.room, host=4 * scale.room, device="cpu"):
        scale.normal(scale.rows, WIDTH) @ scale.normal(WIDTH, scale.classes)
        cast = scale.normal(scale.rows, 192).bfloat16().float()
        assert remat._C.is_deferred(cast)
        scale.normal(4, scale.rows) @ cast
        assert not remat._C.is_deferred(cast)


def test_with_room_to_spare_nothing_runs_in_parts(device):
    assert not check(with_head(cross_entropy), device, room=9)


@pytest.mark.parametrize("room", [None, "tight"])
def test_the_reports_smallest_budget_knows_of_parts(device, room, tmp_path):
    scale = Scale(device)
    with remat.budget(room and bytes_before_any_tensor(device) + scale.room, device=device):
        with remat.profile(device=device) as profile:
            with_head(LOSSES["shifted"], steps=1)(scale)
    profile.save_report(tmp_path / "report.html")
    smallest = re.search(r'"smallest_budget_bytes":(\d+)', (tmp_path / "report.html").read_text())
    assert scale.room / 100 < int(smallest[1]) < scale.room


def test_a_budget_that_comes_after_the_model(device):
    scale = Scale(device)
    head = nn.Linear(WIDTH, scale.classes).to(device)
    inputs, labels = scale.normal(1, scale.rows, WIDTH), scale.labels(1, scale.rows)
    expected = cross_entropy(head(inputs), labels).item()
    with remat.budget(bytes_before_any_tensor(device) + scale.room, device=device):
        logits = head(inputs)
        head.weight.data.zero_()
        assert cross_entropy(logits, labels).item() == expected


def test_a_deferred_tensor_outlives_its_budget(device):
    scale = Scale(device)
    left, right = scale.normal(scale.rows, WIDTH), scale.normal(WIDTH, scale.classes)
    with remat.budget(bytes_before_any_tensor(device) + scale.room, device=device):
        product = (left @ right).exp()
    assert torch.equal(product, (left @ right).exp())
