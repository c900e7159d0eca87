#!/usr/bin/env python3
"""Prints as JSON how many GB a second go between pinned memory and the device: each way alone, and both at once."""

import argparse
import json
from collections.abc import Callable

import torch
from timing import mean_ms


def copier(size: int, device: str, *, to_device: bool) -> Callable[[], None]:
    """Each has buffers and a stream of its own, so that two can run at once."""
    on_gpu = device == "cuda"
    host = torch.ones(size, dtype=torch.uint8, pin_memory=on_gpu)
    there = host.to(device, copy=True)
    target, source = (there, host) if to_device else (host, there)
    stream = torch.cuda.Stream() if on_gpu else None

    def copy() -> None:
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)

    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    size = 2**28 if device == "cuda" else 2**24
    fetch, send = (copier(size, device, to_device=to_device) for to_device in (True, False))

    def fetch_and_send() -> None:
        fetch()
        send()

    ways = {"fetching": fetch, "sending": send, "each_way_at_once": fetch_and_send}
    print(
        json.dumps({name: size / 1e6 / min(mean_ms(copy, 4, device) for _ in range(5)) for name, copy in ways.items()})
    )


if __name__ == "__main__":
    main()
