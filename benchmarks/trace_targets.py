#!/usr/bin/env python3
"""Replays benchmarks/traces at each budget in targets.csv, checks each schedule, and prints a table.

With --cliffs, it sweeps each trace in steps of 1% instead, and shows each budget on the standard error as it ends.
With --host, it sets each budget beside the same with a host budget, at the traces' op times and at longer ones.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import check_schedule

TRACES = Path(__file__).with_name("traces")
PLANNING_LIMIT_S = 10
DTR_TOLERANCE = 1.05
CLIFF_TOLERANCE = 1.02
HOST_BYTES = 64 * 2**30
LINK_GB_PER_S = 25
SLOW_CARD = 6


def replay(program: Path, row: dict[str, str], policy: str, host: int = 0, longer: int = 1) -> tuple[float, float]:
    """The third step's slowdown by check_schedule.py, infinite if memory ran out, and the seconds of planning."""
    events = check_schedule.read(TRACES / f"{row['trace']}.jsonl")
    events = [event | {"ns": event["ns"] * longer} if "ns" in event else event for event in events]
    with tempfile.TemporaryDirectory() as folder:
        trace, schedule = Path(folder, "trace"), Path(folder, "schedule")
        trace.write_text("\n".join(map(json.dumps, events)))
        flags = ["--budget", row["budget_bytes"], "--policy", policy, "--steps", "3", "--schedule", str(schedule)]
        if host:
            flags += ["--host-budget", str(host), "--link", str(LINK_GB_PER_S)]
        done = subprocess.run([str(program), str(trace), *flags], capture_output=True, text=True)
        if done.returncode != 0:
            return float("inf"), 0
        steps = check_schedule.read(schedule)
    slowdown = check_schedule.slowdown(events, steps, int(row["budget_bytes"]), host, LINK_GB_PER_S)
    return slowdown, sum(map(float, re.findall(r"after ([\d.]+) s of planning", done.stdout)))


def rows_of(traces: list[Path]) -> list[dict[str, str]]:
    with open(TRACES / "targets.csv", newline="") as file:
        return [row for row in csv.DictReader(file) if TRACES / f"{row['trace']}.jsonl" in traces]


def check_host(program: Path, traces: list[Path], jobs: int) -> bool:
    def slowdowns(row: dict[str, str]) -> list[tuple[float, ...]]:
        return [
            tuple(replay(program, row, "auto", host, longer)[0] for host in (0, HOST_BYTES))
            for longer in (1, SLOW_CARD)
        ]

    rows = rows_of(traces)
    print(f"| trace | budget | no host | with it | ops {SLOW_CARD} times as long, no host | with it |")
    print("| --- |" + " ---: |" * 5)
    all_met = True
    with ThreadPoolExecutor(jobs) as pool:
        for row, pairs in zip(rows, pool.map(slowdowns, rows), strict=True):
            all_met = all_met and all(with_it <= without for without, with_it in pairs)
            cells = [f"{without:.3f} | {with_it:.3f}{' (missed)' * (with_it > without)}" for without, with_it in pairs]
            print(f"| {row['trace']} | {float(row['fraction']):.0%} | {' | '.join(cells)} |", flush=True)
    return all_met


def check_targets(program: Path, traces: list[Path], jobs: int) -> bool:
    rows = rows_of(traces)
    print("| trace | budget | published DTR | `dtr` | target | `auto` | lower bound | planning (s) |")
    print("| --- |" + " ---: |" * 7)
    all_met = True
    with ThreadPoolExecutor(jobs) as pool:
        results = pool.map(lambda row: (replay(program, row, "dtr")[0], *replay(program, row, "auto")), rows)
        for row, (dtr, auto, seconds) in zip(rows, results, strict=True):
            dtr_limit = (
                sys.float_info.max if row["published_dtr"] == "fails" else float(row["published_dtr"]) * DTR_TOLERANCE
            )
            met = [dtr <= dtr_limit, auto <= float(row["target"]), seconds <= PLANNING_LIMIT_S]
            marks = ["" if each else " (missed)" for each in met]
            all_met = all_met and all(met)
            print(
                f"| {row['trace']} | {float(row['fraction']):.0%} | {row['published_dtr']} | {dtr:.3f}{marks[0]} "
                f"| {row['target']} | {auto:.3f}{marks[1]} | {row['lower_bound']} | {seconds:.1f}{marks[2]} |",
                flush=True,
            )
    return all_met


def sweep(program: Path, trace: Path) -> dict[int, float]:
    """The slowdown at each percent of the peak that works."""
    command = [str(program), str(trace), "--sweep", "--sweep-step", "1"]
    slowdowns = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or []:
            print(line, end="", file=sys.stderr, flush=True)
            if row := re.fullmatch(r" *(\d+)% +\d+ +([\d.]+)\n", line):
                slowdowns[int(row[1])] = float(row[2])
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return slowdowns


def check_cliffs(program: Path, traces: list[Path]) -> bool:
    print("| trace | lowest budget that works | slowdown there | worst rise with more memory | failures above it |")
    print("| --- |" + " ---: |" * 4)
    all_met = True
    for trace in traces:
        slowdowns = sweep(program, trace)
        lowest = min(slowdowns)
        failures = 101 - lowest - len(slowdowns)
        rise, at = max(
            (slowdowns[more] / slowdowns[less], more) for less in slowdowns for more in slowdowns if more >= less
        )
        all_met = all_met and failures == 0 and rise <= CLIFF_TOLERANCE
        worst = f"{rise - 1:.1%}" + (f" at {at}%" if rise > 1 else "")
        print(f"| {trace.stem} | {lowest}% | {slowdowns[lowest]:.2f} | {worst} | {failures} |", flush=True)
    return all_met


def trace_path(text: str) -> Path:
    for path in (TRACES / f"{text}.jsonl", Path(text)):
        if path.is_file():
            return path
    raise argparse.ArgumentTypeError(f"{text} is neither a file nor the name of a trace in {TRACES}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the folder of remat-replay")
    parser.add_argument("--jobs", type=int, default=1, help="replays at once")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--cliffs", action="store_true")
    mode.add_argument("--host", action="store_true")
    parser.add_argument("traces", nargs="*", type=trace_path, help="names, such as unet; with --cliffs, files too")
    arguments = parser.parse_args()
    program = arguments.bin / "remat-replay"
    traces = arguments.traces or sorted(TRACES.glob("*.jsonl"))
    if not arguments.cliffs and any(trace.parent != TRACES for trace in traces):
        parser.error("a trace is given by its name, unless with --cliffs")
    check = check_host if arguments.host else check_targets
    met = check_cliffs(program, traces) if arguments.cliffs else check(program, traces, arguments.jobs)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
