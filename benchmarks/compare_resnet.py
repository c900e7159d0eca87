#!/usr/bin/env python3
"""Times ResNet-50's training step in remat and in PyTorch eager, one after the other on one GPU, and prints a table.

The GPU must be otherwise idle: the driver's count is that of the whole card.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

MIB = 2**20


def query_card(field: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def measure(command: list[str]) -> tuple[dict[str, Any], int]:
    """The JSON that the command prints, and the most MiB that the driver counted for it."""
    idle = highest = int(query_card("memory.used"))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while True:
            try:
                output, _ = process.communicate(timeout=0.1)
                break
            except subprocess.TimeoutExpired:
                highest = max(highest, int(query_card("memory.used")))
    if process.returncode != 0:
        sys.exit(f"failed: {' '.join(command)}")
    return json.loads(output), highest - idle


def print_row(name: str, step_ms: float, kernel_ms: float, peak_bytes: int, driver_mib: int) -> None:
    print(f"| {name} | {step_ms:.1f} | {kernel_ms:.1f} | {peak_bytes / MIB:,.0f} | {driver_mib:,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the folder of bench_resnet_step")
    parser.add_argument("--batch", default="256")
    parser.add_argument("--budget", default="3500MiB")
    arguments = parser.parse_args()

    print(f"ResNet-50, batch {arguments.batch}, 224 px, bf16, on {query_card('name')}\n")
    print("| run | step (ms) | kernels (ms) | peak (MiB) | driver's count (MiB) |\n| --- | ---: | ---: | ---: | ---: |")
    peer, driver = measure(
        [sys.executable, str(Path(__file__).with_name("pytorch_step.py")), "--batch", arguments.batch]
    )
    print_row(f"PyTorch {peer['version']} eager", peer["step_ms"], peer["kernel_ms"], peer["peak_bytes"], driver)
    for name, flags in {
        "`cuda`": ["--device", "cuda"],
        "`cuda+remat`, no budget": [],
        f"`cuda+remat` in {arguments.budget}": ["--budget", arguments.budget],
    }.items():
        ours, driver = measure([str(arguments.bin / "bench_resnet_step"), "--batch", arguments.batch, *flags])
        stats = ours["stats"]
        kernel_ms = (stats["compute_ns"] + stats["recompute_ns"]) / 1e6 / ours["timed_steps"]
        print_row(name, ours["step_ms"], kernel_ms, stats["peak_bytes"], driver)


if __name__ == "__main__":
    main()
