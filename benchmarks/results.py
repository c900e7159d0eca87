"""Writes a benchmark's tables, and checks its targets."""

from pathlib import Path

from runners import card_name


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
