"""Networks for volumes and for meshes. People write these themselves, so they come with no checkpointing."""

import torch
from torch import nn
from workload import Workload


def _two_convolutions(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for channels in (inputs, outputs):
        layers.append(nn.Conv3d(channels, outputs, 3, padding=1))
        layers.append(nn.InstanceNorm3d(outputs, affine=True))
        layers.append(nn.LeakyReLU(inplace=True))
    return layers


class UNet3d(nn.Module):  # type: ignore[misc]
    """One resolution, with all the coarser ones inside it."""

    def __init__(self, inputs: int, widths: list[int]) -> None:
        super().__init__()
        width, *coarser = widths
        self.encode = _two_convolutions(inputs, width)
        self.detour = None
        if coarser:
            upsample = nn.ConvTranspose3d(coarser[0], width, 2, stride=2)
            self.detour = nn.Sequential(nn.MaxPool3d(2), UNet3d(width, coarser), upsample)
            self.decode = _two_convolutions(2 * width, width)

    def forward(self, volume: torch.Tensor) -> torch.Tensor:
        features = self.encode(volume)
        return features if self.detour is None else self.decode(torch.cat([self.detour(features), features], 1))


def unet_3d(batch: int = 2, side: int = 192, width: int = 32) -> Workload:
    classes = 4
    model = nn.Sequential(UNet3d(1, [width * factor for factor in (1, 2, 4, 8, 10)]), nn.Conv3d(width, classes, 1))
    scans, segments = torch.randn(batch, 1, side, side, side), torch.randint(classes, (batch, side, side, side))
    return Workload(model, lambda _: nn.functional.cross_entropy(model(scans), segments))


def _pair_mlp(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, width), nn.LayerNorm(width))


class MessagePassing(nn.Module):  # type: ignore[misc]
    """A layer of MeshGraphNets. On a GPU, its sum over the edges uses atomics."""

    def __init__(self, width: int, senders: torch.Tensor, receivers: torch.Tensor) -> None:
        super().__init__()
        self.message, self.update = _pair_mlp(width), _pair_mlp(width)
        self.senders, self.receivers = senders, receivers

    def forward(self, nodes: torch.Tensor) -> torch.Tensor:
        messages = self.message(torch.cat([nodes[self.senders], nodes[self.receivers]], 1))
        received = torch.zeros_like(nodes).index_add(0, self.receivers, messages.to(nodes.dtype))
        return nodes + self.update(torch.cat([nodes, received], 1))


def graph_network(nodes: int = 200_000, edges: int = 2_000_000, layers: int = 12, width: int = 128) -> Workload:
    senders, receivers = torch.randint(nodes, (2, edges))
    model = nn.Sequential(*(MessagePassing(width, senders, receivers) for _ in range(layers)))
    features = torch.randn(nodes, width)
    return Workload(model, lambda _: model(features).square().mean())
