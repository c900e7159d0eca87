"""Runs the two programs that time a step, remat's and PyTorch's, and reads what they print."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MIB = 2**20
PYTORCH_STEP = [sys.executable, str(Path(__file__).with_name("pytorch_step.py"))]


class ProgramFailed(SystemExit):
    """It ends the benchmark with its message, unless it is caught."""


@dataclass
class Step:
    ms: float
    peak_mib: float
    kernel_ms: float
    first_step_s: float = 0
    weights_hash: int = 0
    sent_gb: float = 0
    fetched_gb: float = 0
    stall_ms: float = 0
    updated_on_host_gb: float = 0
    planned_ops: int = 0
    buckets: list[dict[str, Any]] = field(default_factory=list)


def as_flags(**options: object) -> list[str]:
    flags = []
    for name, value in options.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        flags += [f"--{name.replace('_', '-')}", *map(str, values)]
    return flags


def command_for(program: list[str], options: dict[str, object]) -> list[str]:
    """With the option `ranks`, mpirun starts it."""
    flags = as_flags(**{name: value for name, value in options.items() if name != "ranks"})
    launcher = ["mpirun", "-np", str(options["ranks"]), "--bind-to", "none"] if "ranks" in options else []
    return [*launcher, *program, *flags]


def query_card(name: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={name}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def card_name() -> str:
    return query_card("name") if shutil.which("nvidia-smi") else "the CPU"


def drivers_count_mib(work: Callable[[], object]) -> int:
    """The most that the card's memory in use rises meanwhile."""
    idle = highest = int(query_card("memory.used"))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not wait([running], timeout=0.1).done:
            highest = max(highest, int(query_card("memory.used")))
        running.result()
    return highest - idle


class Remat:
    def __init__(self, programs: Path, plan_cache: Path) -> None:
        self.program = programs / "bench_step"
        self.plan_cache = plan_cache

    def run(self, **options: object) -> dict[str, Any] | None:
        """What the program prints, unless it runs out of memory."""
        output = self.output_of(self.program, options)
        return None if output is None else dict(json.loads(output))

    def images_a_second(self, **options: object) -> float:
        """The median of train_resnet's progress lines, but for the first two, which hold its start."""
        output = self.output_of(self.program.with_name("train_resnet"), options) or sys.exit("remat ran out of memory")
        return statistics.median(map(float, re.findall(r"([\d.]+) images/s", output)[2:]))

    def output_of(self, program: Path, options: dict[str, object]) -> str | None:
        environment = os.environ | {"REMAT_PLAN_CACHE": str(self.plan_cache)}
        command = command_for([str(program)], options)
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if "is out of memory" in done.stderr:
            return None
        if done.returncode != 0:
            raise ProgramFailed(f"{' '.join(command)} failed: {done.stderr}")
        return done.stdout

    def step_if_it_fits(self, **options: object) -> Step | None:
        result = self.run(**options)
        if result is None:
            return None
        stats = result["stats"]
        kernel_ms = (stats["compute_ns"] + stats["recompute_ns"]) / 1e6 / result["timed_steps"]
        first_step_s = result["first_step_ms"] / 1000
        step = Step(result["step_ms"], stats["peak_bytes"] / MIB, kernel_ms, first_step_s, result["weights_hash"])
        step.sent_gb = stats["offloaded_bytes"] / 1e9 / result["timed_steps"]
        step.fetched_gb = stats["reloaded_bytes"] / 1e9 / result["timed_steps"]
        step.stall_ms = stats["stall_ns"] / 1e6 / result["timed_steps"]
        step.updated_on_host_gb = stats["updated_on_host_bytes"] / 1e9 / result["timed_steps"]
        step.planned_ops = stats["planned_ops"] // result["timed_steps"]
        step.buckets = result.get("buckets", [])
        return step

    def step(self, **options: object) -> Step:
        return self.step_if_it_fits(**options) or sys.exit(f"remat ran out of memory with {options}")


def run_pytorch(**options: object) -> list[dict[str, Any]]:
    output = subprocess.run(command_for(PYTORCH_STEP, options), check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def pytorch_steps(**options: object) -> list[Step]:
    """One for each batch size."""
    results = run_pytorch(**options)
    return [Step(each["step_ms"], each.get("peak_bytes", 0) / MIB, each.get("kernel_ms", 0)) for each in results]


def fill_compile_caches(runs: list[dict[str, Any]]) -> None:
    """Side by side. Kernel timings taken on a shared GPU are not kept, so the timed runs tune their own."""
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "4"}
    commands = [[*PYTORCH_STEP, "--fill-cache", *as_flags(**options)] for options in runs]
    for process in [subprocess.Popen(command, env=environment) for command in commands]:
        if process.wait() != 0:
            sys.exit(f"{process.args!r} failed")
    for choice in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"):
        choice.unlink()
