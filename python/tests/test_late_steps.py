"""Beyond the card, an optimizer's step ends during the next forward pass. The program must not be able to tell."""

import gc
import io

import pytest
import torch
from support import MIB, bytes_before_any_tensor, mlp, on_the_host

import remat

# Its weights take 6 MiB.
SHAPE = {"width": 256, "depth": 24}
KINDS = [{"fused": True}, {"foreach": True}]


class Training:
    """After these first steps, every part of a step has run once, and so may wait."""

    def __init__(self, device, **options):
        self.device = device
        self.model = mlp(device, **SHAPE)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, **options)
        for _ in range(2):
            self.step()
            self.optimizer.zero_grad()

    def loss(self):
        return self.model(torch.randn(8, 256, device=self.device)).square().mean()

    def step(self):
        self.loss().backward()
        self.optimizer.step()

    def sums(self):
        return [each.sum().item() for each in self.model.parameters()]


def test_the_copies_of_a_step_come_with_the_next_forward_pass(device):
    with remat.budget(bytes_before_any_tensor(device) + 4 * MIB, host=64 * MIB, device=device):
        training = Training(device, fused=True)
        training.loss().backward()
        remat.reset_stats()
        training.optimizer.step()
        assert remat.stats().reloaded_bytes < 4 * MIB
        training.loss()
        assert remat.stats().reloaded_bytes + remat.stats().updated_on_host_bytes > 14 * MIB


def save_and_load(training):
    file = io.BytesIO()
    torch.save([training.model.state_dict(), training.optimizer.state_dict()["state"]], file)
    file.seek(0)
    weights, state = torch.load(file, map_location="cpu")
    return [each.sum().item() for each in [*weights.values(), *(entry["exp_avg"] for entry in state.values())]]


def write_through_a_pointer(training):
    torch.from_dlpack(training.model[-2][0].weight.detach()).add_(1)


def overwrite_a_weight(training):
    training.model[-2][0].weight.data.fill_(0.01)


def step_again_and_again(training):
    for _ in range(12):
        training.optimizer.step()


def shrink_the_host_budget(training):
    if remat._C.has_budget(training.device):
        stats = remat.stats()
        for host in (40 * MIB, stats.host_budget_bytes):
            remat.set_budget(stats.budget_bytes, host=host, device=training.device)


def drop_the_optimizer(training):
    training.optimizer = torch.optim.SGD(training.model.parameters(), 0.1, foreach=True)


AFTER_A_STEP = {
    "read a weight": lambda training: training.model[-1][0].weight[3].tolist(),
    "read a gradient": lambda training: training.model[-1][0].weight.grad.sum().item(),
    "zero the gradients in place": lambda training: training.optimizer.zero_grad(set_to_none=False),
    "change the rate": lambda training: training.optimizer.param_groups[0].update(lr=0.5),
    "save": save_and_load,
    "write through a pointer": write_through_a_pointer,
    "overwrite a weight": overwrite_a_weight,
    "step again": step_again_and_again,
    "shrink the host budget": shrink_the_host_budget,
    "drop the optimizer": drop_the_optimizer,
}


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("action", AFTER_A_STEP)
def test_whatever_follows_a_step_sees_all_of_it(device, kind, action):
    def program():
        training = Training(device, **kind)
        training.step()
        seen = AFTER_A_STEP[action](training)
        training.step()
        return seen or 0, training.sums()

    on_the_host(program, device)


def test_a_graph_that_a_late_step_has_made_stale_is_refused(device):
    def program():
        training = Training(device, foreach=True)
        stale = training.loss()
        training.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        return training.sums()

    on_the_host(program, device)


def test_a_model_that_is_dropped_after_a_step_leaves_nothing(device):
    with remat.budget(bytes_before_any_tensor(device) + 4 * MIB, host=64 * MIB, device=device):
        Training(device, fused=True).step()
        gc.collect()
        assert remat.stats().host_bytes == 0


def test_a_rate_that_is_a_tensor_may_change_after_the_step(device):
    def program():
        training = Training(device, fused=True)
        rate = torch.tensor(0.01, device=device)
        training.optimizer.param_groups[0]["lr"] = rate
        for _ in range(3):
            training.step()
            rate.mul_(2)
        return training.sums()

    on_the_host(program, device)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_scaler_skips_the_steps_that_overflow(device, kind):
    def program():
        training = Training(device, **kind)
        scaler = torch.amp.GradScaler(device)
        scales = []
        for step in range(5):
            scaler.scale(training.loss() * (float("inf") if step == 3 else 1)).backward()
            scaler.step(training.optimizer)
            scaler.update()
            training.optimizer.zero_grad()
            scales.append(scaler.get_scale())
        assert scales[3] < scales[2]
        return scales, training.sums()

    on_the_host(program, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("optimizer", "options"), [("AdamW", {"weight_decay": 0.3}), ("AdamW", {"maximize": True}), ("Adam", {})], ids=str
)
def test_the_host_updates_with_the_gpus_bits(cuda, dtype, optimizer, options):
    """The gradients hold all that two processors might treat differently: subnormals, infinities and NaN."""

    def program():
        scales = torch.tensor([float("inf"), float("nan"), 0, *(2.0**power for power in range(100, -154, -1))])
        count = 96 // dtype.itemsize
        weights = [torch.randn(255, 257).to(cuda, dtype).requires_grad_() for _ in range(count)]
        adam = getattr(torch.optim, optimizer)(weights, 0.1, fused=True, **options)
        for _ in range(4):
            for weight in weights:
                weight.grad = (torch.randn(255, 257) * scales).to(cuda, dtype)
            adam.step()
        tensors = weights + [entry[name] for entry in adam.state.values() for name in ("exp_avg", "exp_avg_sq")]
        return [each.detach().cpu().view(torch.uint8).numpy().tobytes() for each in tensors]

    assert on_the_host(program, cuda).updated_on_host_bytes > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_host_takes_its_share_after_clipping(cuda, dtype):
    """The biases are in a group of their own, as transformers has them, so one part of the step spans all layers."""

    def program():
        model = mlp(cuda, **SHAPE).to(dtype)
        groups = [{"params": [each for each in model.parameters() if each.dim() == dim]} for dim in (2, 1)]
        adam = torch.optim.AdamW(groups, 0.01, eps=1e-4, fused=True)
        for _ in range(5):
            model.zero_grad()
            model(torch.randn(8, 256, device=cuda, dtype=dtype)).square().mean().backward()
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-4) > 1e-4
            adam.step()
        tensors = [tensor for each in model.parameters() for tensor in (each, each.grad)]
        return [each.detach().cpu().view(torch.uint8).numpy().tobytes() for each in tensors]

    assert on_the_host(program, cuda).updated_on_host_bytes > 0
