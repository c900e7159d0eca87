#!/usr/bin/env python3
"""Times published PyTorch models plainly, with their own checkpointing and under budgets. The GPU must be idle."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import chart
from results import Results
from runners import MIB, Step
from runs import OUT_OF_MEMORY, Budget, Figures, Job, Run, Schedule
from worker import RunFailed, Worker

LLAMAS = ["llama-1b", "llama-8b-lora"]
OTHER_MODELS = {"bert-large": "transformers", "vit-l": "timm", "whisper-small": "transformers", "convnext-b": "timm"}
TINY_LLAMA = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "length": 128,
}
USUAL = Schedule()
LONG_STEPS = Schedule(steps_per_sample=1)
VARYING_LENGTHS = Schedule(warm_up=20, waits=0, samples=1, steps_per_sample=18, varies_lengths=True)

# Each gives a cell from a run's figures. It is left empty if they lack one that it needs.
Columns = dict[str, Callable[[Figures], object]]
PLANS: Columns = {
    "ops": lambda run: run["ops"],
    "on a plan": lambda run: f"{run['planned_ops'] / run['ops']:.0%}",
    "kernels (ms)": lambda run: run["compute_ns"] / 1e6,
    "recomputing (ms)": lambda run: run["recompute_ns"] / 1e6,
    "moved (MiB)": lambda run: run["moved_bytes"] / MIB,
    "planning (s)": lambda run: run["planning_s"],
}
OFFLOAD: Columns = {
    "first loss": lambda run: f"{run['first_loss']:.4f}",
    "last loss": lambda run: f"{run['last_loss']:.4f}",
    "sent (GB)": lambda run: run["offloaded_bytes"] / 1e9,
    "fetched (GB)": lambda run: run["reloaded_bytes"] / 1e9,
    "stalls (ms)": lambda run: run["stall_ns"] / 1e6,
}
GENERATION: Columns = {
    "ops": lambda run: run["ops"],
    "added to an op (us)": lambda run: 1000 * (run["step_ms"] - run["peer_step_ms"]) / run["ops"],
    "recomputations": lambda run: round(run["recomputations"]),
    "repeats its tokens": lambda run: "yes" if run["first_checksum"] == run["last_checksum"] else "no",
}


@dataclass(frozen=True)
class Peer:
    """The run that another is compared with, and the most that the other may take of its time."""

    name: str
    figures: Figures
    limit: float | None = None


def as_step(figures: Figures) -> Step:
    return Step(figures["step_ms"], figures["peak_bytes"] / MIB, 0)


def cell(column: Callable[[Figures], object], figures: Figures) -> object:
    try:
        return column(figures)
    except KeyError:
        return ""


class Comparison(Results):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options.out)
        self.options = options
        self.columns: Columns = {}
        if options.tiny:
            self.write("\nThe Llamas and their batches are tiny here, whatever the titles say.")

    def job(self, model: str, **shape: int) -> Job:
        is_tiny = self.options.tiny and model.startswith("llama")
        return Job(model, shape | TINY_LLAMA if is_tiny else shape, self.options.device)

    def begin_table(self, title: str, columns: Columns) -> None:
        self.columns = columns
        self.table(title, "run", "peak (MiB)", "step (ms)", "ratio", "target", *columns)

    def require(self, case: str, target: str, is_met: bool) -> None:
        self.targets.append((case, target, "yes" if is_met else "no", "met" if is_met else "MISSED"))

    def measure(self, name: str, worker: Worker, run: Run, peer: Peer | None = None) -> Figures:
        """Writes the run's row. If it fails, there are no figures."""
        try:
            figures = worker.run(run)
        except RunFailed as error:
            self.row(name, "", error, *[""] * (2 + len(self.columns)))
            may_not_fit = peer is not None and peer.limit is None
            if not (may_not_fit and str(error) == OUT_OF_MEMORY):
                self.require(name, "runs", False)
            return {}
        against = ["", ""]
        if peer and peer.figures:
            figures |= {f"peer_{key}": value for key, value in peer.figures.items()}
            ratio = figures["step_ms"] / peer.figures["step_ms"]
            against[0] = f"{ratio:.3f} of {peer.name}"
            if peer.limit is not None:
                against[1] = f"at most {peer.limit:g}"
                self.at_most(f"{name}, over {peer.name}", ratio, peer.limit)
        details = [cell(column, figures) for column in self.columns.values()]
        self.row(name, figures["peak_bytes"] / MIB, figures["step_ms"], *against, *details)
        return figures

    def bookkeeping(self, worker: Worker) -> None:
        run = Run(self.job("small-ops"), Schedule(warm_up=1, waits=0, samples=40, steps_per_sample=1))
        plain, own = worker.run(run), worker.run(replace(run, budget=Budget()))
        plain_us, own_us = (1000 * each["fastest_ms"] / own["ops"] for each in (plain, own))
        self.at_most(f"time added to an op of {plain_us:.1f} us (us)", own_us - plain_us, 3)

    def model(self, pytorch: Worker, remat: Worker, *, name: str, compiled: bool = False) -> None:
        job, title = replace(self.job(name), compiled=compiled), name + "-compiled" * compiled
        self.begin_table(title, PLANS)
        with pytorch:
            plain = self.measure("PyTorch, plain", pytorch, Run(job))
            checkpoints = self.measure("PyTorch, checkpointing", pytorch, Run(job, checkpoints=True))
            varying = {}
            if name in LLAMAS and not compiled:
                run = Run(job, VARYING_LENGTHS, checkpoints=True)
                varying = self.measure("PyTorch, checkpointing, varying lengths", pytorch, run)
        if not plain or not checkpoints:
            return
        least = int(checkpoints["peak_bytes"])
        halfway = (least + int(plain["peak_bytes"])) // 2
        checkpointing = partial(Peer, "checkpointing")
        cases = {
            "room to spare": (None, USUAL, Peer("plain", plain, None if compiled else 1.03)),
            "halfway": (halfway, USUAL, checkpointing(checkpoints, 0.93 if compiled else 0.9)),
            "in checkpointing's peak": (least, USUAL, checkpointing(checkpoints, None if compiled else 0.97)),
        }
        if varying:
            cases["the same, varying lengths"] = (least, VARYING_LENGTHS, checkpointing(varying, 0.95))
        ours = [
            self.measure(f"remat, {case}", remat, Run(job, schedule, Budget(size)), peer)
            for case, (size, schedule, peer) in cases.items()
        ]
        self.at_most("the longest search for a plan (s)", max(own.get("planning_s", 0) for own in ours), 10)
        self.draw(title, ours[:3], plain, checkpoints)

    def draw(self, title: str, ours: list[Figures], plain: Figures, checkpoints: Figures) -> None:
        if curve := [as_step(own) for own in ours if own]:
            points = {"plain": as_step(plain), "checkpointing": as_step(checkpoints)}
            chart.draw(f"{title}, {self.card}", curve, points, self.folder / f"{title}.svg")

    def qlora(self, pytorch: Worker, remat: Worker) -> None:
        self.begin_table("Llama 8B with QLoRA, 1 x 4,096", PLANS)
        run = Run(self.job("llama-8b-qlora"), LONG_STEPS)
        with pytorch:
            plain = self.measure("PyTorch, plain", pytorch, run)
            checkpoints = self.measure("PyTorch, checkpointing", pytorch, replace(run, checkpoints=True))
        self.measure("remat, room to spare", remat, replace(run, budget=Budget()), Peer("plain", plain, 1.05))
        if checkpoints:
            run = replace(run, budget=Budget(int(checkpoints["peak_bytes"])))
            self.measure("remat, in checkpointing's peak", remat, run, Peer("checkpointing", checkpoints, 0.97))

    def adamw_8bit(self, pytorch: Worker, remat: Worker) -> None:
        self.begin_table("Llama 3B with AdamW8bit, 1 x 1,024", OFFLOAD)
        job = replace(self.job("llama-3b", batch=1, length=1024), adamw_8bit=True)
        # Both take seven steps, so that their losses can be compared.
        with pytorch:
            plain = self.measure("PyTorch, plain", pytorch, Run(job, replace(LONG_STEPS, warm_up=4)))
        budget = Budget("5MiB", "64MiB") if self.options.tiny else Budget("8GiB", "48GiB")
        name = f"remat, in {budget.size} with a host budget"
        own = self.measure(name, remat, Run(job, replace(LONG_STEPS, warm_up=1), budget), Peer("plain", plain))
        self.require(name, "the loss falls", bool(own) and own["last_loss"] < own["first_loss"])

    def generate(self, pytorch: Worker, remat: Worker) -> None:
        self.begin_table("Llama 8B, generate from a prompt of 512 tokens", GENERATION)
        # The first call warms up, since attention's kernels are set up anew for each length.
        once = Schedule(warm_up=1, waits=0, samples=1, steps_per_sample=1)
        short = Run(self.job("llama-8b-generate", batch=1, new_tokens=32), replace(once, samples=5))
        long = Run(self.job("llama-8b-generate", batch=16, new_tokens=40 if self.options.tiny else 400), once)
        with pytorch:
            plain_short = self.measure("PyTorch, 32 tokens at batch 1", pytorch, short)
            plain_long = self.measure("PyTorch, 400 tokens at batch 16", pytorch, long)
        cases: dict[str, tuple[Run, int | None, Figures]] = {"32 tokens with room to spare": (short, None, plain_short)}
        if plain_long:
            cases["400 tokens in 1.02 of plain's peak"] = (long, int(1.02 * plain_long["peak_bytes"]), plain_long)
        for case, (run, size, plain) in cases.items():
            own = self.measure(f"remat, {case}", remat, replace(run, budget=Budget(size)), Peer("plain", plain, 1.2))
            # With cuDNN's attention, plain PyTorch may not repeat its own.
            if own and plain and plain["first_checksum"] == plain["last_checksum"]:
                self.require(f"remat, {case}", "plain's tokens", own["last_checksum"] == plain["last_checksum"])

    def late_budget(self, pytorch: Worker, early: Worker, late: Worker) -> None:
        self.begin_table("Llama 8B with LoRA, 1 x 4,096, in checkpointing's peak", PLANS)
        run = Run(self.job("llama-8b-lora"), LONG_STEPS)
        with pytorch:
            checkpoints = self.measure("PyTorch, checkpointing", pytorch, replace(run, checkpoints=True))
        if not checkpoints:
            return
        for name, worker in {"before": early, "after": late}.items():
            budget = Budget(int(checkpoints["peak_bytes"]), is_late=worker is late)
            peer = Peer("checkpointing", checkpoints, 0.97)
            with worker:
                self.measure(f"remat, budget set {name} the model is made", worker, replace(run, budget=budget), peer)

    def fill_compile_cache(self, model: str) -> None:
        job = self.job(model)
        job = replace(job, shape=job.shape | {"num_hidden_layers": 2}, compiled=True)
        with Worker() as worker:
            for checkpoints in (False, True):
                worker.run(Run(job, checkpoints=checkpoints))


