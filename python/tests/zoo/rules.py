"""Under remat, a step gives plain PyTorch's bits, and needs no more memory than with the model's checkpointing."""

import gc
from functools import partial

from support import bytes_before_any_tensor, deferring, deterministic_algorithms, stressed

import remat
from zoo.findings import Verdict
from zoo.step import SHALLOW, deep, train


def _within(device, room):
    return remat.budget(bytes_before_any_tensor(device) + room, device=device)


def _run(step, reference, make_budget, device, fuses):
    """Returns the count of recomputations, and what went wrong."""
    gc.collect()
    with deterministic_algorithms(reference.is_deterministic), make_budget():
        remat._C.fuse_from(device, 1 if fuses else None)
        try:
            digests = step()
        except remat.OutOfMemory as error:
            return None, [f"out of memory: {error}"]
        stats = remat.stats(device)
    faults = [f"other bits in the {name}" for name, digest in reference.digests.items() if digests[name] != digest]
    if stats.peak_bytes > stats.budget_bytes:
        faults.append(f"a peak of {stats.peak_bytes} bytes in a budget of {stats.budget_bytes}")
    return stats.recomputations, faults


def check(architecture, device, baseline, fuses=False):
    """A model with no checkpointing of its own gets plain PyTorch's peak."""
    # This run comes first, so that what the libraries allocate as they are imported is not in the tight budget.
    step = partial(train, architecture, SHALLOW, device)
    count, found = _run(step, baseline.shallow, partial(stressed, device), device, fuses)
    if count == 0:
        found.append("nothing was recomputed")
    faults = [f"with every result evicted: {fault}" for fault in found]
    _, found = _run(step, baseline.shallow, partial(deferring, device, 2048), device, fuses)
    faults += [f"in parts: {fault}" for fault in found]

    counts = []
    for reference in baseline.deep:
        room = reference.checkpointing_peak_bytes or reference.peak_bytes
        step = partial(train, architecture, deep(device), device)
        count, found = _run(step, reference, partial(_within, device, room), device, fuses)
        counts.append(count)
        where = "in the budget" + ", with deterministic algorithms" * reference.is_deterministic
        faults += [f"{where}: {fault}" for fault in found]
    return Verdict(counts[0], faults)
