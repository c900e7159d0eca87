"""What plain PyTorch gives and takes. The process must never have had a budget."""

from dataclasses import replace
from functools import partial

from support import deterministic_algorithms

from zoo.findings import Baseline, Reference
from zoo.peaks import with_peak
from zoo.step import RESULTS, SHALLOW, NoCheckpointing, deep, train


def _common(digests, others):
    return {name: digest for name, digest in digests.items() if others.get(name) == digest}


def _references(architecture, device, is_deterministic):
    """For the deep model and for the shallow one."""
    step = partial(train, architecture, deep(device), device)
    with deterministic_algorithms(is_deterministic):
        shallow = _common(*(train(architecture, SHALLOW, device) for _ in range(2)))
        first = step()  # It also makes the libraries' lasting workspaces.
        second, peak = with_peak(step, device)
        try:
            _, checkpointing_peak = with_peak(partial(step, checkpoints=True), device)
        except NoCheckpointing:
            checkpointing_peak = None
    repeated = _common(first, second)
    return Reference(is_deterministic, repeated, peak, checkpointing_peak), Reference(is_deterministic, shallow)


def _without_gradients(reference):
    return replace(reference, digests={name: each for name, each in reference.digests.items() if name != "gradients"})


def _with_atomics(architecture, device, usual, shallow):
    """Their sums may repeat twice by luck. So a result counts only if the deterministic algorithms give it too."""
    try:
        strict, shallow = _references(architecture, device, is_deterministic=True)
    except RuntimeError as error:
        if "deterministic" not in str(error):
            raise
        return [_without_gradients(usual)], _without_gradients(shallow)  # Such ops are nearly all backward ones.
    return [replace(usual, digests=_common(usual.digests, strict.digests)), strict], shallow


def measure(architecture, device):
    usual, shallow = _references(architecture, device, is_deterministic=False)
    references = [usual]
    if device != "cpu":
        references, shallow = _with_atomics(architecture, device, usual, shallow)
    if varying := [name for name in RESULTS if name not in references[-1].digests or name not in shallow.digests]:
        return Baseline(references, shallow, f"not compared, since plain PyTorch varies: {', '.join(varying)}")
    if varying := [name for name in RESULTS if name not in references[0].digests]:
        return Baseline(references, shallow, f"compared under deterministic algorithms: {', '.join(varying)}")
    return Baseline(references, shallow, "")
