"""The benchmark's models in PyTorch, each with one synthetic batch and its optimizer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

Tensor = Any
Module = Any


@dataclass
class Workload:
    model: Module
    blocks: list[Module]  # what checkpointing wraps
    loss: Callable[[], Tensor]
    optimizer: Any


def small_image_resnet(blocks_per_stage: int) -> Module:
    """As examples/models/resnet.cc builds resnet20."""
    layers = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]
    channels = 16
    for width in (16, 32, 64):
        for _ in range(blocks_per_stage):
            stride = 1 if width == channels else 2
            shortcut = nn.Sequential(nn.Conv2d(channels, width, 1, stride, bias=False), nn.BatchNorm2d(width))
            layers.append(
                torchvision.models.resnet.BasicBlock(channels, width, stride, shortcut if stride == 2 else None)
            )
            channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def resnet(name: str, batch: int, device: str, dtype: Any) -> Workload:
    small = name == "resnet20"
    model = small_image_resnet(3) if small else getattr(torchvision.models, name)()
    model.to(device, memory_format=torch.channels_last)
    side = 32 if small else 224
    images = torch.randn(batch, side, side, 3, device=device, dtype=dtype).permute(0, 3, 1, 2)
    labels = torch.randint(10 if small else 1000, (batch,), device=device)
    kinds = (torchvision.models.resnet.BasicBlock, torchvision.models.resnet.Bottleneck)
    return Workload(
        model,
        [module for module in model.modules() if isinstance(module, kinds)],
        lambda: F.cross_entropy(model(images), labels),
        torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True),
    )


def make_workload(name: str, batch: int, device: str, dtype: Any) -> Workload:
    return resnet(name, batch, device, dtype)
