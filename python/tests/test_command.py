"""python -m remat, and the package as it is installed."""

import subprocess
import sys

import pytest
from support import run_python

ON_THE_CPU = ["-m", "remat", "--device", "cpu"]


def test_the_program_runs_as_it_would_alone(tmp_path):
    (tmp_path / "beside.py").write_text("VALUE = 5")
    source = """
        import sys, torch, beside
        tensors = [torch.full([1 << 18], 1.0 * i) for i in range(20)]
        print(__name__, beside.VALUE, sys.argv[1:], sum(tensor[0].item() for tensor in tensors))
        sys.exit(3)
    """
    own = ["--", "--budget", "its own", "-m"]
    finished = run_python(tmp_path, source, *ON_THE_CPU, "--budget", "4MiB", "--stats", after=own)
    assert (finished.returncode, finished.stdout) == (3, f"__main__ 5 {own} 190.0\n")
    assert "4.00 MiB" in finished.stderr and "full" in finished.stderr


def test_a_module_as_the_program(tmp_path):
    (tmp_path / "trainer.py").write_text("import sys, remat; print(sys.argv[1:], remat.stats().budget_bytes)")
    command = [sys.executable, *ON_THE_CPU, "--budget=1GB", "-m", "trainer", "--fast"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "['--fast'] 1000000000\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["--budget", "20", __file__], 'did you mean "20GiB"'), (["nowhere.py"], "no file nowhere.py")],
)
def test_mistakes(arguments, complaint):
    finished = subprocess.run([sys.executable, *ON_THE_CPU, *arguments], capture_output=True, text=True)
    assert finished.returncode == 2 and complaint in finished.stderr and "Traceback" not in finished.stderr


def test_another_pytorch_is_refused(tmp_path):
    finished = run_python(tmp_path, "import torch; torch.__version__ = '3.1.4'; import remat")
    assert "this is 3.1.4" in finished.stderr and "pip install --no-build-isolation" in finished.stderr
