"""With a host budget, models that are larger than the budget train with the same bits."""

import io

import pytest
import torch
from support import MIB, assert_identical, bytes_before_any_tensor, mlp

import remat

# Its weights take 6 MiB.
SHAPE = {"width": 256, "depth": 24}


def on_the_host(program, device, room=4 * MIB):
    """Runs the program plainly, and then in less than the model's weights. Returns the statistics."""

    def run():
        torch.manual_seed(0)
        return program()

    expected = run()
    with remat.budget(bytes_before_any_tensor(device) + room, host="64MiB", device=device):
        actual = run()
        stats = remat.stats(device)
    assert_identical(actual, expected)
    assert stats.peak_bytes <= stats.budget_bytes and stats.host_peak_bytes <= stats.host_budget_bytes == 64 * MIB
    assert stats.offloads > 0 and stats.reloaded_bytes > 0
    return stats


@pytest.mark.parametrize("kind", [{"fused": True}, {"foreach": True}, {"foreach": False}], ids=str)
def test_training_with_clipping_and_a_changing_rate(device, kind):
    def program():
        model = mlp(device, **SHAPE)
        model[-1][0].weight = model[0][0].weight
        optimizer = torch.optim.AdamW(model.parameters(), **kind)
        norms = []
        for step in range(3):
            optimizer.param_groups[0]["lr"] = 0.01 / (step + 1)
            for _ in range(2):
                model(torch.randn(64, 256, device=device)).square().mean().backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True).item())
            optimizer.step()
            optimizer.zero_grad()
        return norms, [each.sum().item() for each in model.parameters()], model[3][0].weight.detach()

    on_the_host(program, device)


def test_a_larger_model_is_saved_from_the_cpu_and_loaded(cuda):
    def program():
        file = io.BytesIO()
        torch.save({name: tensor.cpu() for name, tensor in mlp(cuda, **SHAPE).state_dict().items()}, file)
        file.seek(0)
        model = mlp(cuda, **SHAPE)
        model.load_state_dict(torch.load(file))
        return model(torch.randn(8, 256, device=cuda)).tolist()

    on_the_host(program, cuda)


def test_a_pointer_to_a_tensor_on_the_host_gets_its_bytes(device):
    def program():
        model = mlp(device, **SHAPE)
        model(torch.randn(8, 256, device=device)).sum().backward()
        shared = torch.from_dlpack(model[-1][0].weight.grad)
        shared += 1
        model(torch.randn(8, 256, device=device)).sum().backward()
        return model[-1][0].weight.grad

    on_the_host(program, device)


def test_the_errors_name_the_host(device):
    with remat.budget(bytes_before_any_tensor(device) + 4 * MIB, device=device):
        with pytest.raises(remat.OutOfMemory, match="With a host budget"):
            mlp(device, **SHAPE)
        with pytest.raises(RuntimeError, match="control group"):
            remat.set_budget("1GiB", host=2**60, device=device)
        assert remat.stats().host_budget_bytes == 0
