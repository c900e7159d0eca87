#!/usr/bin/env python3
"""Times models that are larger than their budgets, beside their usual remedies and the time that their copies need.

It needs an idle GPU of 80 GB, and 80 GiB of host memory. The parts that end in "native" need bench_step.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from compare_under_pytorch import TINY_LLAMA, Columns, cell
from results import Results, parser_of_parts
from runners import ProgramFailed, Remat
from runs import OUT_OF_MEMORY, Budget, Figures, Job, Run, Schedule, counts_per_step
from worker import RunFailed, Worker

HOST_BUDGET = "72GiB"
CARD_OF_24_GB = Budget("22.5GiB", HOST_BUDGET)
# The parts of a step's time, which should add up to it.
ACCOUNT = {"kernels": "compute_ns", "recomputation": "recompute_ns", "moves": "move_ns", "stalls": "stall_ns"}
ACCOUNT_TOLERANCE = 0.1

# Three steps show what a user waits for at first. The timed ones follow once the plan is there.
STEADY = Schedule(warm_up=3, waits=2, samples=1, steps_per_sample=3, is_timed_by_laps=True)
PEERS_STEADY = replace(STEADY, warm_up=1, steps_per_sample=2)
EIGHT_BATCHES = replace(STEADY, waits=1, steps_per_sample=1, batches_per_step=8)

TINY_TEXT = TINY_LLAMA | {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "length": 32}
TINY_EXPERTS = {"head_dim": 32, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
TINY_FLUX = {"pixels": 64, "num_layers": 1, "num_single_layers": 5, "num_attention_heads": 2, "joint_attention_dim": 64}
# For each model, a shape and a budget that is about as tight for it as the real one.
TINY = {
    "llama-8b": (TINY_TEXT, "12MiB"),
    "llama-3b": (TINY_TEXT | {"batch": 2}, "24MiB"),
    "llama-8b-generate": (TINY_TEXT, "5MiB"),
    "qwen3-moe-lora": (TINY_TEXT | TINY_EXPERTS, "5MiB"),
    "flux-lora": (TINY_FLUX, "12MiB"),
    "flux-denoising-step": (TINY_FLUX, "8MiB"),
    "unet-3d": ({"batch": 1, "side": 32, "width": 4}, "16MiB"),
}
TINY_HOST_BUDGET = "256MiB"
TINY_NATIVE = {"model": "llama-tiny", "batch": 1, "length": 32, "budget": "64MiB", "host_budget": TINY_HOST_BUDGET}


@dataclass(frozen=True)
class Link:
    """Speeds in GB a second."""

    fetching: float
    sending: float
    each_way_at_once: float

    @staticmethod
    def measure(device: str) -> "Link":
        command = [sys.executable, str(Path(__file__).with_name("link_speed.py")), "--device", device]
        return Link(**json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))

    def copies_ms(self, run: Figures) -> float:
        """The least time for a step's copies: both ways at once while both have bytes left, and then one alone."""
        fetched, sent = run["reloaded_bytes"], run["offloaded_bytes"]
        both = min(fetched, sent)
        return (both / self.each_way_at_once + (fetched - both) / self.fetching + (sent - both) / self.sending) / 1e6

    def __str__(self) -> str:
        return (
            f"The link fetches {self.fetching:.1f} GB/s, sends {self.sending:.1f}, "
            f"or carries {self.each_way_at_once:.1f} each way at once."
        )


def accounted_share(run: Figures) -> float:
    return sum(run[key] for key in ACCOUNT.values()) / 1e6 / run["step_ms"]


def first_steps(run: Figures) -> str:
    return ", ".join(f"{run[key]:.0f}" for key in ("step_1_ms", "step_2_ms", "step_3_ms") if key in run)


def scaled(key: str, unit: float) -> Callable[[Figures], float]:
    return lambda run: run[key] / unit


