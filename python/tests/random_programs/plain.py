"""A program's run without a budget: what it reads, and its peak as PyTorch itself accounts for it."""

import itertools

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from random_programs.interpreter import Interpreter

ALIGNMENT = 256

# The legacy profiler starts in microseconds, and prints nothing.
_MEMORY_EVENTS = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())


def _aligned(change):
    size = -(-abs(change) // ALIGNMENT) * ALIGNMENT
    return size if change > 0 else -size


def _cuda_account():
    stats = torch.cuda.memory_stats_as_nested_dict()
    return stats["allocated_bytes"]["all"], stats["allocation"]["all"]["allocated"]


class PlainRun(Interpreter):
    def __init__(self, device):
        super().__init__(device, is_plain=True)
        self.device = device
        self.statements = []
        self.reads = []
        self.peak_bytes = 0
        self.allocations = 0
        self._held_bytes = 0
        self._largest_block = 0

    def append(self, statement):
        self.statements.append(statement)
        measure = self._measure_on_cpu if self.device == "cpu" else self._measure_on_cuda
        rise, allocated, change = measure(lambda: self.reads.append(self.execute(statement)))
        # Threads may take turns in any order, so all that they allocate may exist at once.
        self.peak_bytes = max(self.peak_bytes, self._held_bytes + (allocated if statement.has_threads else rise))
        self._held_bytes += change

    def __exit__(self, *error):
        # The profiler would go on remembering the size of a block that is freed behind its back.
        torch.autograd._enable_profiler_legacy(_MEMORY_EVENTS)
        super().__exit__(*error)
        torch.autograd._disable_profiler_legacy()

    def bytes_that_must_do(self):
        """The peak, and the holes between blocks that cannot move.

        Each such block splits the free space once more. Packing the other blocks into a piece leaves less than the
        largest of them unused.
        """
        return self.peak_bytes + sum(statement.pins for statement in self.statements) * self._largest_block

    def _measure_on_cpu(self, action):
        torch.autograd._enable_profiler_legacy(_MEMORY_EVENTS)
        try:
            action()
        finally:
            events = itertools.chain(*torch.autograd._disable_profiler_legacy())
        changes = [_aligned(event.cpu_memory_usage()) for event in events if event.kind() == "memory_alloc"]
        blocks = [change for change in changes if change > 0]
        self.allocations += len(blocks)
        self._largest_block = max([self._largest_block, *blocks])
        return max(itertools.accumulate(changes, initial=0)), sum(blocks), sum(changes)

    def _measure_on_cuda(self, action):
        torch.cuda.reset_peak_memory_stats()
        before, count_before = _cuda_account()
        action()
        after, count_after = _cuda_account()
        rise = after["peak"] - before["current"]
        self.allocations += count_after - count_before
        self._largest_block = max(self._largest_block, rise)  # The statistics give no single block's size.
        return rise, after["allocated"] - before["allocated"], after["current"] - before["current"]


def run_plainly(statements, device):
    with PlainRun(device) as plain:
        for statement in statements:
            plain.append(statement)
    return plain
