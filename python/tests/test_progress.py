"""What remat says while it works, and what it does about the model's own checkpointing."""

import logging
import re
from collections import Counter

import pytest
import torch
import torch.utils.checkpoint
from support import run_python

import remat
from remat import _progress

ON_THE_CPU = ["-m", "remat", "--device", "cpu"]

TRAINING = """
    import logging, torch, remat
    logging.basicConfig(level=logging.INFO)
    remat._progress.SHORTEST_WINDOW_S = 0
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(8)))
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(10):
        model(torch.randn(4096, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        remat._C.wait_for_plan("cpu")
"""

CHECKPOINTED = """
    import sys, torch
    from torch.utils.checkpoint import checkpoint
    calls = []
    def block(x):
        calls.append(1)
        return x.sin().cos()
    x = torch.full([4], 0.5, requires_grad=True)
    for _ in range(2):
        checkpoint(block, x, use_reentrant=sys.argv[1] == "True").sum().backward()
    print(len(calls), x.grad[0].item())
"""


@pytest.mark.parametrize("update", ["optimizer.step()", "torch.compile(optimizer.step, backend='eager')()"])
def test_each_line_comes_once(tmp_path, update):
    source = TRAINING.replace("optimizer.step()", update)
    lines = run_python(tmp_path, source, *ON_THE_CPU, "--budget", "12MiB").stderr.splitlines()
    assert lines[0] == "remat: cpu has a budget of 12.00 MiB, and no host budget"
    assert [sum(words in line for line in lines) for words in ("eviction has begun", "plan has taken over")] == [1, 1]


def test_a_program_that_resets_the_statistics_is_told_the_truth(tmp_path):
    source = TRAINING + "        remat.reset_stats()\n"
    stderr = run_python(tmp_path, source, *ON_THE_CPU, "--budget", "12MiB").stderr
    assert float(re.search(r"Steps take ([\d.]+) times", stderr)[1]) > 1


def test_a_program_that_does_not_train_is_told_too(tmp_path):
    source = """
        import torch, remat
        remat._progress.SHORTEST_WINDOW_S = 0
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(16)))
        with torch.no_grad():
            for step in range(4):
                model(torch.ones(1, 512))
    """
    stderr = run_python(tmp_path, source, *ON_THE_CPU, "--budget", "8MiB", "--host-budget", "32MiB").stderr
    assert stderr.count("eviction has begun") == 1


def test_with_room_to_spare_only_the_budgets_are_said(tmp_path):
    finished = run_python(tmp_path, TRAINING, *ON_THE_CPU, "--budget", "1GiB", "--host-budget", "2MiB")
    assert finished.stderr == "remat: cpu has a budget of 1.00 GiB, and a host budget of 2.00 MiB\n"


def test_quiet(tmp_path):
    finished = run_python(tmp_path, TRAINING, *ON_THE_CPU, "--budget", "12MiB", "--quiet")
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.parametrize(("counter", "cause"), [("recompute_ns", "recomputing"), ("stall_ns", "waiting for copies")])
def test_steps_that_stay_slow_get_a_warning_with_its_cause(monkeypatch, caplog, counter, cause):
    monkeypatch.setattr(_progress, "_said", set())
    watcher = _progress.Watcher()
    with caplog.at_level(logging.WARNING, "remat"):
        for lost_ns in (900, 50, 900):
            watcher.judge(Counter({"compute_ns": 100, "move_ns": 10, counter: lost_ns}))
        assert not caplog.messages
        for _ in range(2):
            watcher.judge(Counter({"compute_ns": 100, "move_ns": 10, counter: 190}))
    (message,) = caplog.messages
    assert "3.0 times" in message and cause in message


@pytest.mark.parametrize("is_reentrant", ["True", "False"])
def test_the_models_own_checkpointing_is_noticed_or_skipped(tmp_path, is_reentrant):
    kept, skipped = (
        run_python(tmp_path, CHECKPOINTED, *ON_THE_CPU, *flags, after=[is_reentrant])
        for flags in ([], ["--no-checkpointing"])
    )
    calls, gradient = kept.stdout.split()
    assert calls == "4" and kept.stderr.count("--no-checkpointing") == 1
    assert skipped.stdout.split() == ["2", gradient] and "checkpointing" not in skipped.stderr


def test_a_subclass_of_the_checkpoint_function_stays_its_own():
    class Doubling(torch.utils.checkpoint.CheckpointFunction):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    with remat.budget("1MiB", device="cpu"):
        x = torch.ones(4, requires_grad=True)
        Doubling.apply(x).sum().backward()
        assert x.grad.tolist() == [2] * 4
