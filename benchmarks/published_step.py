"""Times the steps of the jobs in published_models.py, in PyTorch alone or under budgets. worker.py drives it.

It imports all that it needs, with the libraries that its arguments name, and prints a line. Then it answers each line
that holds a `Run` as JSON with a line of figures:

    echo '{"job": {"model": "unet-3d"}, "budget": {"size": "12GiB"}}' | python benchmarks/published_step.py
"""

import gc
import importlib
import itertools
import json
import os
import random
import statistics
import sys
import time
import traceback
import zlib
from collections.abc import Iterator
from typing import Any

os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
os.environ.setdefault("HF_HUB_OFFLINE", "1")  # or else importing bitsandbytes may look for kernels there

import torch
from published_models import BUILDERS
from runs import FORECAST, OUT_OF_MEMORY, Budget, Figures, Job, Run, Schedule, counts_per_step
from timing import Laps, mean_ms

import remat


class Stepper:
    def __init__(self, job: Job) -> None:
        self.job = job
        if job.liger and job.device == "cuda":
            importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
        torch.manual_seed(0)
        with torch.device(job.device):
            self.work = BUILDERS[job.model](**job.shape)
        self.work.model.train(self.work.is_trained)
        if job.compiled:
            self.work.compile_layers_and_loss()
        if job.fsdp:
            self.offload_with_fsdp()
        if job.offloaded:
            self.work.offload_weights(torch.device(job.device))
        self.optimizer = self.make_optimizer() if self.work.is_trained else None
        self.length_shares: Iterator[float] = itertools.repeat(1)
        self.batches_per_step = 1
        self.laps: Laps | None = None
        self.result: Any = None

    def offload_with_fsdp(self) -> None:
        from torch.distributed import fsdp

        store = torch.distributed.HashStore()
        on_gpu = self.job.device == "cuda"
        backends = "cuda:nccl,cpu:gloo" if on_gpu else "gloo"
        torch.distributed.init_process_group(backends, store=store, rank=0, world_size=1)
        offload = fsdp.CPUOffloadPolicy(pin_memory=on_gpu)
        for part in [*self.work.model.model.layers, self.work.model]:
            fsdp.fully_shard(part, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16), offload_policy=offload)

    def make_optimizer(self) -> Any:
        trained = [each for each in self.work.model.parameters() if each.requires_grad]
        if self.job.adamw_8bit:
            return importlib.import_module("bitsandbytes").optim.AdamW8bit(trained, 1e-5)
        return torch.optim.AdamW(trained, 1e-5, fused=True)

    def step(self) -> None:
        self.result = None
        if self.optimizer is None:
            with torch.no_grad():
                self.result = self.work.compute(next(self.length_shares))
            self.mark_lap()
            return
        for batch in range(self.batches_per_step):
            with torch.autocast(self.job.device, torch.bfloat16):
                loss = self.work.compute(next(self.length_shares))
            if batch == 0:
                self.mark_lap()
            (loss if self.batches_per_step == 1 else loss / self.batches_per_step).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.result = loss.detach()

    def time_ms(self, steps: int) -> float:
        return mean_ms(self.step, steps, self.job.device)

    def mark_lap(self) -> None:
        if self.laps:
            self.laps.mark()

    def lap_ms(self, laps: int) -> float:
        self.laps = Laps(self.job.device)
        try:
            self.time_ms(laps + 1)
            return self.laps.mean_ms()
        finally:
            self.laps = None

    def describe_result(self, which: str) -> Figures:
        if self.work.is_trained:
            return {f"{which}_loss": self.result.item()}
        return {f"{which}_checksum": zlib.crc32(self.result.cpu().double().numpy().tobytes())}


def peak_on_the_cpu(stepper: Stepper) -> int:
    """PyTorch keeps no count there. So this adds the profiler's count for one more step to what tensors hold now."""
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and each.is_cpu]
    # Those of FSDP2 and of the compiler have no bytes of their own.
    tensors = [each for each in tensors if not torch._C._dispatch_keys(each).has(torch._C.DispatchKey.Python)]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in (t.untyped_storage() for t in tensors)}.values())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        stepper.step()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    return int(max(itertools.accumulate(changes, initial=held)))


def wait_for_plans(stepper: Stepper, schedule: Schedule) -> Figures:
    longest = 0.0
    for _ in range(schedule.waits):
        start = time.perf_counter()
        remat._C.wait_for_plan("cpu" if stepper.job.device == "cpu" else "cuda:0")
        longest = max(longest, time.perf_counter() - start)
        stepper.time_ms(1 if schedule.is_timed_by_laps else schedule.steps_per_sample)
    return {"planning_s": longest}