class Comparison(Results):
    """A run that fails or is skipped has no figures, and the targets that need them are left out."""

    def __init__(self, options: argparse.Namespace, link: Link, remat: Remat) -> None:
        super().__init__(options.out)
        self.options, self.link, self.remat = options, link, remat
        self.peers_figures: dict[str, Figures] = {}
        self.columns: Columns = {
            "step (ms)": lambda run: run["step_ms"],
            **{f"{name} (ms)": scaled(key, 1e6) for name, key in ACCOUNT.items()},
            "their sum over the step": lambda run: f"{accounted_share(run):.2f}",
            "sent (GB)": scaled("offloaded_bytes", 1e9),
            "fetched (GB)": scaled("reloaded_bytes", 1e9),
            "the copies need (ms)": link.copies_ms,
            "updated on the host (GB)": scaled("updated_on_host_bytes", 1e9),
            "ops on a plan": lambda run: f"{run['planned_ops'] / run['ops']:.0%}",
            "first steps (ms)": first_steps,
        }
        if options.tiny:
            self.write("\nThe models, their batches and their budgets are tiny here, whatever the titles say.")

    def job(self, model: str, **shape: int) -> Job:
        return Job(model, shape | TINY[model][0] if self.options.tiny else shape, self.options.device)

    def begin_table(self, title: str) -> None:
        self.table(f"{title}\n\n{self.link}", "run", *self.columns)

    def listed(self, name: str, measure: Callable[[], Figures]) -> Figures:
        try:
            figures = measure()
        except RunFailed as error:
            self.row(name, error, *[""] * (len(self.columns) - 1))
            self.targets.append((name, "runs", "no", "MISSED"))
            return {}
        self.row(name, *(cell(column, figures) for column in self.columns.values()))
        if "compute_ns" in figures:
            error_share = abs(accounted_share(figures) - 1)
            self.at_most(f"{name}, the account's error over the step", error_share, ACCOUNT_TOLERANCE)
        return figures

    def peer(self, name: str, worker: Worker | None, job: Job, *, checkpoints: bool) -> Figures:
        """It runs once, however many parts compare with it, and then frees the device."""
        if worker is None:
            return {}
        run = Run(job, PEERS_STEADY, checkpoints=checkpoints)
        key = run.to_json()
        with worker:
            self.peers_figures[key] = self.listed(name, lambda: self.peers_figures.get(key) or worker.run(run))
        return self.peers_figures[key]

    def fsdp(self, worker: Worker | None, model: str) -> Figures:
        return self.peer(
            "FSDP2's CPU offload", worker, replace(self.job(model), fsdp=True, liger=True), checkpoints=True
        )

    def own(self, worker: Worker, job: Job, budget: Budget, schedule: Schedule = STEADY) -> Figures:
        name = f"remat in {budget.size or 'the whole card'}" + (f" + {budget.host}" if budget.host else "")
        if self.options.tiny:
            budget = Budget(budget.size and TINY[job.model][1], budget.host and TINY_HOST_BUDGET)
        return self.listed(name, lambda: worker.run(Run(job, schedule, budget)))

    def native(self, budget: str, host_budget: str, **workload: object) -> Figures:
        def measure() -> Figures:
            flags = workload | {"budget": budget, "host_budget": host_budget, "device": f"{self.options.device}+remat"}
            try:
                result = self.remat.run(**flags | (TINY_NATIVE if self.options.tiny else {}), warmup=2, nohash=True)
            except ProgramFailed as error:
                print(error, file=sys.stderr)
                raise RunFailed("bench_step failed") from error
            if result is None:
                raise RunFailed(OUT_OF_MEMORY)
            times = {"step_ms": result["step_ms"], "step_1_ms": result["first_step_ms"]}
            return times | counts_per_step(result["stats"], result["timed_steps"])

        return self.listed(f"remat, native, in {budget}" + (f" + {host_budget}" if host_budget else ""), measure)

    def check_speed(self, own: Figures, name: str, other: Figures, least: float) -> None:
        if own and other:
            self.at_least(f"speed over {name}", other["step_ms"] / own["step_ms"], least)

    def check_time(self, own: Figures, name: str, other: Figures, most: float) -> None:
        if own and other:
            self.at_most(f"step over {name}", own["step_ms"] / other["step_ms"], most)

    def check_copies(self, own: Figures, most: float) -> None:
        if own:
            needed_ms = self.link.copies_ms(own)
            ratio = own["step_ms"] / needed_ms if needed_ms else float("inf")
            self.at_most("step over the time that its copies need", ratio, most)

    def llama_8b(self, remat: Worker, pytorch: Worker | None) -> None:
        self.begin_table("Llama 8B, all weights in bf16, 2 x 4,096")
        fsdp = self.fsdp(pytorch, "llama-8b")
        self.check_speed(self.own(remat, self.job("llama-8b"), CARD_OF_24_GB), "FSDP2's", fsdp, 2)

    def accumulation(self, remat: Worker) -> None:
        self.begin_table("Llama 8B, all weights in bf16, 8 batches of 2 x 4,096 in a step")
        job = self.job("llama-8b")
        tight = self.own(remat, job, CARD_OF_24_GB, EIGHT_BATCHES)
        roomy = self.own(remat, job, Budget(None, HOST_BUDGET), EIGHT_BATCHES)
        self.check_speed(tight, "that with room for all state", roomy, 0.9)

    def experts(self, remat: Worker) -> None:
        self.begin_table("Qwen3-30B-A3B with LoRA, 1 x 4,096")
        if own := self.own(remat, self.job("qwen3-moe-lora", batch=1, num_hidden_layers=48), CARD_OF_24_GB):
            self.at_most("fetched in a step (GB)", own["reloaded_bytes"] / 1e9, 100)
            self.check_copies(own, 1.15)

    def flux_lora(self, remat: Worker, pytorch: Worker | None) -> None:
        self.begin_table("Flux with LoRA, 1,024 px")
        job = self.job("flux-lora")
        checkpoints = self.peer("checkpointing, all weights on the card", pytorch, job, checkpoints=True)
        if not (own := self.own(remat, job, Budget("12GiB", "40GiB"))):
            return
        # The longer of two limits holds. So without the peer, the copies can show that it is met, but not a miss.
        over_checkpoints, over_copies = 1.1, 1.15
        known_ms = checkpoints["step_ms"] * over_checkpoints if checkpoints else own["step_ms"]
        if self.link.copies_ms(own) * over_copies >= known_ms:
            self.check_copies(own, over_copies)
        else:
            self.check_time(own, "checkpointing's", checkpoints, over_checkpoints)

    def flux_denoising(self, remat: Worker, pytorch: Worker | None) -> None:
        self.begin_table("Flux, one denoising step, 1,024 px")
        job = self.job("flux-denoising-step")
        self.peer("diffusers' group offloading", pytorch, replace(job, offloaded=True), checkpoints=False)
        self.check_copies(self.own(remat, job, Budget("8GiB", "40GiB")), 1.1)

    def generate(self, remat: Worker, pytorch: Worker | None) -> None:
        self.begin_table("Llama 8B, generate 8 tokens from a prompt of 512")
        job = self.job("llama-8b-generate", new_tokens=8)
        self.peer("accelerate's CPU offload", pytorch, replace(job, offloaded=True), checkpoints=False)
        self.check_copies(self.own(remat, job, Budget("9GiB", "24GiB")), 1.15)

    def unet(self, remat: Worker, pytorch: Worker | None) -> None:
        self.begin_table("3D U-Net, 2 x 192^3, in a budget just above its peak")
        job = self.job("unet-3d")
        plain = self.peer("plain", pytorch, job, checkpoints=False)
        size = f"{1.02 * plain['peak_bytes'] / 2**30:.2f}GiB" if plain else "16GiB"
        self.check_time(self.own(remat, job, Budget(size)), "plain's", plain, 1.03)

    def llama_3b(self, remat: Worker, pytorch: Worker | None) -> None:
        self.begin_table("Llama 3B, float32 AdamW, 4 x 2,048")
        fsdp = self.fsdp(pytorch, "llama-3b")
        self.check_speed(self.own(remat, self.job("llama-3b"), CARD_OF_24_GB), "FSDP2's", fsdp, 1)

    def llama_3b_native(self, pytorch: Worker | None) -> None:
        self.begin_table("Llama 3B, float32 AdamW, 4 x 2,048, native")
        fsdp = self.fsdp(pytorch, "llama-3b")
        own = self.native("8GiB", HOST_BUDGET, model="llama-3b", batch=4, length=2048, steps=4)
        self.check_speed(own, "FSDP2's", fsdp, 2)

    def lora_native(self) -> None:
        self.begin_table("Llama 8B with LoRA, 4 x 4,096, native")
        workload = {"model": "llama-8b-lora", "batch": 4, "length": 4096, "steps": 1}
        roomy = self.native("32GiB", "", **workload)
        self.check_time(self.native("12GiB", HOST_BUDGET, **workload), "that in 32 GiB", roomy, 1.15)

    def llama_8b_native(self) -> None:
        self.begin_table("Llama 8B, all weights in bf16, 2 batches of 8 x 4,096 in a step, native")
        workload = {"model": "llama-8b-bf16", "batch": 8, "length": 4096, "accumulate": 2, "steps": 1}
        if own := self.native("22.5GiB", HOST_BUDGET, **workload):
            self.at_least("tokens a second", 2 * 8 * 4096 / own["step_ms"] * 1000, 6500)


