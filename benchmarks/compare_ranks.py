#!/usr/bin/env python3
"""Times data parallelism on one idle GPU, beside PyTorch's, and predicts how it would scale to many."""

import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from results import Results, run_parts
from runners import Remat, pytorch_steps

RESNET: dict[str, Any] = {"model": "resnet50", "batch": 256}
LLAMA: dict[str, Any] = {"model": "llama-1b", "batch": 4, "length": 2048, "steps": 2, "warmup": 5, "nohash": True}
# Assumptions: four fifths of the 450 GB/s that an H100's NVLink carries each way, and the delay of one hop of a ring.
LINK_GB_PER_S = 360
HOP_US = 3


def ring_ms(size: int, cards: int) -> float:
    """An all-reduce passes a card's share of the bytes round the ring twice."""
    return 2 * (cards - 1) * (HOP_US / 1e3 + size / cards / LINK_GB_PER_S / 1e6)


def exposed_ms(buckets: list[dict[str, Any]], cards: int) -> float:
    """How long the reductions, one at a time, go on after the last bucket is ready."""
    end = 0.0
    for bucket in buckets:
        end = max(end, bucket["ready_ms"]) + ring_ms(bucket["bytes"], cards)
    return float(end - buckets[-1]["ready_ms"])


class Comparison(Results):
    def __init__(self, remat: Remat, folder: Path) -> None:
        super().__init__(folder)
        self.remat = remat

    def one_rank(self, name: str, workload: dict[str, Any]) -> None:
        pairs = [(self.remat.step(**workload), self.remat.step(**workload, ranks=1)) for _ in range(3)]
        alone, wrapped = (statistics.median(step.ms for step in steps) for steps in zip(*pairs, strict=True))
        buckets = pairs[-1][1].buckets
        self.table(f"{name}, in {len(buckets)} buckets", "cards", "step (ms)", "waiting for the link (us)", "of linear")
        self.row("1, alone", alone, "", "")
        self.row("1, through the wrapper", wrapped, "", f"{alone / wrapped:.1%}")
        self.at_most(f"{name}, one rank through the wrapper, over none", wrapped / alone, 1.02)
        for cards in (8, 64):
            waiting = exposed_ms(buckets, cards)
            share = alone / (wrapped + waiting)
            self.row(f"{cards}, PREDICTED at {LINK_GB_PER_S} GB/s", wrapped + waiting, 1e3 * waiting, f"{share:.1%}")
            self.at_least(f"{name}, predicted for {cards} cards, per cent of linear", 100 * share, 95)

    def resnet(self) -> None:
        self.one_rank("ResNet-50, batch 256", RESNET)

    def llama(self) -> None:
        self.one_rank("Llama 1B, 4 x 2,048 tokens", LLAMA)

    def shared_card(self) -> None:
        batches = [1, 2, 4, 8, 16]
        workload: dict[str, Any] = {"model": "resnet50", "steps": 3, "ranks": 2}
        self.table("ResNet-50, two ranks on one card", "batch of each", "PyTorch's DDP (ms)", "remat (ms)")
        for batch, peer in zip(batches, pytorch_steps(**workload, batch=batches), strict=True):
            own = self.remat.step(**workload, batch=batch)
            self.row(batch, peer.ms, own.ms)
            self.at_least(f"two ranks at batch {batch}, speed over PyTorch's", peer.ms / own.ms, 1.2)


PARTS: dict[str, Callable[[Comparison], None]] = {
    "resnet": Comparison.resnet,
    "llama": Comparison.llama,
    "shared-card": Comparison.shared_card,
}


if __name__ == "__main__":
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=first_card, NCCL_SOCKET_IFNAME="lo")
    sys.exit(run_parts(__doc__, Comparison, PARTS, "build/benchmark-ranks"))
