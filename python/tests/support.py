import contextlib
import gc
import subprocess
import sys
import textwrap

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import remat

MIB = 1 << 20


@contextlib.contextmanager
def deferring(device, above):
    """Results with more bytes are deferred, and their readers run in parts, whatever the room."""
    with remat.budget(None, device=device):
        remat._C.defer_above(device, above)
        try:
            yield
        finally:
            remat._C.defer_above(device, None)


@contextlib.contextmanager
def stressed(device, defer_above=None):
    """Every result is evicted as soon as it is made, and freed blocks are filled with NaN."""
    with deferring(device, defer_above):
        remat._C.set_stressed(device, True)
        try:
            yield
        finally:
            remat._C.set_stressed(device, False)


@contextlib.contextmanager
def fusing(device, budget=None):
    """Elementwise ops of any size are fused, even on the CPU."""
    with remat.budget(budget, device=device):
        remat._C.fuse_from(device, 1)
        try:
            yield
        finally:
            remat._C.fuse_from(device, None)


@contextlib.contextmanager
def deterministic_algorithms(enabled=True):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_identical(actual, expected):
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected) > 0
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        else:
            assert ours == theirs


def check_same_bits(program, device, budget=None, room=None):
    """Runs the program plainly, and then under the budget or with every result evicted. Returns the statistics.

    `room` gives the budget as bytes beyond what the device holds after the plain run.
    """

    def run():
        torch.manual_seed(0)
        return program(), torch.rand(4, device=device)  # The generator must end in the same state too.

    expected = run()
    if room is not None:
        gc.collect()
        budget = bytes_before_any_tensor(device) + room
    with stressed(device) if budget is None else remat.budget(budget, device=device):
        assert_identical(run(), expected)
        stats = remat.stats(device)
    assert stats.recomputations > 0 and stats.peak_bytes <= stats.budget_bytes
    return stats


def on_the_host(program, device, room=4 * MIB, host=64 * MIB):
    """Runs the program plainly, and then with a host budget, and `room` bytes on the device."""

    def run():
        torch.manual_seed(0)
        return program()

    expected = run()
    with remat.budget(bytes_before_any_tensor(device) + room, host=host, device=device):
        actual = run()
        stats = remat.stats(device)
    assert_identical(actual, expected)
    assert stats.peak_bytes <= stats.budget_bytes and stats.host_peak_bytes <= stats.host_budget_bytes == host
    assert stats.offloads > 0 and stats.reloaded_bytes > 0
    return stats


def bytes_before_any_tensor(device):
    with remat.budget("1GiB", device=device):
        return remat.stats(device).resident_bytes


def recomputed_ops(stats):
    return {op.name for op in stats.ops if op.recomputations > 0}


def train(model, loss, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses, model.state_dict()


def mlp(device, width=64, depth=3):
    layers = [nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)) for _ in range(depth)]
    return nn.Sequential(*layers).to(device)


def small_llama(device, **changes):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6, "vocab_size": 512}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes | changes)
    return transformers.LlamaForCausalLM(config).to(device)


def run_python(folder, source, *before, after=(), **options):
    script = folder / "program.py"
    script.write_text(textwrap.dedent(source))
    command = [sys.executable, *before, str(script), *after]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
