"""The most memory that a function takes, by PyTorch's own count."""

import gc
import itertools

import torch

BLOCK_BYTES = 256


def _on_the_cpu(function):
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = function()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    blocks = (-(-change // BLOCK_BYTES) if change > 0 else change // BLOCK_BYTES for change in changes)
    return result, BLOCK_BYTES * max(itertools.accumulate(blocks))


def _on_a_gpu(function, device):
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    result = function()
    return result, torch.cuda.max_memory_allocated(device) - before


def with_peak(function, device):
    """Its result, and its peak above what the device held before."""
    gc.collect()
    return _on_the_cpu(function) if device == "cpu" else _on_a_gpu(function, device)
