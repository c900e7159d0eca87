"""Builds a classifier of timm. Its transformers are shrunk, and the others are the smallest of their families."""

import timm
import torch

from zoo.findings import NotInLibrary
from zoo.specimen import Specimen


def _shape(kind, size):
    flat = {"img_size": size.pixels, "patch_size": 8, "embed_dim": 32, "depth": size.layers, "num_heads": 2}
    depths = (size.layers // 2,) * 4
    residual = {"layers": depths, "channels": (8, 8, 16, 16), "stem_type": "deep", "stem_width": 4}
    return {"flat": flat, "staged": {"depths": depths}, "residual": residual, "published": {}}[kind]


def build(architecture, size):
    if not timm.is_model(architecture.name):
        raise NotInLibrary
    changes = _shape(architecture.kind, size) | architecture.changes
    model = timm.create_model(architecture.name, num_classes=4, **changes)
    try:
        model.set_grad_checkpointing(True)
        model.set_grad_checkpointing(False)
        use_checkpoints = model.set_grad_checkpointing
    except AssertionError:  # timm's way to say that it has none
        use_checkpoints = None
    side = changes.get("img_size", size.pixels)
    return Specimen(model, {"x": torch.randn(size.batch, 3, side, side)}, use_checkpoints)
