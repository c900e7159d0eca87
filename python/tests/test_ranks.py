"""DistributedDataParallel and FSDP2 under torchrun: on gloo, and on NCCL with both ranks on one card."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from support import MIB, assert_identical

PROGRAM = Path(__file__).with_name("parallel_training.py")


def test_two_ranks_train_to_the_same_bits(device, tmp_path):
    # Neither holds a whole step. On a GPU, about half goes to cuBLAS's workspaces.
    budget = (12 if device == "cpu" else 160) * MIB
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    for name, launcher in {
        "plain": [],
        "budgeted": ["-m", "remat", f"--device={device}", f"--budget={budget}"],
    }.items():
        (tmp_path / name).mkdir()
        command = [*torchrun, f"--master-port={port}", *launcher, PROGRAM, device, tmp_path / name]
        finished = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
        assert finished.returncode == 0, finished.stderr

    for rank in range(2):
        plain, budgeted = (torch.load(tmp_path / name / f"{rank}.pt") for name in ("plain", "budgeted"))
        for part in ("scattered", "offloaded"):
            assert_identical(budgeted[part], plain[part])
        for way in ("replicated", "sharded"):
            assert_identical(budgeted[way]["weights"], plain[way]["weights"])
            stats = json.loads(budgeted[way]["stats"])
            assert stats["recomputations"] > 0 and stats["peak_bytes"] <= budget
