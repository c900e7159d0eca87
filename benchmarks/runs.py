"""What a benchmark asks of published_step.py. It does not import PyTorch, so the drivers start at once."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

Figures = dict[str, float]
OUT_OF_MEMORY = "out of memory"
FORECAST = "slowdown_in_"
# Of remat's statistics, those that are reported for one step.
COUNTS = ["planned_ops", "recomputations", "compute_ns", "recompute_ns", "move_ns", "stall_ns"]
COUNTS += ["moved_bytes", "offloaded_bytes", "reloaded_bytes", "updated_on_host_bytes"]


def counts_per_step(stats: dict[str, Any], steps: int) -> Figures:
    """From remat's statistics as JSON, which both front ends write alike."""
    return {name: stats[name] / steps for name in COUNTS} | {"ops": sum(op["runs"] for op in stats["ops"]) / steps}


@dataclass(frozen=True)
class Job:
    """A model and its optimizer. Consecutive runs of one job in one process share them."""

    model: str
    shape: dict[str, int] = field(default_factory=dict)
    device: str = "cuda"
    compiled: bool = False
    adamw_8bit: bool = False
    # With Liger's kernels, on a GPU.
    liger: bool = False
    # With the parameters and the optimizer on the CPU.
    fsdp: bool = False
    # For inference, with the weights on the CPU, by accelerate or diffusers.
    offloaded: bool = False


@dataclass(frozen=True)
class Budget:
    # None is the whole device.
    size: int | str | None = None
    host: int | str | None = None
    # It is set only once the model is on the device.
    is_late: bool = False
    fuses: bool = True


@dataclass(frozen=True)
class Schedule:
    warm_up: int = 3
    # Under a budget, the waits for the plans that a longer run would get on its way. A sample's steps follow each,
    # or one step if it is timed by laps.
    waits: int = 3
    samples: int = 3
    steps_per_sample: int = 2
    varies_lengths: bool = False
    # Of the job's length, if it does not vary.
    length_share: float = 1
    # Their gradients are summed before the optimizer's step.
    batches_per_step: int = 1
    # A sample takes one step more, and is timed from its first loss to its last. See timing.Laps.
    is_timed_by_laps: bool = False


@dataclass(frozen=True)
class Run:
    job: Job
    schedule: Schedule = Schedule()
    budget: Budget | None = None
    checkpoints: bool = False
    # One more step is profiled. Each row of its forecast becomes a figure, named by FORECAST and its budget in bytes.
    forecasts: bool = False

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "Run":
        parts = {"job": Job, "schedule": Schedule, "budget": Budget}
        values: dict[str, Any] = json.loads(text)
        return Run(**values | {name: kind(**values[name]) for name, kind in parts.items() if values.get(name)})
