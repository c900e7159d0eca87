#!/usr/bin/env python3
"""Times published models with fusion, beside plain PyTorch and their own checkpointing. The GPU must be idle."""

import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from compare_under_pytorch import LONG_STEPS, OTHER_MODELS, PLANS, VARYING_LENGTHS, Comparison, Part, Peer, main
from runs import Budget, Run
from worker import Worker


@dataclass(frozen=True)
class Limits:
    """The most that a step may take of plain PyTorch's time, or for the last, of checkpointing's."""

    with_room: float = 0.8
    halfway: float | None = 0.9
    in_checkpointing_peak: float | None = 0.7


def compare(
    comparison: Comparison, pytorch: Worker, remat: Worker, *, name: str, limits: Limits, shape: dict[str, int]
) -> None:
    comparison.begin_table(name, PLANS)
    run = Run(comparison.job(name, **shape), LONG_STEPS)
    with pytorch:
        plain = comparison.measure("PyTorch, plain", pytorch, run)
        varying = {}
        if name.startswith("llama"):
            varying = comparison.measure("PyTorch, varying lengths", pytorch, replace(run, schedule=VARYING_LENGTHS))
        checkpoints = comparison.measure("PyTorch, checkpointing", pytorch, replace(run, checkpoints=True))
    if not plain or not checkpoints:
        return

    fused = replace(run, budget=Budget(fuses=True))
    first = comparison.measure("remat, room to spare", remat, fused, Peer("plain", plain, limits.with_room))
    if first:
        comparison.require("remat, room to spare", "plain's first loss", first["first_loss"] == plain["first_loss"])
        comparison.at_most("time added to the first step (s)", (first["step_1_ms"] - plain["step_1_ms"]) / 1000, 8)
    if varying:
        peer = Peer("plain", varying, round(1.05 * limits.with_room, 3))
        comparison.measure("the same, varying lengths", remat, replace(fused, schedule=VARYING_LENGTHS), peer)
    comparison.measure("remat, unfused, room to spare", remat, replace(run, budget=Budget()), Peer("plain", plain))
    least = int(checkpoints["peak_bytes"])
    cases = {
        "halfway": ((least + int(plain["peak_bytes"])) // 2, Peer("plain", plain, limits.halfway)),
        "in checkpointing's peak": (least, Peer("checkpointing", checkpoints, limits.in_checkpointing_peak)),
    }
    tighter = [
        comparison.measure(f"remat, {case}", remat, replace(run, budget=Budget(size, fuses=True)), peer)
        for case, (size, peer) in cases.items()
    ]
    comparison.draw(name, [first, *tighter], plain, checkpoints)


def part(name: str, limits: Limits, *libraries: str, **shape: int) -> tuple[str, Part]:
    return name, Part(partial(compare, name=name, limits=limits, shape=shape), libraries=libraries)


PARTS = dict(
    [
        part("llama-8b-lora", Limits(0.72, 0.8, 0.62)),
        part("llama-8b-qlora", Limits(), "bitsandbytes"),
        part("flux-lora", Limits(), "diffusers"),
        part("qwen3-moe-lora", Limits(), num_hidden_layers=12),
        *(part(name, Limits(1, None, None), library) for name, library in OTHER_MODELS.items()),
    ]
)

if __name__ == "__main__":
    sys.exit(main(__doc__, PARTS, Path("build/benchmark-fusion")))