@dataclass(frozen=True)
class Part:
    compare: Callable[..., None]
    # Each names a worker, for remat and for the peer. Parts that give one name share the worker, and so its model.
    own: str | None = None
    peer: str | None = None
    libraries: tuple[str, ...] = ()


FLUX = ("diffusers.models.transformers.transformer_flux",)
PARTS = {
    "llama-8b": Part(Comparison.llama_8b, "llama-8b", "fsdp-8b"),
    "accumulation": Part(Comparison.accumulation, "llama-8b"),
    "experts": Part(Comparison.experts, "experts", libraries=("transformers.models.qwen3_moe.modeling_qwen3_moe",)),
    "flux-lora": Part(Comparison.flux_lora, "flux-lora", "checkpointing", FLUX),
    "flux-denoising": Part(Comparison.flux_denoising, "flux-denoising", "group-offloading", FLUX),
    "generate": Part(Comparison.generate, "generate", "accelerate"),
    "unet": Part(Comparison.unet, "unet", "plain"),
    "llama-3b-native": Part(Comparison.llama_3b_native, peer="fsdp-3b"),
    "llama-3b": Part(Comparison.llama_3b, "llama-3b", "fsdp-3b"),
    "lora-native": Part(Comparison.lora_native),
    "llama-8b-native": Part(Comparison.llama_8b_native),
}


