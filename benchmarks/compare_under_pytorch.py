#!/usr/bin/env python3
"""Times published PyTorch models plainly, with their own checkpointing and under budgets. The GPU must be idle."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import chart
from results import Results, parser_of_parts
from runners import MIB, Step
from runs import FORECAST, OUT_OF_MEMORY, Budget, Figures, Job, Run, Schedule
from worker import RunFailed, Worker

COMPILED = "-compiled"  # ends the name of a part whose layers and loss are compiled, with remat too
OTHER_MODELS = {
    "llama-1b": "transformers",
    "bert-large": "transformers",
    "vit-l": "timm",
    "whisper-small": "transformers",
    "convnext-b": "timm",
}
TINY_LLAMA = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "length": 128,
}
ONE_STEP = Schedule(warm_up=1, waits=0, samples=1, steps_per_sample=1)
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


@dataclass(frozen=True)
class Limits:
    """The most that a step may take of plain PyTorch's time, or for the last two, of checkpointing's."""

    with_room: float = 1
    halfway: float | None = None
    in_checkpointing_peak: float = 0.97
    over_compiled: float | None = None


LORA_LIMITS = Limits(0.72, 0.8, 0.62, over_compiled=0.93)


def kernel_store() -> Path:
    return Path(f"{os.environ['REMAT_PLAN_CACHE']}.kernels")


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

    def model(self, pytorch: Worker, remat: Worker, *, name: str, limits: Limits, shape: dict[str, int]) -> None:
        self.begin_table(name, PLANS)
        run = Run(self.job(name.removesuffix(COMPILED), **shape), LONG_STEPS)
        compiled_job = replace(run.job, compiled=True)
        run = replace(run, job=compiled_job) if name.endswith(COMPILED) else run
        with pytorch:
            plain = self.measure("PyTorch, plain", pytorch, run)
            checkpoints = self.measure("PyTorch, checkpointing", pytorch, replace(run, checkpoints=True))
            compiled = {}
            if limits.over_compiled is not None:
                peer_run = replace(run, job=compiled_job, checkpoints=True)
                compiled = self.measure("PyTorch, compiled layers with checkpointing", pytorch, peer_run)
        if not plain or not checkpoints:
            return
        least = int(checkpoints["peak_bytes"])
        cases = {
            "room to spare": (None, Peer("plain", plain, limits.with_room)),
            "halfway": ((least + int(plain["peak_bytes"])) // 2, Peer("plain", plain, limits.halfway)),
            "in checkpointing's peak": (least, Peer("checkpointing", checkpoints, limits.in_checkpointing_peak)),
        }
        shutil.rmtree(kernel_store(), ignore_errors=True)
        ours = [
            self.measure(f"remat, {case}", remat, replace(run, budget=Budget(size)), peer)
            for case, (size, peer) in cases.items()
        ]
        self.measure(
            "remat, unfused, room to spare", remat, replace(run, budget=Budget(fuses=False)), Peer("plain", plain)
        )
        if ours[0]:
            self.require("remat", "plain's first loss", ours[0]["first_loss"] == plain["first_loss"])
            self.check_first_step("with no kernel stored", ours[0], plain, 8)
        if compiled and ours[-1] and limits.over_compiled is not None:
            ratio = ours[-1]["step_ms"] / compiled["step_ms"]
            self.at_most("remat, in checkpointing's peak, over compiled layers", ratio, limits.over_compiled)
        self.at_most("the longest search for a plan (s)", max(own.get("planning_s", 0) for own in ours), 10)
        self.draw(name, ours, plain, checkpoints)

    def check_first_step(self, kernels: str, own: Figures, plain: Figures, limit_s: float) -> None:
        added_s = (own["step_1_ms"] - plain["step_1_ms"]) / 1000
        self.at_most(f"time added to the first step, {kernels} (s)", added_s, limit_s)

    def varying_lengths(self, pytorch: Worker, first: Worker, remat: Worker) -> None:
        """One process stores the kernels for the longest text, and a second then meets the other lengths."""
        self.begin_table("Llama 8B with LoRA, on 2,048 to 4,096 tokens", PLANS)
        once = Run(self.job("llama-8b-lora"), ONE_STEP)
        run = replace(once, schedule=VARYING_LENGTHS)
        with pytorch:
            plain_once = self.measure("PyTorch, the longest", pytorch, once)
            plain = self.measure("PyTorch, plain", pytorch, run)
            checkpoints = self.measure("PyTorch, checkpointing", pytorch, replace(run, checkpoints=True))
        if not plain_once or not checkpoints:
            return
        with first:
            self.measure("remat, the longest", first, replace(once, budget=Budget()))
        stored = set(kernel_store().glob("*"))
        if second := self.measure("the same, in a second process", remat, replace(once, budget=Budget())):
            self.check_first_step("with the kernels stored", second, plain_once, 1)
        peer = Peer("plain", plain, round(1.05 * LORA_LIMITS.with_room, 3))
        self.measure("remat, room to spare", remat, replace(run, budget=Budget()), peer)
        self.at_most("new kernels for other lengths", len(set(kernel_store().glob("*")) - stored), 0)
        peer = Peer("checkpointing", checkpoints, round(1.05 * LORA_LIMITS.in_checkpointing_peak, 3))
        run = replace(run, budget=Budget(int(checkpoints["peak_bytes"])))
        self.measure("remat, in checkpointing's peak", remat, run, peer)

    def draw(self, title: str, ours: list[Figures], plain: Figures, checkpoints: Figures) -> None:
        if curve := [as_step(own) for own in ours if own]:
            points = {"plain": as_step(plain), "checkpointing": as_step(checkpoints)}
            chart.draw(f"{title}, {self.card}", curve, points, self.folder / f"{title}.svg")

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
        short = Run(self.job("llama-8b-generate", batch=1, new_tokens=32), replace(ONE_STEP, samples=5))
        long = Run(self.job("llama-8b-generate", batch=16, new_tokens=40 if self.options.tiny else 400), ONE_STEP)
        with pytorch:
            plain_short = self.measure("PyTorch, 32 tokens at batch 1", pytorch, short)
            plain_long = self.measure("PyTorch, 400 tokens at batch 16", pytorch, long)
        cases: dict[str, tuple[Run, int | None, Peer]] = {
            "32 tokens with room to spare": (short, None, Peer("plain", plain_short, 1.1))
        }
        if plain_long:
            cases["400 tokens in 1.02 of plain's peak"] = (
                long,
                int(1.02 * plain_long["peak_bytes"]),
                Peer("plain", plain_long, 1.2),
            )
        for case, (run, size, peer) in cases.items():
            own, plain = self.measure(f"remat, {case}", remat, replace(run, budget=Budget(size)), peer), peer.figures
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

    def forecast(self, worker: Worker) -> None:
        self.begin_table("Llama 1B, 2 x 2,048, in the budgets of its forecast", PLANS)
        run = Run(self.job("llama-1b", batch=2), LONG_STEPS, Budget())
        roomy = self.measure("room to spare", worker, replace(run, forecasts=True))
        foreseen = {int(key.removeprefix(FORECAST)): each for key, each in roomy.items() if key.startswith(FORECAST)}
        for size, slowdown in foreseen.items():
            name = f"in {size / MIB:,.0f} MiB, where it says {slowdown:.2f}"
            if own := self.measure(name, worker, replace(run, budget=Budget(size)), Peer("room to spare", roomy)):
                self.at_most(f"{name}, its error", abs(slowdown * roomy["step_ms"] / own["step_ms"] - 1), 0.1)

    def fill_compile_cache(self, job: Job) -> None:
        """A few layers compile to the same kernels as all."""
        layers = {"num_layers": 1, "num_single_layers": 1} if "flux" in job.model else {"num_hidden_layers": 2}
        job = replace(job, shape=job.shape | layers, compiled=True)
        with Worker() as worker:
            for checkpoints in (False, True):
                worker.run(Run(job, ONE_STEP, checkpoints=checkpoints))


@dataclass(frozen=True)
class Part:
    compare: Callable[..., None]
    # A plain run never shares its process with an earlier budget.
    workers: int = 2
    libraries: tuple[str, ...] = ()
    compiles: bool = False


def model_part(name: str, limits: Limits, *libraries: str, **shape: int) -> tuple[str, Part]:
    compiles = name.endswith(COMPILED) or limits.over_compiled is not None
    return name, Part(partial(Comparison.model, name=name, limits=limits, shape=shape), 2, libraries, compiles)


PARTS = dict(
    [
        model_part("llama-8b-lora", LORA_LIMITS),
        model_part("llama-8b-qlora", Limits(0.8, 0.9, 0.7), "bitsandbytes"),
        model_part("flux-lora", Limits(0.8, 0.9, 0.7, over_compiled=0.93), "diffusers"),
        model_part("qwen3-moe-lora", Limits(0.8, 0.9, 0.7), num_hidden_layers=12),
        *(model_part(name, Limits(), library) for name, library in OTHER_MODELS.items()),
        *(model_part(name + COMPILED, Limits(1.03)) for name in ("llama-1b", "llama-8b-lora")),
        ("varying-lengths", Part(Comparison.varying_lengths, workers=3)),
        ("bookkeeping", Part(Comparison.bookkeeping, workers=1)),
        ("adamw8bit", Part(Comparison.adamw_8bit, libraries=("bitsandbytes",))),
        ("generate", Part(Comparison.generate)),
        ("forecast", Part(Comparison.forecast, workers=1)),
        ("late-budget", Part(Comparison.late_budget, workers=3)),
    ]
)


def run_parts(options: argparse.Namespace, parts: dict[str, Part]) -> bool:
    comparison = Comparison(options)
    teams = {
        name: [Worker(part.libraries, options.timeout) for _ in range(part.workers)] for name, part in parts.items()
    }
    compiled = {name.removesuffix(COMPILED) for name, part in parts.items() if part.compiles}
    with ThreadPoolExecutor() as pool:
        list(pool.map(comparison.fill_compile_cache, map(comparison.job, compiled)))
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


def main() -> int:
    parser = parser_of_parts(__doc__, PARTS, Path("build/benchmark-pytorch"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as caches:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", caches)
        os.environ["REMAT_PLAN_CACHE"] = f"{caches}/plans.jsonl"
        return 0 if run_parts(options, {name: PARTS[name] for name in options.parts}) else 1


if __name__ == "__main__":
    sys.exit(main())
