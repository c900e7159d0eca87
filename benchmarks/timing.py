"""The loop that times every job under PyTorch."""

import time
from collections.abc import Callable
from typing import Any

import torch


def mean_ms(step: Callable[[], object], count: int, device: str) -> float:
    """The host may run ahead of the GPU from one step to the next, as it does in training."""
    start = time.perf_counter()
    for _ in range(count):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / count


class Laps:
    """Times steps whose work overlaps, from a point in one step to the same point in a later one, with no waiting.

    An optimizer's step may finish during the next forward pass. A loss depends on all weights, so between the losses of
    two steps lies exactly one whole update, wherever and whenever it runs.
    """

    def __init__(self, device: str) -> None:
        self.device = device
        self.marks: list[Any] = []

    def mark(self) -> None:
        if self.device == "cuda":
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(time.perf_counter())

    def mean_ms(self) -> float:
        """The device must have passed the last mark."""
        first, last = self.marks[0], self.marks[-1]
        total_ms = first.elapsed_time(last) if self.device == "cuda" else 1000 * (last - first)
        return float(total_ms) / (len(self.marks) - 1)
