"""A line for each architecture, and the closing count."""

import textwrap

from zoo.findings import Failure, NotInLibrary

MIB = 1 << 20


def _line(name, plain="", checkpointing="", recomputations="", result=""):
    print(f"{name:32} {plain:>11} {checkpointing:>19} {recomputations:>14}  {result}", flush=True)


class Report:
    def __init__(self, is_verbose):
        self.is_verbose = is_verbose
        self.passed, self.failed, self.without_checkpointing, self.broken, self.missing = [], [], [], [], []
        _line("architecture", "plain (MiB)", "checkpointing (MiB)", "recomputations", "result")

    def _describe(self, faults):
        return "; ".join(fault if self.is_verbose else textwrap.shorten(fault, 200) for fault in faults)

    def add_without_baseline(self, name, reason):
        if isinstance(reason, NotInLibrary):
            self.missing.append(name)
            _line(name, result="not in the installed library")
        else:
            self.broken.append(name)
            _line(name, result=f"FAILS WITHOUT REMAT: {self._describe([str(reason)])}")

    def add(self, name, baseline, verdict):
        recomputations, faults = (
            (None, [str(verdict)]) if isinstance(verdict, Failure) else (verdict.recomputations, verdict.faults)
        )
        (self.failed if faults else self.passed).append(name)
        plain, checkpointing = baseline.deep[0].peak_bytes, baseline.deep[0].checkpointing_peak_bytes
        if checkpointing is None:
            self.without_checkpointing.append(name)
        result = f"FAILS {self._describe(faults)}" if faults else "passes"
        _line(
            name,
            f"{plain / MIB:.2f}",
            "has none" if checkpointing is None else f"{checkpointing / MIB:.2f}",
            "" if recomputations is None else recomputations,
            f"{result} ({baseline.note})" if baseline.note else result,
        )

    def close(self):
        """Returns whether all is well."""
        apart = set(self.without_checkpointing)
        passed, failed = (len(set(names) - apart) for names in (self.passed, self.failed))
        print(f"\n{passed} of {passed + failed} architectures keep their bits and fit their checkpointing's peak.")
        if apart:
            count = f"{len(apart.intersection(self.passed))} of {len(apart)}"
            print(f"{count} with no checkpointing keep their bits and fit plain PyTorch's peak.")
        for title, names in {
            "With no checkpointing": self.without_checkpointing,
            "Not in the installed libraries, and not counted": self.missing,
            "Failed without remat, and not counted": self.broken,
            "Failed": self.failed,
        }.items():
            if names:
                print(f"{title} ({len(names)}): {', '.join(names)}")
        return bool(self.passed) and not self.failed and not self.broken