@dataclass(frozen=True)
class Part:
    compare: Callable[..., None]
    # A plain run never shares its process with an earlier budget.
    workers: int = 2
    libraries: tuple[str, ...] = ()


PARTS = {
    **{name: Part(partial(Comparison.model, name=name)) for name in LLAMAS},
    **{name: Part(partial(Comparison.model, name=name), libraries=(of,)) for name, of in OTHER_MODELS.items()},
    **{f"{name}-compiled": Part(partial(Comparison.model, name=name, compiled=True)) for name in LLAMAS},
    "bookkeeping": Part(Comparison.bookkeeping, workers=1),
    "qlora": Part(Comparison.qlora, libraries=("bitsandbytes",)),
    "adamw8bit": Part(Comparison.adamw_8bit, libraries=("bitsandbytes",)),
    "generate": Part(Comparison.generate),
    "late-budget": Part(Comparison.late_budget, workers=3),
}


def run_parts(options: argparse.Namespace, parts: dict[str, Part]) -> bool:
    comparison = Comparison(options)
    teams = {
        name: [Worker(part.libraries, options.timeout) for _ in range(part.workers)] for name, part in parts.items()
    }
    compiled = [name.removesuffix("-compiled") for name in parts if name.endswith("-compiled")]
    with ThreadPoolExecutor() as pool:
        list(pool.map(comparison.fill_compile_cache, compiled))
    # Imports would slow the host during another's run.
    for team in teams.values():
        for worker in team:
            worker.wait_for_imports()
    for name, part in parts.items():
        try:
            part.compare(comparison, *teams[name])
        except RunFailed:
            comparison.require(name, "runs", False)
        finally:
            for worker in teams[name]:
                worker.stop()
        comparison.report_targets(name)
    return comparison.all_met


def main(description: str | None, parts: dict[str, Part], out: Path) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="shrink the Llamas, to try the benchmark itself")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="a longer run is killed")
    parser.add_argument("--out", type=Path, default=out, help="for results.md and the charts")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as caches:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", caches)
        return 0 if run_parts(options, {name: parts[name] for name in options.parts}) else 1


if __name__ == "__main__":
    sys.exit(main(__doc__, PARTS, Path("build/benchmark-pytorch")))
