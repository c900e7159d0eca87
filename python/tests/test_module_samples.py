"""PyTorch's own samples of its modules, with every result evicted."""

import copy
import functools
from dataclasses import dataclass

import pytest
import torch
from sample_tables import Sample, as_operands, check_table, copies_of, gradients, load, seed, tensors_in

# By the module's name, with the reason.
LEFT_OUT_ON = {"cpu": {}, "cuda": {}}


@dataclass(frozen=True)
class Mode:
    is_training: bool
    has_gradients: bool = True
    is_older_than_the_budget: bool = False
    has_host: bool = False


MODES = {
    "train": Mode(True),
    "eval": Mode(False),
    "eval with no gradients": Mode(False, has_gradients=False),
    "train a module older than the budget": Mode(True, is_older_than_the_budget=True),
    "train with weights on the host": Mode(True, has_host=True),
}


def prepare(info, sample, operands, device, mode):
    def construct():
        seed(1)
        # An argument may be a layer or a tensor, which the module would keep and a run would change.
        args, kwargs = copy.deepcopy((sample.constructor_input.args, sample.constructor_input.kwargs))
        return info.module_cls(*args, **kwargs).to(device, torch.float32).train(mode.is_training)

    older = construct() if mode.is_older_than_the_budget else None

    def run():
        module = construct() if older is None else older
        sources = None if mode.has_host else []
        args, kwargs = inputs = copies_of(operands, sources)
        with torch.set_grad_enabled(mode.has_gradients):
            results = module(*args, **kwargs)
        parameters = list(module.parameters())
        values = [results, tensors_in(inputs), parameters, list(module.buffers())]
        return values, gradients(results, [inputs, parameters])

    return run


def samples_of(info, device, mode):
    samples = info.module_inputs_func(
        info, device=device, dtype=torch.float32, requires_grad=mode.has_gradients, training=mode.is_training
    )
    has_atomics = device != "cpu" and info.gradcheck_nondet_tol > 0 and mode.has_gradients
    for sample in samples:
        if sample.forward_input is not None:
            operands = as_operands((sample.forward_input.args, sample.forward_input.kwargs), device)
            yield Sample(functools.partial(prepare, info, sample, operands, device, mode), has_atomics)


@pytest.mark.parametrize("title", MODES)
def test_module_samples(device, title):
    mode, left_out = MODES[title], LEFT_OUT_ON[torch.device(device).type]
    table = load("common_modules").module_db
    if device != "cpu" and mode.has_gradients and not mode.is_training:  # cuDNN has no such backward pass
        table = [info for info in table if not issubclass(info.module_cls, torch.nn.RNNBase)]
    entries = [(info.name, samples_of(info, device, mode)) for info in table if info.name not in left_out]
    stats, cases = check_table(f"module_db, {title}", entries, device, mode.has_host)
    assert cases > 100
    assert (stats.offloads if mode.has_host else stats.recomputations) > cases
