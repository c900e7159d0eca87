"""The command line."""

import argparse
import collections
import contextlib
import functools
import os
import sys
from pathlib import Path

import random_programs
from random_programs.workers import failures


def seed_range(text):
    first, _, end = text.partition(":")
    seeds = range(int(first), int(end) if end else int(first) + 1)
    if not seeds:
        raise ValueError(text)
    return seeds


def make_parser():
    parser = argparse.ArgumentParser(
        "random_programs", description=random_programs.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--seeds", type=seed_range, default=range(1000), metavar="A:B", help="from A to before B, or one seed")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--jobs", type=int, default=1, help="worker processes")
    add("--plants", choices=["none", "some", "all"], default="some", help="which allocations are made to fail")
    add("--leave-out", nargs="+", default=[], metavar="KIND", help="kinds of statement, by their functions' names")
    add("--timeout", type=float, default=120, help="the seconds after which a seed counts as hung")
    add("--most-failures", type=int, default=10, help="stop after so many; 0 for never")
    add("--shrink", action="store_true", help="drop the statements that a failure does not need")
    add("--brief", action="store_true", help="one line for each failure")
    return parser


def main():
    parser = make_parser()
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    # PyTorch reads those when it is imported. Forked workers inherit the imports.
    import torch._dynamo  # noqa: F401

    from random_programs.builder import KINDS
    from random_programs.checker import Checker
    from random_programs.shrinking import shrink

    if unknown := set(options.leave_out) - set(KINDS):
        parser.error(f"there is no kind {', '.join(unknown)}; choose from {', '.join(sorted(KINDS))}")
    checker = Checker("cpu" if on_cpu else "cuda:0", options.plants, options.leave_out)
    rerun = f"python {os.path.relpath(Path(__file__).parent)} --device {options.device} --plants {options.plants}"
    rerun += f" --leave-out {' '.join(options.leave_out)}" * bool(options.leave_out)

    start_method = "fork" if on_cpu else "spawn"

    def run_alone(seed, checker, counts):
        return dict(failures(checker, [seed], counts, 1, options.timeout, start_method)).get(seed)

    counts, seeds_by_summary = collections.Counter(), collections.defaultdict(list)
    found = failures(checker, options.seeds, counts, options.jobs, options.timeout, start_method)
    with contextlib.closing(found):
        for count, (seed, failure) in enumerate(found, 1):
            seeds_by_summary[failure.summary].append(seed)
            print(f"seed {seed}: {failure.summary}")
            if options.shrink:
                failure = shrink(checker, failure, functools.partial(run_alone, seed))
            if not options.brief:
                print(f"\n{failure.details}\n\nTo run it again: {rerun} --seeds {seed}")
                print("If it passes alone, it needs what the engine learned from earlier seeds, or a race.\n")
            sys.stdout.flush()
            if count == options.most_failures:
                break
    for summary, seeds in seeds_by_summary.items():
        print(f"{len(seeds)} failed, with {summary}: {' '.join(map(str, sorted(seeds)[:20]))}")
    print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    return 1 if seeds_by_summary else 0
