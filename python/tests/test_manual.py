"""The program on the manual's page runs as it stands."""

import re
from pathlib import Path

from support import run_python

PAGE = Path(__file__).parents[2] / "docs/pytorch.md"


def test_where_the_memory_went(tmp_path):
    (source,) = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())
    finished = run_python(tmp_path, source, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert re.search(r"recomputations +[1-9]", finished.stdout) and "15.1" in finished.stdout
    assert (tmp_path / "report.html").stat().st_size > 0 and (tmp_path / "step.jsonl").stat().st_size > 0
