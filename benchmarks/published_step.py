"""Times a published model's training step, in PyTorch alone or under budgets. compare_under_pytorch.py drives it.

It imports all that it needs and prints a line. Then it reads a job as JSON, and prints a line of JSON for each run.
"""

import json
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")

import torch
from published_models import BUILDERS

import remat

Figures = dict[str, float]


class Trainer:
    def __init__(self, name: str, compiled: bool, **shape: int) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.work = BUILDERS[name](**shape)
        self.work.model.train()
        if compiled:
            self.work.compile_layers_and_loss()
        trained = [each for each in self.work.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def time_ms(self, length_shares: list[float]) -> float:
        start = time.perf_counter()
        for share in length_shares:
            with torch.autocast("cuda", torch.bfloat16):
                loss = self.work.loss(share)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start) / len(length_shares)

    def settle(self, has_budget: bool) -> Figures:
        """Warms up. Under a budget, it waits for the plans that a longer run would get on its way."""
        self.time_ms([1] * 3)
        waits = []
        for _ in range(3 if has_budget else 0):
            start = time.perf_counter()
            remat._C.wait_for_plan("cuda:0")
            waits.append(time.perf_counter() - start)
            self.time_ms([1] * 2)
        return {"planning_s": max(waits, default=0)}

    def measure(self, has_budget: bool, varies: bool) -> Figures:
        lengths = random.Random(0)
        shares = [lengths.uniform(0.5, 1) if varies else 1 for _ in range(38)]
        figures = {"first_steps_ms": self.time_ms(shares[:20])} if varies else self.settle(has_budget)
        torch.cuda.reset_peak_memory_stats()
        if has_budget:
            remat.reset_stats()
        steps = 18 if varies else 6
        step_ms = self.time_ms(shares[20:]) if varies else statistics.median(self.time_ms([1] * 2) for _ in range(3))
        figures |= {"step_ms": step_ms, "peak_bytes": torch.cuda.max_memory_allocated()}
        if not has_budget:
            return figures
        stats = remat.stats()
        ops = sum(op.runs for op in stats.ops)
        return figures | {
            "ops": ops / steps,
            "planned_share": stats.planned_ops / ops,
            "compute_ms": stats.compute_ns / 1e6 / steps,
            "recompute_ms": stats.recompute_ns / 1e6 / steps,
            "moved_bytes": stats.moved_bytes / steps,
        }


def time_in_pytorch(job: dict[str, Any]) -> Iterator[Figures]:
    trainer = Trainer(job["model"], job["compiled"], **job.get("shape", {}))
    yield trainer.measure(has_budget=False, varies=False)
    trainer.work.use_checkpoints()
    yield trainer.measure(has_budget=False, varies=False)
    if job["varies"]:
        yield trainer.measure(has_budget=False, varies=True)


def time_in_budgets(job: dict[str, Any]) -> Iterator[Figures]:
    remat.set_budget()
    trainer = Trainer(job["model"], job["compiled"])
    for budget, varies in job["budgets"]:
        try:
            remat.set_budget(budget)
            remat.set_policy("auto")  # so that no run starts with another's plans
            yield trainer.measure(has_budget=True, varies=varies)
        except remat.OutOfMemory as error:
            print(error, file=sys.stderr)
            trainer.optimizer.zero_grad()
            yield {"step_ms": math.inf}


def time_with_fsdp(job: dict[str, Any]) -> Iterator[Figures]:
    """With the parameters and the optimizer on the CPU, Liger's kernels, and checkpoints."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from torch.distributed import fsdp

    apply_liger_kernel_to_llama()
    trainer = Trainer(job["model"], compiled=False)
    model = trainer.work.model
    trainer.work.use_checkpoints()
    torch.distributed.init_process_group(
        "cuda:nccl,cpu:gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    for part in [*model.model.layers, model]:
        fsdp.fully_shard(
            part, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16), offload_policy=fsdp.CPUOffloadPolicy()
        )
    trainer.optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    trainer.time_ms([1] * 2)
    yield {"step_ms": statistics.median(trainer.time_ms([1]) for _ in range(3))}


def time_with_host_budget(job: dict[str, Any]) -> Iterator[Figures]:
    remat.set_budget(job["budget"], host=job["host"])
    trainer = Trainer(job["model"], compiled=False)
    for _ in range(4):
        trainer.time_ms([1])
        remat._C.wait_for_plan("cuda:0")
    remat.reset_stats()
    step_ms = statistics.median(trainer.time_ms([1]) for _ in range(3))
    stats = remat.stats()
    traffic = {"sent_gb": stats.offloaded_bytes / 3e9, "fetched_gb": stats.reloaded_bytes / 3e9}
    yield {"step_ms": step_ms, "stall_ms": stats.stall_ns / 3e6, "planned_ops": stats.planned_ops / 3} | traffic


def time_bookkeeping(_job: dict[str, Any]) -> Iterator[Figures]:
    """Both ways through a chain of ops so small that the host bounds them."""
    weight = torch.ones(256, device="cuda", requires_grad=True)

    def step_us() -> float:
        start = time.perf_counter()
        value = weight
        for _ in range(500):
            value = (value + weight).tanh()
        torch.autograd.grad(value.sum(), weight)
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start)

    plain = min(step_us() for _ in range(40))
    remat.set_budget()
    ours = min(step_us() for _ in range(40))
    ops = sum(op.runs for op in remat.stats().ops) / 40
    yield {"plain_us": plain / ops, "added_us": (ours - plain) / ops}


def main() -> None:
    torch.backends.cudnn.benchmark = True
    print("{}", flush=True)
    job = json.load(sys.stdin)
    kinds = {
        "pytorch": time_in_pytorch,
        "remat": time_in_budgets,
        "bookkeeping": time_bookkeeping,
        "fsdp": time_with_fsdp,
        "offload": time_with_host_budget,
    }
    for figures in kinds[job["kind"]](job):
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
