"""Writes a benchmark's tables, and checks its targets."""

import argparse
import os
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from runners import Remat, card_name


def parser_of_parts(description: str | None, parts: Collection[str], out: Path) -> argparse.ArgumentParser:
    """The flags of the benchmarks that run published_step.py."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="shrink the large models, to try the benchmark itself")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="a longer PyTorch run is killed")
    parser.add_argument("--out", type=Path, default=out, help="for results.md and any charts")
    return parser


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.card = card_name()
        self.targets: list[tuple[str, str, str, str]] = []
        self.all_met = True
        self.report = folder / "results.md"
        self.report.write_text("")
        self.write(f"# remat and PyTorch on {self.card}")

    def write(self, line: str) -> None:
        print(line, flush=True)
        with self.report.open("a") as file:
            file.write(line + "\n")

    def table(self, title: str, *columns: str) -> None:
        self.write(f"\n## {title}\n")
        self.row(*columns)
        self.row("---", *["---:"] * (len(columns) - 1))

    def row(self, *cells: object) -> None:
        texts = (f"{cell:,.{0 if cell >= 200 else 1}f}" if isinstance(cell, float) else str(cell) for cell in cells)
        self.write("| " + " | ".join(texts) + " |")

    def report_targets(self, part: str) -> None:
        if self.targets:
            self.table(f"Targets: {part}", "case", "target", "measured", "")
        for target in self.targets:
            self.row(*target)
            self.all_met = self.all_met and target[-1] == "met"
        self.targets.clear()

    def at_most(self, case: str, measured: float, limit: float) -> None:
        self.targets.append((case, f"at most {limit:g}", f"{measured:.3f}", "met" if measured <= limit else "MISSED"))

    def at_least(self, case: str, measured: float, limit: float) -> None:
        self.targets.append((case, f"at least {limit:g}", f"{measured:.2f}", "met" if measured >= limit else "MISSED"))


Comparison = TypeVar("Comparison", bound=Results)


def run_parts(
    description: str,
    make: Callable[[Remat, Path], Comparison],
    parts: dict[str, Callable[[Comparison], None]],
    out: str,
) -> int:
    """Runs the parts that the command line names, with fresh caches. The exit code says whether all targets are met."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the folder of bench_step")
    parser.add_argument("--out", type=Path, default=Path(out), help="for results.md and any charts")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as caches:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", caches)
        comparison = make(Remat(arguments.bin, Path(caches) / "plans.jsonl"), arguments.out)
        for part in arguments.parts:
            parts[part](comparison)
            comparison.report_targets(part)
    return 0 if comparison.all_met else 1
