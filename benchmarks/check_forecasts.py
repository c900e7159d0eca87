#!/usr/bin/env python3
"""Sets what dry runs predict beside what a GPU does: the peak, the slowdown, and the smallest budget."""

import argparse
import sys
import tempfile
from pathlib import Path

from runners import MIB, Remat, card_name

# The model, the batch, and the percentage of the peak at which the slowdown is compared.
WORKLOADS = [
    ("resnet50", 256, 33),
    ("resnet50", 32, 50),
    ("resnet18", 64, 60),
    ("resnet1202", 128, 20),
    ("gpt2", 16, 40),
    ("unet", 32, 50),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the folder of bench_step")
    parser.add_argument("--plan-cache", type=Path, help="default: a new one")
    arguments = parser.parse_args()
    print(f"On {card_name()}\n")
    print("| model, batch | peak (MiB) | predicted | budget | slowdown | predicted ", end="")
    print("| smallest budget (MiB) | runs in 5% more | dry run (s) |")
    print("| --- |" + " ---: |" * 8)
    worst_error = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        remat = Remat(arguments.bin, arguments.plan_cache or Path(scratch) / "plans.jsonl")
        for model, batch, percent in WORKLOADS:
            workload = {"model": model, "batch": batch}
            free = remat.step(**workload)
            budget = int(free.peak_mib * MIB) * percent // 100
            forecast = remat.run(**workload, budget=budget, dry_run=True) or sys.exit("the dry run failed")
            limited = remat.step(**workload, budget=budget)
            peak, smallest = forecast["peak_bytes"] / MIB, forecast["smallest_budget_bytes"]
            fits = remat.step_if_it_fits(
                model=model, batch=batch, budget=smallest * 105 // 100, warmup=0, steps=1, policy="dtr"
            )
            worst_error = max(worst_error, abs(peak / free.peak_mib - 1))
            cells = [f"{model}, {batch}", f"{free.peak_mib:,.0f}", f"{peak:,.0f}", f"{percent}%"]
            cells += [f"{limited.ms / free.ms:.2f}", f"{forecast['slowdown']:.2f}", f"{smallest / MIB:,.0f}"]
            print("|", " | ".join([*cells, "yes" if fits else "no", f"{forecast['seconds']:.1f}"]), "|", flush=True)
    print(f"\nThe largest error in a peak is {worst_error:.1%}; the target is 5%.")
    return 0 if worst_error <= 0.05 else 1


if __name__ == "__main__":
    sys.exit(main())
