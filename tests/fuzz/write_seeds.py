"""write_seeds.py FOLDER: writes one valid file of each kind that the readers' fuzzer starts from."""

import gzip
import json
import math
import struct
import sys
from pathlib import Path

SIZES = {"F32": 4, "BF16": 2, "I64": 8, "U8": 1, "BOOL": 1, "F16": 2, "F64": 8, "I32": 4, "I16": 2, "I8": 1}


def safetensors(tensors, metadata):
    header, data = {"__metadata__": metadata}, b""
    for name, (dtype, shape) in tensors.items():
        end = len(data) + SIZES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), end]}
        data = data.ljust(end, b"\1")
    text = json.dumps(header, separators=(",", ":")).encode()
    return struct.pack("<Q", len(text)) + text + data


idx = struct.pack(">4I", 0x803, 2, 3, 3) + bytes(18)
weight = ("F32", [1, 2])
seeds = {
    "idx": idx,
    "idx.gz": gzip.compress(idx),
    "tensors": safetensors({dtype: (dtype, [2, 1]) for dtype in SIZES}, {"format": "pt"}),
    "checkpoint": safetensors(
        {
            "model.weight": weight,
            "model.bias": ("F32", [1]),
            "optimizer.0.step": ("I64", []),
            "optimizer.0.exp_avg": weight,
            "optimizer.0.exp_avg_sq": weight,
        },
        {"format": "remat-checkpoint", "version": "1", "position": "3", "rng_seed": "0", "rng_counter": "9"},
    ),
}
folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for name, content in seeds.items():
    (folder / name).write_bytes(content)
