"""PyTorch's own samples of its optimizers, in every implementation, with every result evicted."""

import copy
import functools

import pytest
import torch
from sample_tables import Sample, check_table, load

WIDTH = 48
# With a host budget, a step in so little runs in several parts.
ROOM = 512 << 10
ALL_SAMPLES = 1000


def train(info, options, device):
    weights = [torch.nn.Parameter(torch.randn(WIDTH, WIDTH, device=device) / 8) for _ in range(3)]
    # A rate may be a tensor, which a step may change.
    options = copy.deepcopy(options) | ({"max_iter": 3} if info.step_requires_closure else {})
    optimizer = info.optim_cls(weights, **options)
    batch = torch.randn(16, WIDTH, device=device)

    def closure():
        optimizer.zero_grad()
        loss = functools.reduce(lambda x, weight: (x @ weight).tanh(), weights, batch).square().mean()
        loss.backward()
        if info.only_supports_sparse_grads:
            for weight in weights:
                weight.grad = weight.grad.relu().to_sparse()
        return loss

    losses = [optimizer.step(closure) for _ in range(2)]
    return [losses, weights, list(optimizer.state.values())], [weight.grad for weight in weights]


def samples_of(tables, info, device):
    inputs = tables._get_optim_inputs_including_global_cliquey_kwargs(
        device, torch.float32, info, skip=("differentiable",)
    )
    return [Sample(functools.partial(functools.partial, train, info, each.kwargs, device)) for each in inputs]


@pytest.mark.parametrize("has_host", [False, True], ids=["evicted", "on the host"])
def test_optimizer_samples(device, has_host):
    tables = load("common_optimizers")
    entries = [(info.name, samples_of(tables, info, device)) for info in tables.optim_db]
    stats, cases = check_table("optim_db", entries, device, has_host, ROOM if has_host else None, ALL_SAMPLES)
    assert cases > 100
    assert (stats.offloads if has_host else stats.recomputations) > cases
