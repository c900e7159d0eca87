"""The budget is hard, can be changed, and fails clearly."""

import gc
import random

import pytest
import torch
from support import MIB, assert_identical, bytes_before_any_tensor, check_same_bits, mlp, recomputed_ops, train

import remat


def deep_training(device, model=None, steps=3):
    model = mlp(device, width=128, depth=24) if model is None else model
    return train(model, lambda: model(torch.randn(2048, 128, device=device)).square().mean(), steps)


def peak_of(program, device):
    """Unfused, as in plain PyTorch."""
    with remat.budget(None, device=device):
        remat._C.fuse_from(device, None)
        program()
        stats = remat.stats()
    assert stats.evictions == stats.recomputations == 0
    return stats.peak_bytes


def share_of_peak(share, program, device):
    outside = bytes_before_any_tensor(device)
    return outside + int(share * (peak_of(program, device) - outside))


@pytest.mark.parametrize("share", [0.7, 0.4, 0.25])
def test_training_in_a_share_of_its_peak(device, share):
    budget = share_of_peak(share, lambda: deep_training(device), device)
    stats = check_same_bits(lambda: deep_training(device), device, budget)
    assert 0.9 * budget < stats.peak_bytes <= budget == stats.budget_bytes


def test_what_fits_is_never_recomputed(device):
    with remat.budget(peak_of(lambda: deep_training(device), device), device=device):
        deep_training(device)
        assert remat.stats().recomputations == 0


def test_a_model_that_was_made_before_the_budget(device):
    models = [mlp(device, width=128, depth=24) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    stats = check_same_bits(lambda: deep_training(device, models.pop()), device, room=30 * MIB)
    assert "addmm" in recomputed_ops(stats) or "gelu" in recomputed_ops(stats)


def test_pytorchs_own_counters_on_cuda(cuda):
    early = torch.ones(40 * MIB, dtype=torch.uint8, device=cuda)
    budget = bytes_before_any_tensor(cuda) + 30 * MIB
    with remat.budget(budget):
        before = torch.cuda.memory_allocated()
        assert before > early.nbytes
        torch.cuda.reset_peak_memory_stats()
        assert torch.cuda.max_memory_allocated() == before
        deep_training(cuda)
        assert before + 20 * MIB < torch.cuda.max_memory_allocated() == remat.stats().peak_bytes <= budget
        assert torch.cuda.memory_reserved() <= budget + 16 * MIB

        del early  # The arena takes over its room.
        torch.ones(60 * MIB, dtype=torch.uint8, device=cuda)


def test_a_kernels_temporaries_count(device):
    with remat.budget(None, device=device):
        x = torch.rand(512, 512, device=device)
        with remat.phase("inverse", quiet=True) as phase:
            inverse = torch.linalg.inv(x)
    assert phase.device.peak_bytes >= phase.device.before_bytes + 2 * inverse.nbytes


def test_out_of_memory_names_the_modules_and_the_program_goes_on(device):
    def build():
        torch.manual_seed(1)
        # A batch norm cannot run in parts.
        layers = torch.nn.Linear(256, 4096), torch.nn.BatchNorm1d(4096, track_running_stats=False)
        return torch.nn.Sequential(*layers, torch.nn.Linear(4096, 1)).to(device)

    def step(model, rows):
        return train(model, lambda: model(torch.ones(rows, 256, device=device)).sum(), steps=1)

    expected = step(build(), 8)
    with remat.budget(bytes_before_any_tensor(device) + 24 * MIB, device=device):
        model = build()
        # So small a budget has no room to try a GPU's product in parts.
        first = "batch_norm needs all .* in 1" if device == "cpu" else "for addmm in 0"
        for rows, where in [(4000, rf"{first} \(forward\)"), (550, r"\(backward\)")]:
            with pytest.raises(
                remat.OutOfMemory, match=rf"(?s){where}.*parameters, 4\.06 MiB.*by module: .*0, "
            ) as caught:
                step(model, rows)
            assert isinstance(caught.value, torch.OutOfMemoryError)
            del caught
        assert_identical(step(model, 8), expected)


def test_the_recompute_limit(device):
    with remat.budget("1GiB", device=device):
        x = torch.zeros(4096, device=device)
        for _ in range(20):
            x = x + 1
        remat._C.evict_all(device)
        remat.set_recompute_limit(5)
        try:
            with pytest.raises(remat.OutOfMemory, match="more than 5 recomputations"):
                x.sum()
        finally:
            remat.set_recompute_limit(0)
        assert x.max().item() == 20


def test_a_budget_that_is_refused_leaves_the_old_one(device):
    too_little = bytes_before_any_tensor(device) + MIB
    with remat.budget("1GiB", device=device):
        model = mlp(device, width=1024)
        expected = model.eval()(torch.ones(4, 1024, device=device))
        with pytest.raises(remat.OutOfMemory, match="parameters"):
            remat.set_budget(too_little, device=device)
        assert remat.stats().budget_bytes == 1 << 30
        assert_identical(model(torch.ones(4, 1024, device=device)), expected)


def test_pointers_stay_valid_while_the_budget_changes(device):
    outside = bytes_before_any_tensor(device)
    choices = random.Random(3)
    held = []
    for turn in range(40):
        budget = outside + choices.choice([24, 40, 200, 1000]) * MIB
        remat.set_budget(budget, device=device)
        tensor = torch.full([choices.randrange(100, 300_000)], float(turn), device=device).add(0)
        held.append((tensor, turn, tensor.data_ptr() if choices.random() < 0.6 else None))
        if len(held) > 8:
            held.pop(choices.randrange(8))
        others = [torch.rand(MIB, device=device) for _ in range(8)]
        assert remat.stats().peak_bytes <= budget
        del others
        if choices.random() < 0.3:
            remat.clear_budget(device)
        for tensor, value, pointer in held:
            assert tensor.min() == tensor.max() == value
            assert pointer is None or pointer == tensor.data_ptr()


def test_a_long_loop_stays_level(device):
    with remat.budget(bytes_before_any_tensor(device) + 8 * MIB, device=device):
        model = mlp(device)
        optimizer = torch.optim.Adam(model.parameters())
        average = torch.zeros(64, device=device)
        marks = []
        for step in range(600):
            output = model(torch.randn(256, 64, device=device))
            average = 0.9 * average + 0.1 * output.detach().mean(0)
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 200 == 199:
                gc.collect()
                marks.append((remat.stats().resident_bytes, remat.stats().lineage_ops))
        assert marks[0] == marks[1] == marks[2]


@pytest.mark.parametrize(
    ("size", "complaint"), [(8, '"8GiB"'), ("8", '"8GiB"'), (0.5, '"0.5GiB"'), (-1, "less than"), ("lots", "lots")]
)
def test_sizes_that_are_mistakes(size, complaint):
    with pytest.raises(ValueError, match=complaint):
        remat.set_budget(size, device="cpu")


def test_devices_that_are_mistakes():
    with pytest.raises(ValueError, match="not on meta"):
        remat.set_budget("1GiB", device="meta")
    with pytest.raises((ValueError, RuntimeError), match="there is no cuda:99|sees no GPU"):
        remat.set_budget("1GiB", device="cuda:99")
