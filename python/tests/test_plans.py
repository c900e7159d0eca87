"""Steps get plans, also when their sizes vary and when one of them is many micro-batches."""

import random

import torch
from support import MIB, assert_identical, bytes_before_any_tensor, mlp

import remat


def train_on(device, rows_by_step, micro_batches=1):
    """The weights, and for each step the share of its ops that followed a plan."""
    torch.manual_seed(0)
    model = mlp(device, width=128, depth=12)
    optimizer = torch.optim.AdamW(model.parameters())
    total, shares = torch.zeros((), device=device), []
    for rows in rows_by_step:
        for _ in range(micro_batches):
            has_budget = remat._C.has_budget(device)
            if has_budget:
                remat._C.wait_for_plan(device)
                remat.reset_stats()
            loss = model(torch.randn(rows, 128, device=device)).square().mean()
            loss.backward()
            total += loss.detach()
            if has_budget:
                shares.append(remat.stats().planned_ops / sum(op.runs for op in remat.stats().ops))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return (model.state_dict(), total), shares


def planned_shares(device, *arguments):
    expected, _ = train_on(device, *arguments)
    with remat.budget(bytes_before_any_tensor(device) + 18 * MIB, device=device):
        actual, shares = train_on(device, *arguments)
        assert_identical(actual, expected)
    return shares


def test_a_repeating_step(device):
    assert min(planned_shares(device, [2048] * 8)[-2:]) > 0.7


def test_steps_that_never_have_the_same_size(device):
    shares = planned_shares(device, random.Random(0).sample(range(1500, 2049), 30))
    assert sum(share > 0.7 for share in shares[-10:]) >= 8


def test_accumulation_is_planned_before_its_first_update(device):
    assert min(planned_shares(device, [2048], 12)[-3:]) > 0.6
