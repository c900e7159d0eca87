#!/usr/bin/env python3
"""Converts a PyTorch state dict (.pth, .pt or .bin) to a safetensors file. Needs torch and safetensors.

The file is read with weights_only, so no code in it is run.
"""

import argparse
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

# Where training scripts usually keep the weights, and what DataParallel and torch.compile put before each name.
USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
WRAPPER_PREFIXES = ("module.", "_orig_mod.")


def is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and len(value) > 0 and all(torch.is_tensor(item) for item in value.values())


def find_state_dict(saved: Any, key: str | None) -> dict[str, Any]:
    if not isinstance(saved, Mapping):
        raise ValueError(f"it holds a {type(saved).__name__}, not a state dict")
    places = [saved.get(key)] if key else [saved, *(saved.get(name) for name in USUAL_KEYS)]
    for place in filter(is_state_dict, places):
        state = {str(name): tensor for name, tensor in dict(place or {}).items()}
        while prefix := next((p for p in WRAPPER_PREFIXES if all(name.startswith(p) for name in state)), None):
            state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
        return state
    raise ValueError(f"found no state dict; choose with --key from {', '.join(map(str, list(saved)[:10]))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path, nargs="?", help="default: the source's name, ending in .safetensors")
    parser.add_argument("--key", help="the entry of the file that holds the weights")
    parser.add_argument("--force", action="store_true", help="replace the target if it exists")
    arguments = parser.parse_args()
    target = arguments.target or arguments.source.with_suffix(".safetensors")
    if target.exists() and arguments.source.exists() and target.samefile(arguments.source):
        sys.exit(f"error: {target} is the source itself; name another target")
    if target.exists() and not arguments.force:
        sys.exit(f"error: {target} exists; give --force to replace it")
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        state = find_state_dict(torch.load(arguments.source, map_location="cpu", weights_only=True), arguments.key)
        # safetensors takes no strides and no shared storage.
        tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
        save_file(tensors, partial, {"format": "pt"})
        partial.replace(target)
    except Exception as error:  # torch and safetensors raise many kinds
        partial.unlink(missing_ok=True)
        sys.exit(f"error: cannot convert {arguments.source}: {error}")
    print(f"Wrote {len(tensors)} tensors to {target}")


if __name__ == "__main__":
    main()