def start_workers(parts: list[Part], options: argparse.Namespace) -> dict[str, Worker]:
    libraries = {part.own: part.libraries for part in parts if part.own}
    if not options.no_peers:
        libraries |= {part.peer: part.libraries for part in parts if part.peer}
    if options.device == "cuda":
        libraries |= {name: ("liger_kernel.transformers",) for name in libraries if name.startswith("fsdp")}
    return {name: Worker(each, options.timeout) for name, each in libraries.items()}


def run_parts(options: argparse.Namespace, remat: Remat) -> bool:
    # In the order of PARTS, since a shared worker holds the device from its first part to its last.
    parts = {name: part for name, part in PARTS.items() if name in options.parts}
    workers = start_workers(list(parts.values()), options)
    last_parts = {part.own: name for name, part in parts.items()}
    with contextlib.ExitStack() as running:
        for worker in workers.values():
            running.enter_context(worker)
        comparison = Comparison(options, Link.measure(options.device), remat)
        # Imports would slow the host during another's run.
        for worker in workers.values():
            worker.wait_for_imports()
        for name, part in parts.items():
            part.compare(comparison, *(workers.get(each) for each in (part.own, part.peer) if each))
            if part.own and last_parts[part.own] == name:
                workers[part.own].stop()
            comparison.report_targets(name)
    return comparison.all_met


def main() -> int:
    parser = parser_of_parts(__doc__, PARTS, Path("build/benchmark-offload"))
    parser.add_argument("--no-peers", action="store_true", help="only remat's rows, and the targets that need no other")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the folder of bench_step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as caches:
        remat = Remat(options.bin, Path(caches) / "plans.jsonl")
        if any(name.endswith("native") for name in options.parts) and not remat.program.is_file():
            parser.error(f"the native parts need {remat.program}: build it, give --bin, or leave them out of --parts")
        options.out.mkdir(parents=True, exist_ok=True)
        return 0 if run_parts(options, remat) else 1


if __name__ == "__main__":
    sys.exit(main())