def measure(stepper: Stepper, schedule: Schedule, has_budget: bool) -> Figures:
    lengths = random.Random(0)
    varying = (lengths.uniform(0.5, 1) for _ in itertools.count())
    stepper.length_shares = varying if schedule.varies_lengths else itertools.repeat(schedule.length_share)
    stepper.batches_per_step = schedule.batches_per_step
    figures = {"step_1_ms": stepper.time_ms(1)} | stepper.describe_result("first") if schedule.warm_up else {}
    figures |= {f"step_{number}_ms": stepper.time_ms(1) for number in range(2, schedule.warm_up + 1)}
    if has_budget:
        figures |= wait_for_plans(stepper, schedule)
        remat.reset_stats()
    if stepper.job.device == "cuda":
        torch.cuda.reset_peak_memory_stats()

    sample_ms = stepper.lap_ms if schedule.is_timed_by_laps else stepper.time_ms
    times = [sample_ms(schedule.steps_per_sample) for _ in range(schedule.samples)]

    figures |= {"step_ms": statistics.median(times), "fastest_ms": min(times)}
    if has_budget:
        stats, steps = remat.stats(), schedule.samples * (schedule.steps_per_sample + schedule.is_timed_by_laps)
        figures |= counts_per_step(json.loads(stats.to_json()), steps)
        attention_ns = sum(op.compute_ns for op in stats.ops if "attention" in op.name)
        figures |= {"attention_ns": attention_ns / steps}
    figures |= stepper.describe_result("last")
    if stepper.job.device == "cuda":
        return figures | {"peak_bytes": torch.cuda.max_memory_allocated()}
    return figures | {"peak_bytes": stats.peak_bytes if has_budget else peak_on_the_cpu(stepper)}


def forecast_slowdowns(stepper: Stepper) -> Figures:
    with remat.profile() as profile:
        stepper.time_ms(1)
    assert profile.forecast is not None
    smallest = profile.forecast.smallest_budget()
    slowdowns = {size: profile.forecast.slowdown(size) for size in profile.forecast._budgets(smallest, smallest)[1:]}
    return {f"{FORECAST}{size}": slowdown for size, slowdown in slowdowns.items() if slowdown is not None}


class Runner:
    """Keeps a job's model from one run to the next."""

    def __init__(self) -> None:
        self.stepper: Stepper | None = None
        self.has_checkpoints = False
        self.has_had_budget = False

    def set_budget(self, budget: Budget, device: str) -> None:
        self.has_had_budget = True
        remat.set_budget(budget.size, host=budget.host, device=device)
        remat.set_policy("auto")  # so that no run starts with another's plans
        remat.set_fusion(budget.fuses)

    def drop_model(self) -> None:
        self.stepper, self.has_checkpoints = None, False
        gc.collect()
        torch.cuda.empty_cache()

    def run(self, run: Run) -> Figures:
        budget = run.budget
        if self.has_had_budget and (budget is None or budget.is_late):
            raise ValueError("this run needs a process in which remat has never set a budget")
        if self.stepper and (self.stepper.job != run.job or self.has_checkpoints > run.checkpoints):
            self.drop_model()
        if budget and not budget.is_late:
            self.set_budget(budget, run.job.device)
        self.stepper = self.stepper or Stepper(run.job)
        if budget and budget.is_late:
            self.set_budget(budget, run.job.device)
        if run.checkpoints > self.has_checkpoints:
            self.stepper.work.use_checkpoints()
            self.has_checkpoints = True
        figures = measure(self.stepper, run.schedule, has_budget=budget is not None)
        return figures | forecast_slowdowns(self.stepper) if run.forecasts else figures

    def answer(self, line: str) -> Figures | dict[str, str]:
        try:
            return self.run(Run.from_json(line))
        except Exception as error:
            traceback.print_exc()
            if self.stepper:
                self.stepper.work.model.zero_grad()
            return {"error": OUT_OF_MEMORY if isinstance(error, torch.OutOfMemoryError) else type(error).__name__}


def main() -> None:
    # What libraries print goes to the standard error, and cannot be taken for an answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for library in sys.argv[1:]:
        importlib.import_module(library)
    torch.backends.cudnn.benchmark = True
    print("{}", file=answers, flush=True)
    runner = Runner()
    for line in sys.stdin:
        print(json.dumps(runner.answer(line)), file=answers, flush=True)


if __name__ == "__main__":
    main()
