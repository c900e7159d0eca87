#!/usr/bin/env python3
"""Times PyTorch's training step the way bench_step times remat's, and prints a line of JSON for each batch size.

Under mpirun, it uses DistributedDataParallel on one machine.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

import torch
import torch._functorch.config
from pytorch_models import make_workload
from timing import mean_ms

RANK = os.environ.get("OMPI_COMM_WORLD_RANK")


class Stepper:
    def __init__(self, arguments: argparse.Namespace, batch: int) -> None:
        self.device = arguments.device
        self.bf16 = arguments.dtype == "bf16"
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        self.work = make_workload(arguments.model, batch, arguments.length, self.device, dtype)
        if arguments.checkpoint:
            self.work.use_checkpoints()
        if arguments.compile:
            self.work.compile()
        if RANK is not None:
            self.work.average_over_ranks()
        self.step: Callable[[], None] = self.captured_step() if arguments.cuda_graph else self.eager_step

    def eager_step(self) -> None:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.bf16):
            loss = self.work.loss()
        loss.backward(self.work.grad)
        if self.work.grad is None:
            self.work.optimizer.step()
        self.work.optimizer.zero_grad()

    def captured_step(self) -> Callable[[], None]:
        """The whole step, update included, as one CUDA graph. PyTorch wants the warm-up on a side stream."""
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self.eager_step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.eager_step()
        replay: Callable[[], None] = graph.replay
        return replay

    def time_ms(self, steps: int) -> float:
        return mean_ms(self.step, steps, self.device)


def measure(stepper: Stepper, steps: int, held_by_others: int) -> dict[str, Any]:
    stepper.time_ms(10)
    if stepper.device == "cpu":
        return {"step_ms": statistics.median(stepper.time_ms(steps) for _ in range(3))}
    torch.cuda.reset_peak_memory_stats()
    step_ms = statistics.median(stepper.time_ms(steps) for _ in range(3))
    return {"step_ms": step_ms, "peak_bytes": torch.cuda.max_memory_allocated() - held_by_others}


def kernel_ms(stepper: Stepper) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        stepper.time_ms(2)
    return float(sum(event.self_device_time_total for event in profile.key_averages()) / 2000)


def largest_batch(arguments: argparse.Namespace) -> int:
    """By bisection up to --batch, with the allocator capped."""
    torch.backends.cudnn.benchmark = False  # its search would take most of the time
    torch.cuda.set_per_process_memory_fraction(arguments.largest_batch_in / torch.cuda.mem_get_info()[1])
    fits, too_large = 0, arguments.batch[0] + 1
    while too_large - fits > 1:
        batch = (fits + too_large) // 2
        try:
            Stepper(arguments, batch).time_ms(2)
            fits = batch
        except torch.OutOfMemoryError:
            too_large = batch
        torch.cuda.empty_cache()
    return fits


def join_the_other_ranks(rank: int) -> None:
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL then lets the ranks share a card
    ranks = int(os.environ["OMPI_COMM_WORLD_SIZE"])
    meeting_place = f"file://{tempfile.gettempdir()}/pytorch-step-{os.getppid()}"
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl", meeting_place, rank=rank, world_size=ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch", type=int, nargs="+", default=[256])
    parser.add_argument("--length", type=int, default=2048, help="for a Llama or attention")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["bf16", "tf32", "fp32"], default="bf16")
    parser.add_argument("--steps", type=int, default=6, help="in each of three timed runs")
    parser.add_argument("--checkpoint", action="store_true", help="checkpoint every block")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--cuda-graph", action="store_true", help="capture the whole step, and replay it")
    parser.add_argument("--activation-memory-budget", type=float, default=1.0)
    parser.add_argument("--fill-cache", action="store_true", help="compile and stop")
    parser.add_argument("--largest-batch-in", type=int, metavar="BYTES", help="find that, in place of timing")
    arguments = parser.parse_args()

    if RANK is not None:
        join_the_other_ranks(int(RANK))
    torch.backends.cudnn.benchmark = not arguments.fill_cache
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = arguments.dtype == "tf32"
    torch._functorch.config.activation_memory_budget = arguments.activation_memory_budget
    if arguments.fill_cache:
        Stepper(arguments, arguments.batch[0]).time_ms(1)
    elif arguments.largest_batch_in:
        print(json.dumps({"batch": largest_batch(arguments)}))
    else:
        results: list[tuple[Stepper, dict[str, Any]]] = []
        for batch in arguments.batch:
            held = torch.cuda.memory_allocated() if results and arguments.device == "cuda" else 0
            stepper = Stepper(arguments, batch)
            results.append((stepper, measure(stepper, arguments.steps, held)))
        # The profiler leaves later launches slower, so it goes last.
        for stepper, result in results:
            kernels = {"kernel_ms": kernel_ms(stepper)} if arguments.device == "cuda" and RANK is None else {}
            if RANK in (None, "0"):
                print(json.dumps(result | kernels | {"version": torch.__version__}))
    if RANK is not None:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
