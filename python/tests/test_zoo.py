"""A varied handful of the zoo, and that it notices faults. `python python/tests/zoo` runs all of it."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from zoo import baseline, rules
from zoo.catalogue import ARCHITECTURES
from zoo.findings import Failure, NotInLibrary
from zoo.workers import Workers

HANDFUL = "gemma2 t5 gpt_oss jamba qwen2_vl whisper wav2vec2 resnet50 UNet2DConditionModel FluxTransformer2DModel"


def test_a_handful(device):
    pytest.importorskip("diffusers")
    names = HANDFUL.split()
    flags = ["--device", device.removesuffix(":0"), "--jobs", "1", "--only", *names, "albert"]
    finished = subprocess.run([sys.executable, Path(__file__).with_name("zoo"), *flags], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert f"\n{len(names)} of {len(names)} architectures" in finished.stdout
    assert "With no checkpointing (1): albert" in finished.stdout


def test_other_bits_and_too_small_a_budget_are_faults():
    llama = ARCHITECTURES["llama"]
    plain = baseline.measure(llama, "cpu")
    (deep,) = plain.deep
    assert deep.checkpointing_peak_bytes < deep.peak_bytes / 2
    impossible = replace(
        plain,
        deep=[replace(deep, checkpointing_peak_bytes=deep.checkpointing_peak_bytes // 4)],
        shallow=replace(plain.shallow, digests=plain.shallow.digests | {"gradients": deep.digests["gradients"]}),
    )
    bits, bits_in_parts, memory = rules.check(llama, "cpu", impossible).faults
    assert "other bits in the gradients" in bits and "out of memory" in memory
    assert bits_in_parts == "in parts: other bits in the gradients"


def test_an_architecture_that_the_library_lacks():
    with pytest.raises(NotInLibrary):
        baseline.measure(replace(ARCHITECTURES["llama"], name="not_yet_published"), "cpu")


def test_a_dead_worker_costs_only_its_task():
    with Workers(1, timeout_s=300) as workers:
        (lost,) = workers.map("os", "_exit", [(7,)])
        assert isinstance(lost, Failure) and "status 7" in str(lost)
        assert list(workers.map("operator", "add", [(1, 2), (3, 4)])) == [3, 7]
