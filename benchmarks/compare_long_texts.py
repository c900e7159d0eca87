#!/usr/bin/env python3
"""Trains Llama 8B on texts whose logits do not fit the budget. It needs an idle GPU, and 100 GiB of host memory."""

import argparse
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from compare_under_pytorch import TINY_LLAMA
from results import Results, parser_of_parts
from runs import Budget, Figures, Job, Run, Schedule
from worker import RunFailed, Worker

SHORT_STEPS = Schedule(warm_up=3, waits=2, samples=2, steps_per_sample=1)
# Each takes about a minute, so the timed one is the second, which has no plan.
LONG_STEPS = Schedule(warm_up=1, waits=0, samples=1, steps_per_sample=1)
ONE_STEP = replace(LONG_STEPS, warm_up=0)
LONGEST = 262144
TINY_SHAPE = TINY_LLAMA | {"vocab_size": 16384, "hidden_size": 64, "num_hidden_layers": 2, "length": 512}
TINY_BUDGET = "32MiB"
ACCOUNT = {
    "attention": "attention_ns",
    "other kernels": "other_ns",
    "recomputation": "recompute_ns",
    "moves": "move_ns",
    "stalls": "stall_ns",
}


@dataclass(frozen=True)
class Part:
    model: str
    length: int
    budget: Budget
    schedule: Schedule
    # Against Liger's kernels with checkpointing, which have the whole card.
    is_compared: bool = False
    # One step on a text of this length follows, with the same model and optimizer.
    longest: int | None = None


PARTS = {
    "lora-4096": Part("llama-8b-lora", 4096, Budget("17.5GiB"), SHORT_STEPS),
    "lora-16384": Part("llama-8b-lora", 16384, Budget("22.5GiB"), SHORT_STEPS, is_compared=True),
    "full-65536": Part("llama-8b", 65536, Budget("22.5GiB", "96GiB"), LONG_STEPS, longest=LONGEST),
    "lora-131072": Part("llama-8b-lora", 131072, Budget("22.5GiB", "72GiB"), LONG_STEPS, longest=LONGEST),
    "qlora-163840": Part("llama-8b-qlora", 163840, Budget("22.5GiB", "72GiB"), LONG_STEPS, longest=LONGEST),
}


class Comparison(Results):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options.out)
        self.options = options
        if options.tiny:
            self.write("\nThe models, their texts and their budgets are tiny here, whatever the titles say.")

    def measure(self, name: str, worker: Worker, run: Run) -> Figures:
        try:
            figures = worker.run(run)
        except RunFailed as error:
            self.row(name, error, *[""] * 6)
            self.targets.append((name, "trains", "no", "MISSED"))
            return {}
        tokens_a_second = 1000 * run.job.shape["length"] * run.schedule.length_share / figures["step_ms"]
        counts = figures | {"other_ns": figures.get("compute_ns", 0) - figures.get("attention_ns", 0)}
        account = (f"{counts.get(key, 0) / 1e6:.0f}" for key in ACCOUNT.values())
        times = figures["step_ms"], figures.get("step_1_ms", ""), tokens_a_second, ", ".join(account)
        loss = figures.get("first_loss", figures["last_loss"])
        self.row(name, *times, figures["peak_bytes"] / 2**30, f"{loss:.6f}")
        self.targets.append((name, "trains", "yes", "met"))
        return figures

    def compare(self, part: Part, remat: Worker, liger: Worker | None) -> None:
        columns = "step (ms)", "first step (ms)", "tokens a second", f"{', '.join(ACCOUNT)} (ms)"
        self.table(f"{part.model}, {part.length:,} tokens", "run", *columns, "peak (GiB)", "first loss")
        longest = None if self.options.no_longest else part.longest
        schedule = replace(part.schedule, length_share=part.length / (longest or part.length))
        shape = {"batch": 1, "length": longest or part.length} | (TINY_SHAPE if self.options.tiny else {})
        job = Job(part.model, shape, self.options.device)
        budget = Budget(TINY_BUDGET, part.budget.host and "256MiB") if self.options.tiny else part.budget
        name = f"remat in {part.budget.size}" + (f" + {part.budget.host}" if part.budget.host else "")
        with remat:
            own = self.measure(name, remat, Run(job, schedule, budget))
            if own and longest:
                self.measure(f"the same on {longest:,} tokens", remat, Run(job, ONE_STEP, budget))
            if liger is None:
                return
            unfused = self.measure("the same, unfused", remat, Run(job, part.schedule, replace(budget, fuses=False)))
        with liger:
            run = Run(replace(job, liger=True), replace(part.schedule, warm_up=1), checkpoints=True)
            peer = self.measure("Liger with checkpointing", liger, run)
        for case, figures, limit in ("step", own, 0.9), ("unfused step", unfused, 1.2):
            if peer and figures:
                self.at_most(f"{case} over Liger's", figures["step_ms"] / peer["step_ms"], limit)


def main() -> int:
    parser = parser_of_parts(__doc__, PARTS, Path("build/benchmark-long-texts"))
    parser.add_argument("--no-longest", action="store_true", help=f"leave out the steps on {LONGEST:,} tokens")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    comparison = Comparison(options)
    # They all import at once, and before any is timed.
    teams = {
        name: (Worker((), options.timeout), Worker((), options.timeout) if PARTS[name].is_compared else None)
        for name in options.parts
    }
    for worker in (worker for team in teams.values() for worker in team if worker):
        worker.wait_for_imports()
    for name, team in teams.items():
        comparison.compare(PARTS[name], *team)
        comparison.report_targets(name)
    return 0 if comparison.all_met else 1


if __name__ == "__main__":
    sys.exit(main())
