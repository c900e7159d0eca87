#!/usr/bin/env python3
"""Times `dtr` and `auto` on a GPU at shares of a ResNet's peak, beside what remat-replay predicts."""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch", default="256")
    parser.add_argument("--percents", type=int, nargs="+", default=[50, 33])
    arguments = parser.parse_args()

    def run(program: str, *flags: str) -> str:
        return subprocess.run(
            [str(arguments.bin / program), *flags], check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    model = ["--model", arguments.model, "--batch", arguments.batch]
    with tempfile.NamedTemporaryFile() as trace:
        free = json.loads(run("bench_step", *model, "--trace", trace.name))
        peak = free["stats"]["peak_bytes"]
        print(f"{arguments.model}, batch {arguments.batch}: {free['step_ms']:.1f} ms in {peak / 2**20:,.0f} MiB\n")
        print("| budget | policy | step (ms) | slowdown | predicted (ms) |\n| ---: | --- | ---: | ---: | ---: |")
        for percent in arguments.percents:
            for policy in ("dtr", "auto"):
                flags = ["--budget", str(peak * percent // 100), "--policy", policy]
                step_ms = json.loads(run("bench_step", *model, *flags))["step_ms"]
                predicted = float(re.findall(r"step 3: ([\d.]+) ms", run("remat-replay", trace.name, *flags))[0])
                slowdown = step_ms / free["step_ms"]
                print(f"| {percent}% | `{policy}` | {step_ms:.1f} | {slowdown:.2f} | {predicted:.1f} |", flush=True)


if __name__ == "__main__":
    main()
