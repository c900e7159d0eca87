"""The example fine-tunes a published model, which it downloads, to the same weights with a budget as without."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/pytorch/finetune.py"


def test_finetuning_with_trainer_and_peft(tmp_path):
    def run(name, *before):
        flags = ["--cpu", "--steps", "2", "--batch", "2", "--output", tmp_path / name]
        command = [sys.executable, *before, EXAMPLE, *flags]
        finished = subprocess.run(command, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        return (tmp_path / name / "adapter_model.safetensors").read_bytes(), finished.stderr

    expected, _ = run("plain")
    actual, report = run("budgeted", "-m", "remat", "--device", "cpu", "--budget", "900MiB", "--stats")
    assert actual == expected
    assert re.search(r"recomputations +[1-9]", report)
