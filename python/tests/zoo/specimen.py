"""What the builders of all three libraries take and give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Size:
    layers: int
    batch: int
    tokens: int
    pixels: int


@dataclass
class Specimen:
    """A model and one batch, on the CPU."""

    model: Any
    inputs: dict[str, Any]
    # None if the model has no checkpointing of its own.
    use_checkpoints: Callable[[], None] | None
