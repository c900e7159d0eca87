"""The loop that times every job under PyTorch."""

import time
from collections.abc import Callable

import torch


def mean_ms(step: Callable[[], object], count: int, device: str) -> float:
    """The host may run ahead of the GPU from one step to the next, as it does in training."""
    start = time.perf_counter()
    for _ in range(count):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / count
