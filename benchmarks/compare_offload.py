#!/usr/bin/env python3
"""Times models that are larger than their budgets, beside FSDP2's CPU offload. It needs 80 GiB of host memory."""

import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from results import Results, run_parts
from runners import Remat, Step
from runs import Budget, Job, Run, Schedule
from worker import Worker

HOST_BUDGET = "72GiB"


class Comparison(Results):
    def __init__(self, remat: Remat, folder: Path) -> None:
        super().__init__(folder)
        self.remat = remat

    def traffic_table(self, title: str) -> None:
        traffic = ["sent (GB)", "fetched (GB)", "stalls (ms)", "updated on the host (GB)"]
        self.table(title, "run", "step (ms)", *traffic, "ops on a plan")

    def listed(self, name: str, step: Step) -> Step:
        self.row(name, step.ms, step.sent_gb, step.fetched_gb, step.stall_ms, step.updated_on_host_gb, step.planned_ops)
        return step

    def native(self, name: str, host_budget: str, **workload: object) -> Step:
        return self.listed(name, self.remat.step(**workload, host_budget=host_budget, warmup=2, steps=1, nohash=True))

    @cached_property
    def fsdp(self) -> Step:
        schedule = Schedule(warm_up=2, steps_per_sample=1)
        with Worker() as worker:
            figures = worker.run(Run(Job("llama-3b", fsdp=True), schedule, checkpoints=True))
        return self.listed("Llama 3B, FSDP2's CPU offload", Step(figures["step_ms"], 0, 0))

    def lora(self) -> None:
        self.traffic_table("Llama 8B with LoRA, 4 x 4,096")
        workload = {"model": "llama-8b-lora", "batch": 4, "length": 4096}
        roomy = self.native("Llama 8B with LoRA in 32 GiB, with no host budget", "", **workload, budget="32GiB")
        tight = self.native("Llama 8B with LoRA in 12 GiB", HOST_BUDGET, **workload, budget="12GiB")
        self.at_most("Llama 8B with LoRA in 12 GiB, over 32 GiB", tight.ms / roomy.ms, 1.15)

    def llama_3b(self) -> None:
        self.traffic_table("Llama 3B, 4 x 2,048")
        own = self.native("Llama 3B in 8 GiB", HOST_BUDGET, model="llama-3b", batch=4, length=2048, budget="8GiB")
        self.at_least("Llama 3B in 8 GiB, speed over FSDP2's", self.fsdp.ms / own.ms, 1.5)

    def under_pytorch(self) -> None:
        self.traffic_table("Llama 3B under PyTorch, 4 x 2,048")
        schedule = Schedule(warm_up=1, waits=4, steps_per_sample=1)
        with Worker() as worker:
            figures = worker.run(Run(Job("llama-3b"), schedule, Budget("22.5GiB", HOST_BUDGET)))
        own = self.listed(
            "Llama 3B under PyTorch in 22.5 GiB",
            Step(
                peak_mib=0,
                kernel_ms=0,
                ms=figures["step_ms"],
                sent_gb=figures["offloaded_bytes"] / 1e9,
                fetched_gb=figures["reloaded_bytes"] / 1e9,
                stall_ms=figures["stall_ns"] / 1e6,
                planned_ops=int(figures["planned_ops"]),
            ),
        )
        self.at_least("Llama 3B under PyTorch in 22.5 GiB, speed over FSDP2's", self.fsdp.ms / own.ms, 1)

    def llama_8b(self) -> None:
        self.traffic_table("Llama 8B, all weights, 2 x 8 x 4,096")
        workload = {"model": "llama-8b-bf16", "batch": 8, "length": 4096, "accumulate": 2, "budget": "22.5GiB"}
        own = self.native("Llama 8B, all weights, in 22.5 GiB", HOST_BUDGET, **workload)
        self.at_least("Llama 8B, all weights, in 22.5 GiB, tokens a second", 65536 / own.ms * 1000, 6500)


PARTS: dict[str, Callable[[Comparison], None]] = {
    "lora": Comparison.lora,
    "llama-3b": Comparison.llama_3b,
    "under-pytorch": Comparison.under_pytorch,
    "llama-8b": Comparison.llama_8b,
}


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, Comparison, PARTS, "build/benchmark-offload"))
