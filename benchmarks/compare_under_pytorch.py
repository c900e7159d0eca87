#!/usr/bin/env python3
"""Times published PyTorch models plainly, with their own checkpointing and under budgets. The GPU must be idle."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chart
from results import Results
from runners import MIB, Step

LLAMAS = ["llama-1b", "llama-8b-lora"]
MODELS = [*LLAMAS, "bert-large", "vit-l", "whisper-small", "convnext-b"]
PARTS = [*MODELS, *(f"{name}-compiled" for name in LLAMAS), "bookkeeping"]
DETAILS = ["ops", "on a plan", "kernels (ms)", "recomputing (ms)", "moved (MiB)", "planning (s)"]
Figures = dict[str, float]


class Worker:
    """A process for one job. They all start at once, since importing takes longer than most jobs."""

    def __init__(self) -> None:
        command = [sys.executable, str(Path(__file__).with_name("published_step.py"))]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def wait_for_imports(self) -> None:
        assert self.process.stdout is not None
        self.process.stdout.readline()

    def run(self, **job: object) -> list[Figures]:
        output, _ = self.process.communicate(json.dumps(job))
        if self.process.returncode != 0:
            raise ChildProcessError(f"{job} failed after printing:\n{output}")
        return [figures for line in output.splitlines() if line.startswith("{") and (figures := json.loads(line))]


def as_step(figures: Figures) -> Step:
    return Step(figures["step_ms"], figures["peak_bytes"] / MIB, 0)


def as_cells(own: Figures) -> list[object]:
    if math.isinf(own["step_ms"]):
        return ["out of memory", "", *[""] * len(DETAILS)]
    work = [own["ops"], f"{own['planned_share']:.0%}", own["compute_ms"], own["recompute_ms"], own["moved_bytes"] / MIB]
    return [own["peak_bytes"] / MIB, own["step_ms"], *work, own.get("planning_s", "")]


class Comparison(Results):
    def __init__(self, parts: list[str], folder: Path) -> None:
        super().__init__(folder)
        compiled = [part.removesuffix("-compiled") for part in parts if part.endswith("-compiled")]
        self.workers = [Worker() for _ in range(2 * len(parts) - ("bookkeeping" in parts))]
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.fill_compile_cache, compiled))
        for worker in self.workers:
            worker.wait_for_imports()

    def fill_compile_cache(self, model: str) -> None:
        Worker().run(kind="pytorch", model=model, compiled=True, varies=False, shape={"layers": 2})

    def run(self, **job: object) -> list[Figures]:
        return self.workers.pop().run(**job)

    def bookkeeping(self) -> None:
        figures = self.run(kind="bookkeeping")[0]
        self.at_most(f"time added to an op of {figures['plain_us']:.1f} us (us)", figures["added_us"], 3)

    def model(self, part: str) -> None:
        model = part.removesuffix("-compiled")
        compiled, varies = model != part, part in LLAMAS
        plain, checkpoints, *varying = self.run(kind="pytorch", model=model, compiled=compiled, varies=varies)
        least = int(checkpoints["peak_bytes"])
        halfway = (least + int(plain["peak_bytes"])) // 2
        # The budget, whether lengths vary, the peer, and the most that we may take of its time.
        cases: dict[str, tuple[int | None, bool, Figures, float | None]] = {
            "room to spare": (None, False, plain, None if compiled else 1.03),
            "halfway": (halfway, False, checkpoints, 0.93 if compiled else 0.9),
            "in checkpointing's peak": (least, False, checkpoints, None if compiled else 0.97),
        }
        peers = {"plain": plain, "checkpointing": checkpoints}
        if varies:
            cases["the same, varying lengths"] = (least, True, varying[0], 0.95)
            peers["checkpointing, varying lengths"] = varying[0]
        ours = self.run(kind="remat", model=model, compiled=compiled, budgets=[case[:2] for case in cases.values()])

        self.table(part, "run", "peak (MiB)", "step (ms)", *DETAILS)
        for name, peer in peers.items():
            self.row(f"PyTorch, {name}", peer["peak_bytes"] / MIB, peer["step_ms"], *[""] * len(DETAILS))
        for (name, (_, _, peer, limit)), own in zip(cases.items(), ours, strict=True):
            self.row(f"remat, {name}", *as_cells(own))
            if limit is not None:
                against = "plain" if peer is plain else "checkpointing"
                self.at_most(f"{name}, over {against}", own["step_ms"] / peer["step_ms"], limit)
        self.at_most("the longest search for a plan (s)", max(own.get("planning_s", 0) for own in ours), 10)
        points = {"plain": as_step(plain), "checkpointing": as_step(checkpoints)}
        curve = [as_step(own) for own in ours[:3] if math.isfinite(own["step_ms"])]
        chart.draw(f"{part}, {self.card}", curve, points, self.folder / f"{part}.svg")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmark-pytorch"), help="for results.md and the charts"
    )
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as caches:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", caches)
        comparison = Comparison(arguments.parts, arguments.out)
        for part in arguments.parts:
            try:
                comparison.bookkeeping() if part == "bookkeeping" else comparison.model(part)
            except ChildProcessError as error:
                print(error, file=sys.stderr)
                comparison.targets.append((part, "runs", "no", "MISSED"))
            comparison.report_targets(part)
        for unused in comparison.workers:
            unused.process.kill()
    return 0 if comparison.all_met else 1


if __name__ == "__main__":
    sys.exit(main())
