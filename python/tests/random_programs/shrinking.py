"""Drops statements from a failing program for as long as it fails in the same way.

What is left is a lead, to be read with care: without some statement, other tensors may share memory.
"""

import collections

from random_programs.generator import generate
from random_programs.plain import PlainRun, run_plainly


class _PartChecker:
    """Checks the statements at these positions. With None it only counts the statements."""

    def __init__(self, checker, positions):
        self.checker, self.positions = checker, positions

    def prepare(self):
        self.checker.prepare()

    def __call__(self, seed, announce):
        with PlainRun(self.checker.device) as whole:
            generate(whole, seed, self.checker.left_out)
        if self.positions is None:
            return {"statements": len(whole.statements)}
        part = [whole.statements[position] for position in self.positions]
        if any(needed not in self.positions for statement in part for needed in statement.needs):
            return {}
        return self.checker.check(run_plainly(part, whole.device), seed, announce)


def shrink(checker, failure, run):
    """`run(checker, counts)` checks the seed in a worker, and returns its Failure or None."""
    counts = collections.Counter()
    run(_PartChecker(checker, None), counts)
    kept = list(range(counts["statements"]))
    for position in reversed(range(len(kept))):
        fewer = [each for each in kept if each != position]
        found = run(_PartChecker(checker, fewer), counts)
        if found is not None and found.summary == failure.summary:
            kept, failure = fewer, found
    return failure
