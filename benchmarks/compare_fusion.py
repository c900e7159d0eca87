#!/usr/bin/env python3
"""Times published models with fusion, beside plain PyTorch and their own checkpointing. The GPU must be idle."""

import os
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from compare_under_pytorch import (
    GENERATION,
    LONG_STEPS,
    OTHER_MODELS,
    PLANS,
    VARYING_LENGTHS,
    Comparison,
    Part,
    Peer,
    main,
)
from runs import Budget, Figures, Run, Schedule
from worker import Worker

FIRST_STEPS = Schedule(warm_up=1, waits=0, samples=1, steps_per_sample=1)


@dataclass(frozen=True)
class Limits:
    """The most that a step may take of plain PyTorch's time, or for the last two, of checkpointing's."""

    with_room: float = 0.8
    halfway: float | None = 0.9
    in_checkpointing_peak: float | None = 0.7
    over_compiled: float | None = None


def compare(
    comparison: Comparison,
    pytorch: Worker,
    remat: Worker,
    again: Worker,
    *,
    name: str,
    limits: Limits,
    shape: dict[str, int],
) -> None:
    comparison.begin_table(name, PLANS)
    run = Run(comparison.job(name, **shape), LONG_STEPS)
    with pytorch:
        plain = comparison.measure("PyTorch, plain", pytorch, run)
        varying = {}
        if name.startswith("llama"):
            varying = comparison.measure("PyTorch, varying lengths", pytorch, replace(run, schedule=VARYING_LENGTHS))
        checkpoints = comparison.measure("PyTorch, checkpointing", pytorch, replace(run, checkpoints=True))
        compiled = {}
        if limits.over_compiled is not None:
            peer_run = replace(run, job=replace(run.job, compiled=True), checkpoints=True)
            compiled = comparison.measure("PyTorch, compiled layers with checkpointing", pytorch, peer_run)
    if not plain or not checkpoints:
        return

    def check_first_step(kernels: str, own: Figures, limit_s: float) -> None:
        added_s = (own["step_1_ms"] - plain["step_1_ms"]) / 1000
        comparison.at_most(f"time added to the first step, {kernels} (s)", added_s, limit_s)

    shutil.rmtree(f"{os.environ['REMAT_PLAN_CACHE']}.kernels", ignore_errors=True)
    fused = replace(run, budget=Budget(fuses=True))
    first = comparison.measure("remat, room to spare", remat, fused, Peer("plain", plain, limits.with_room))
    if first:
        comparison.require("remat, room to spare", "plain's first loss", first["first_loss"] == plain["first_loss"])
        check_first_step("with no kernel stored", first, 8)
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
    if compiled and tighter[-1] and limits.over_compiled is not None:
        ratio = tighter[-1]["step_ms"] / compiled["step_ms"]
        comparison.at_most("remat, in checkpointing's peak, over compiled layers", ratio, limits.over_compiled)
    remat.stop()
    if second := comparison.measure("remat, in a second process", again, replace(fused, schedule=FIRST_STEPS)):
        check_first_step("with the kernels stored", second, 1)


def generate(comparison: Comparison, pytorch: Worker, remat: Worker) -> None:
    comparison.begin_table("Llama 8B, generate, 32 tokens at batch 1", GENERATION)
    run = Run(comparison.job("llama-8b-generate"), replace(FIRST_STEPS, samples=5))
    with pytorch:
        plain = comparison.measure("PyTorch", pytorch, run)
    comparison.measure(
        "remat, room to spare", remat, replace(run, budget=Budget(fuses=True)), Peer("plain", plain, 1.1)
    )


def part(name: str, limits: Limits, *libraries: str, **shape: int) -> tuple[str, Part]:
    return name, Part(partial(compare, name=name, limits=limits, shape=shape), workers=3, libraries=libraries)


PARTS = dict(
    [
        part("llama-8b-lora", Limits(0.72, 0.8, 0.62, over_compiled=0.93)),
        part("llama-8b-qlora", Limits(), "bitsandbytes"),
        part("flux-lora", Limits(over_compiled=0.93), "diffusers"),
        part("qwen3-moe-lora", Limits(), num_hidden_layers=12),
        *(part(name, Limits(1, None, None), library) for name, library in OTHER_MODELS.items()),
        ("generate", Part(generate)),
    ]
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REMAT_PLAN_CACHE"] = f"{folder}/plans.jsonl"
        sys.exit(main(__doc__, PARTS, Path("build/benchmark-fusion")))
