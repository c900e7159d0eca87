#!/usr/bin/env python3
"""Times remat and PyTorch, one after the other on one GPU, and writes tables and charts. The GPU must be idle."""

import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import chart
import photos
from results import Results, run_parts
from runners import MIB, Remat, Step, drivers_count_mib, fill_compile_caches, pytorch_steps, run_pytorch

RESNET: dict[str, Any] = {"model": "resnet50", "batch": 256}
GPT: dict[str, Any] = {"model": "gpt2", "batch": 16}
TREE: dict[str, Any] = {"model": "tree", "dtype": "tf32"}
# A large step whose wall time is this far above its kernels' was held up by the host.
HOST_BOUND = 1.15


def pytorch_modes(activation_memory_budget: float) -> dict[str, dict[str, Any]]:
    return {
        "eager": {},
        "eager, checkpoints": {"checkpoint": True},
        "`torch.compile`": {"compile": True},
        f"compiled, activation budget {activation_memory_budget}": {
            "compile": True,
            "activation_memory_budget": activation_memory_budget,
        },
        "compiled, checkpoints": {"compile": True, "checkpoint": True},
    }


class Comparison(Results):
    def __init__(self, remat: Remat, folder: Path) -> None:
        super().__init__(folder)
        self.remat = remat

    def time_against_memory(
        self, title: str, workload: dict[str, Any], modes: dict[str, dict[str, Any]], budgets_mib: list[int]
    ) -> tuple[dict[str, Step], dict[int, Step]]:
        """PyTorch's steps by mode, and ours by budget: none (0), those given, and each mode's peak."""
        fill_compile_caches([workload | mode for mode in modes.values() if "compile" in mode])
        columns = ["peak (MiB)", "step (ms)", "kernels (ms)"]
        self.table(title, "run", *columns, "remat in that memory (ms)")
        peers = {}
        ours = {0: self.remat.step(**workload)}
        for name, mode in modes.items():
            peer = peers[name] = pytorch_steps(**workload, **mode)[0]
            own = ours[int(peer.peak_mib)] = self.remat.step(**workload, budget=int(peer.peak_mib) * MIB)
            doubt = " (host-bound)" if peer.ms > HOST_BOUND * peer.kernel_ms else ""
            self.row(f"PyTorch {name}{doubt}", peer.peak_mib, peer.ms, peer.kernel_ms, own.ms)
        for budget in [0, *budgets_mib]:
            own = ours[budget] = ours.get(budget) or self.remat.step(**workload, budget=budget * MIB)
            name = f"remat in {budget:,} MiB" if budget else "remat, no budget"
            self.row(name, own.peak_mib, own.ms, own.kernel_ms, "")
        chart.draw(f"{title}, {self.card}", list(ours.values()), peers, self.folder / f"{workload['model']}.svg")
        return peers, ours

    def first_step(self) -> None:
        for name, workload in {"ResNet-50": RESNET, "GPT-2": GPT, "the TreeLSTM": TREE | {"batch": 1024}}.items():
            self.remat.plan_cache.unlink(missing_ok=True)
            shutil.rmtree(f"{self.remat.plan_cache}.kernels", ignore_errors=True)
            for cache, limit in (("empty", 10), ("warm", 2)):
                seconds = self.remat.step(**workload, warmup=0, steps=1).first_step_s
                self.at_most(f"the first step of {name}, {cache} caches (s)", seconds, limit)

    def resnet(self) -> None:
        title = "ResNet-50, batch 256, bf16"
        peers, ours = self.time_against_memory(title, RESNET, pytorch_modes(0.5), [3500, 2800])
        self.at_most("ResNet-50, no budget, over `torch.compile`", ours[0].ms / peers["`torch.compile`"].ms, 0.95)
        self.at_most("ResNet-50 in 2,800 MiB, over `torch.compile`", ours[2800].ms / peers["`torch.compile`"].ms, 0.88)
        self.at_most("ResNet-50 in 3,500 MiB, over eager", ours[3500].ms / peers["eager"].ms, 0.85)
        for name, peer in peers.items():
            limit = 0.95 if name == "`torch.compile`" else 0.9
            self.at_most(f"ResNet-50 in the memory of {name}, over it", ours[int(peer.peak_mib)].ms / peer.ms, limit)
        self.same_bits("ResNet-50", list(ours.values()), self.remat.step(**RESNET, device="cuda"))

    def room_to_spare(self) -> None:
        pairs = [[self.remat.step(**RESNET, device=name) for name in ("cuda+remat", "cuda")] for _ in range(3)]
        ratio = statistics.median(roomy.ms / plain.ms for roomy, plain in pairs)
        self.at_most("`cuda+remat` with room to spare, over `cuda`", ratio, 1.01)

    def outside_budget(self) -> None:
        self.table("ResNet-50 in 3,500 MiB, as the driver counts it", "plan cache", "outside the budget (MiB)")
        self.remat.plan_cache.unlink(missing_ok=True)
        for cache in ("empty", "warm"):
            self.row(cache, drivers_count_mib(lambda: self.remat.step(**RESNET, budget=3500 * MIB)) - 3500)

    def small_batches(self) -> None:
        batches = [1, 2, 4, 8, 16]
        workload: dict[str, Any] = {"model": "resnet50", "steps": 30}
        compiled_runs = [workload | {"batch": batch, "compile": True} for batch in batches]
        fill_compile_caches(compiled_runs)
        columns = ["eager (ms)", "eager, CUDA graph (ms)", "compiled, CUDA graph (ms)", "remat (ms)"]
        self.table("ResNet-50 at small batches, bf16", "batch", *columns)
        eager_steps = pytorch_steps(**workload, batch=batches)
        graph_steps = pytorch_steps(**workload, batch=batches, cuda_graph=True)
        for batch, eager, graph, run in zip(batches, eager_steps, graph_steps, compiled_runs, strict=True):
            # In a process of its own, since a second batch size would be compiled for dynamic shapes.
            compiled = pytorch_steps(**run, cuda_graph=True)[0]
            own = self.remat.step(**workload, batch=batch)
            self.row(batch, eager.ms, graph.ms, compiled.ms, own.ms)
            self.at_least(f"ResNet-50, batch {batch}, speed over eager's", eager.ms / own.ms, 2)

    def largest_batch(self) -> None:
        budget = 16 * 1024 * MIB
        eager = run_pytorch(model="resnet50", batch=512, largest_batch_in=budget)[0]["batch"]
        free = 256 / self.remat.step(**RESNET).ms
        self.table("ResNet-50 in 16 GiB, bf16", "run", "batch", "images a second", "of remat's with no budget")
        self.row("PyTorch eager, its largest", eager, "", "")
        best = 0.0
        for multiple in (4.5, 5, 5.5, 6):
            batch = -int(-multiple * eager // 16) * 16
            own = self.remat.step_if_it_fits(model="resnet50", batch=batch, budget=budget, warmup=6, steps=1)
            if own is None:
                self.row("remat", batch, "out of memory", "")
                break
            self.row("remat", batch, 1000 * batch / own.ms, f"{batch / own.ms / free:.0%}")
            if batch / own.ms < 0.7 * free:
                break
            best = batch / eager
        self.at_least("largest batch in 16 GiB at 70% of our speed, over eager's", best, 4.5)

    def same_bits(self, case: str, budgeted: list[Step], plain: Step) -> None:
        same = all(step.weights_hash == plain.weights_hash for step in budgeted)
        self.targets.append(
            (f"{case}, the weights against `cuda`'s", "same bits", str(same), "met" if same else "MISSED")
        )

    def gpt(self) -> None:
        title = "GPT-2 124M, 16 x 1,024 tokens, bf16"
        peers, ours = self.time_against_memory(title, GPT, pytorch_modes(0.3), [3800, 3000])
        for budget, mode, limit in (
            (0, "`torch.compile`", 0.9),
            (3800, "compiled, checkpoints", 1),
            (3000, "`torch.compile`", 1.03),
        ):
            case = f"GPT-2 in {budget:,} MiB" if budget else "GPT-2, no budget"
            self.at_most(f"{case}, over {mode}", ours[budget].ms / peers[mode].ms, limit)
        self.same_bits("GPT-2", list(ours.values()), self.remat.step(**GPT, device="cuda", nofusion=True))
        self.at_most("GPT-2 with dropout 0.1, over none", self.remat.step(**GPT, dropout=0.1).ms / ours[0].ms, 1.12)

    def photographs(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            photos.write_photos(Path(folder), 256, 500, 375, copies=200)
            synthetic, real = (
                self.remat.images_a_second(**RESNET, data=data, steps=200) for data in ("synthetic", folder)
            )
        self.table(
            f"`train_resnet`, ResNet-50, batch 256, on {len(os.sched_getaffinity(0))} cores", "data", "images a second"
        )
        self.row("synthetic", synthetic)
        self.row("JPEG files of 500 x 375", real)
        self.at_least("ResNet-50 from JPEG files, per cent of its synthetic speed", 100 * real / synthetic, 95)

    def llama(self, title: str, workload: dict[str, Any], limit: float) -> None:
        modes: dict[str, dict[str, Any]] = {
            "compiled": {"compile": True},
            "compiled, checkpoints": {"compile": True, "checkpoint": True},
        }
        peers, ours = self.time_against_memory(title, workload | {"steps": 2}, modes, [])
        self.at_most(f"{title}, no budget, over compiled", ours[0].ms / peers["compiled"].ms, limit)
        peer = peers["compiled, checkpoints"]
        self.at_most(
            f"{title}, in the memory of compiled with checkpoints, over it", ours[int(peer.peak_mib)].ms / peer.ms, 0.85
        )
        self.same_bits(title, list(ours.values()), self.remat.step(**workload, steps=2, device="cuda"))

    def llama_1b(self) -> None:
        self.llama("Llama 1B, 4 x 2,048 tokens", {"model": "llama-1b", "batch": 4, "length": 2048}, 0.92)

    def llama_8b(self) -> None:
        self.llama("Llama 8B with LoRA, 4,096 tokens", {"model": "llama-8b-lora", "batch": 1, "length": 4096}, 0.9)

    def longest_text(self) -> None:
        self.table("Llama 8B with LoRA in 22.5 GiB", "tokens", "step (ms)")
        longest = 0
        for length in (16384, 32768, 49152, 65536):
            own = self.remat.step_if_it_fits(
                model="llama-8b-lora", batch=1, length=length, budget="22.5GiB", warmup=0, steps=1
            )
            self.row(f"{length:,}", own.ms if own else "out of memory")
            if own is None:
                break
            longest = length
        self.at_least("the longest text that trains in 22.5 GiB", longest, 16384)

    def attention(self) -> None:
        self.table("Attention, both ways, bf16", "case", "PyTorch (us)", "remat (us)")
        cases = [("padded", 32, 512, 1.2), ("dropout", 32, 512, 1.2)]
        for kind, batch, length, limit in [*cases, *(("causal", 1, 4096 << doublings, 1.35) for doublings in range(6))]:
            workload = {
                "model": f"attention-{kind}",
                "batch": batch,
                "length": length,
                "steps": max(1, 16384 // length),
            }
            peer, own = pytorch_steps(**workload)[0], self.remat.step(**workload, warmup=1)
            case = f"{kind}, {batch} x {length:,}"
            self.row(case, 1000 * peer.ms, 1000 * own.ms)
            self.at_most(f"attention, {case}, over PyTorch's", own.ms / peer.ms, limit)

    def against_eager(self, name: str, workload: dict[str, Any], peer: Step, of_own_peak: bool) -> tuple[Step, Step]:
        """Ours with no budget, and in 40% of a peak."""
        self.table(name, "run", "peak (MiB)", "step (ms)", "kernels (ms)")
        free = self.remat.step(**workload, device="cuda")
        own = self.remat.step(**workload, budget=int(0.4 * (free if of_own_peak else peer).peak_mib * MIB))
        limited = "in 40% of its own peak" if of_own_peak else "in 40% of eager's peak"
        for run, step in {"PyTorch eager": peer, "remat, no budget": free, f"remat {limited}": own}.items():
            self.row(run, step.peak_mib, step.ms, step.kernel_ms)
        self.at_most(f"{name}, {limited}, over eager", own.ms / peer.ms, 1)
        self.same_bits(name, [own], free)
        return free, own

    def unet(self) -> None:
        workload = {"model": "unet", "batch": 32}
        self.against_eager("U-Net, batch 32, 256 px, bf16", workload, pytorch_steps(**workload)[0], of_own_peak=False)

    def tree(self) -> None:
        """The host bounds our step at the smaller batch, and the GPU at the larger."""
        workload = TREE | {"steps": 12}
        batches = [1024, 4096]
        for batch, peer in zip(batches, pytorch_steps(**workload, batch=batches), strict=True):
            name = f"TreeLSTM, batch {batch:,}, TF32"
            self.remat.step(**workload, batch=batch)  # new shapes of tree go on compiling kernels for some steps
            free, own = self.against_eager(name, workload | {"batch": batch}, peer, of_own_peak=True)
            self.at_most(f"{name}, in 40% of its own peak, over no budget", own.ms / free.ms, 1.4)

    def tf32(self) -> None:
        self.table("ResNet-50, batch 256, fp32 with TF32", "run", "peak (MiB)", "step (ms)")
        peer = pytorch_steps(**RESNET, dtype="tf32")[0]
        third = int(peer.peak_mib / 3) * MIB
        self.row("PyTorch eager", peer.peak_mib, peer.ms)
        for name, budget in {"remat, no budget": {}, "remat in a third of eager's peak": {"budget": third}}.items():
            own = self.remat.step(**RESNET, dtype="tf32", **budget)
            self.row(name, own.peak_mib, own.ms)

    def cpu(self) -> None:
        """In turns, since a shared machine's speed drifts."""
        workload: dict[str, Any] = {"model": "resnet20", "batch": 128, "dtype": "fp32", "steps": 3}
        self.table(f"ResNet-20, batch 128, fp32, on {os.cpu_count()} CPU cores", "run", "peak (MiB)", "step (ms)")
        rounds = []
        for _ in range(5):
            free = self.remat.step(**workload, device="cpu+remat")
            tight = self.remat.step(**workload, device="cpu+remat", budget=int(free.peak_mib / 3 * MIB))
            rounds.append((pytorch_steps(**workload, device="cpu")[0], free, tight))
        peer_ms, free_ms, tight_ms = (statistics.median(step.ms for step in run) for run in zip(*rounds, strict=True))
        self.row("PyTorch eager, channels-last", "", peer_ms)
        self.row("remat, no budget", free.peak_mib, free_ms)
        self.row("remat in a third of that", tight.peak_mib, tight_ms)
        self.at_most("ResNet-20 on the CPU, over PyTorch", free_ms / peer_ms, 1.05)


PARTS: dict[str, Callable[[Comparison], None]] = {
    "first-step": Comparison.first_step,
    "resnet": Comparison.resnet,
    "room-to-spare": Comparison.room_to_spare,
    "outside-budget": Comparison.outside_budget,
    "small-batches": Comparison.small_batches,
    "largest-batch": Comparison.largest_batch,
    "gpt": Comparison.gpt,
    "photographs": Comparison.photographs,
    "llama-1b": Comparison.llama_1b,
    "llama-8b": Comparison.llama_8b,
    "longest-text": Comparison.longest_text,
    "attention": Comparison.attention,
    "unet": Comparison.unet,
    "tree": Comparison.tree,
    "tf32": Comparison.tf32,
    "cpu": Comparison.cpu,
}


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, Comparison, PARTS, "build/benchmark"))
