"""Trains with DistributedDataParallel and with FSDP2 as one rank of torchrun's, and saves the results in a folder.

It knows nothing of remat, beyond changing the budget and asking for the statistics if remat started it.
"""

import contextlib
import gc
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        return x + self.inner(x)


def replicated(model, device):
    model.append(nn.BatchNorm1d(WIDTH, device=device))
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.2)
    return wrapped, wrapped.no_sync


def sharded(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return model, contextlib.nullcontext


def train(wrap, device):
    torch.manual_seed(0)
    model, without_reducing = wrap(nn.Sequential(*[Block() for _ in range(8)]).to(device), device)
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters())
    rows = 512 if device.type == "cpu" else 4096
    for _ in range(2):
        for scope in (without_reducing, contextlib.nullcontext):
            with scope():
                model(torch.randn(rows, WIDTH, device=device)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return [
        (each.full_tensor() if hasattr(each, "full_tensor") else each).cpu() for each in model.state_dict().values()
    ]


def scatter_evicted_parts(device, remat):
    parts = [torch.full([4096], rank + 1.0, device=device) for rank in range(dist.get_world_size())]
    if remat:
        remat._C.evict_all(str(device))
    dist.scatter(own := torch.empty(4096, device=device), parts if dist.get_rank() == 0 else None)
    return own.cpu()


def train_beyond_the_budget(device, remat):
    """The weights take 6 MiB, and so do the gradients and DistributedDataParallel's buckets."""
    if remat:
        gc.collect()
        remat.set_budget(remat.stats().resident_bytes + (5 << 20), host="64MiB", device=device)
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(256, 256) for _ in range(24)]).to(device)
    # The constructor sends 250 MiB at a time, which is little beside a real budget.
    broadcast = dist._broadcast_coalesced
    with mock.patch.object(dist, "_broadcast_coalesced", lambda *given: broadcast(*given[:2], 1 << 19, given[3])):
        # Otherwise the first step has one bucket for all gradients.
        wrapped = DistributedDataParallel(model, bucket_cap_mb=0.5, find_unused_parameters=True)
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        wrapped(torch.randn(8, 256, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each.sum().item() for each in model.parameters()]


def main(device_name, folder):
    device = torch.device(device_name)
    if device.type == "cuda":
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"  # NCCL then lets the ranks share a card
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    remat = sys.modules.get("remat")
    results = {}
    for wrap in (replicated, sharded):
        results[wrap.__name__] = {"weights": train(wrap, device)}
        if remat:
            results[wrap.__name__]["stats"] = remat.stats().to_json()
            remat.reset_stats()
    results["scattered"] = scatter_evicted_parts(device, remat)
    results["offloaded"] = train_beyond_the_budget(device, remat)
    torch.save(results, f"{folder}/{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
