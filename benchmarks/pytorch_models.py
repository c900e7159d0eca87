"""The benchmark's models in PyTorch, each with one synthetic batch and its optimizer."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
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
    grad: Tensor = None  # of a result that is no loss. The optimizer then only holds the inputs

    def use_checkpoints(self) -> None:
        for block in self.blocks:
            block.forward = functools.partial(torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False)

    def compile(self) -> None:
        self.loss = torch.compile(self.loss)

    def average_over_ranks(self) -> None:
        whole = nn.ModuleList([self.model])
        whole.forward = self.loss
        self.loss = nn.parallel.DistributedDataParallel(whole, gradient_as_bucket_view=True)


class Llama(Workload):
    """From transformers, with its own checkpointing. Its layers and its loss are compiled one by one."""

    def __init__(self, name: str, batch: int, length: int, device: str) -> None:
        import published_models  # which takes long, and needs peft

        with torch.device(device):
            self.published = published_models.BUILDERS[name](batch=batch, length=length)
        model = self.published.model.train()
        super().__init__(model, [], lambda: self.published.compute(1), adamw(model))

    def use_checkpoints(self) -> None:
        self.published.use_checkpoints()

    def compile(self) -> None:
        self.published.compile_layers_and_loss()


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


class GptBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (-1, 64)).transpose(1, 2) for part in self.qkv(self.ln_1(x)).chunk(3, 2))
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def adamw(model: Module) -> Any:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def gpt2(batch: int, device: str) -> Workload:
    """The vocabulary is padded to 50,304, which PyTorch's matrix products need to be fast."""
    blocks = [GptBlock(768) for _ in range(12)]
    wte, wpe, body = nn.Embedding(50304, 768), nn.Embedding(1024, 768), nn.Sequential(*blocks, nn.LayerNorm(768))
    model = nn.ModuleList([wte, wpe, body]).to(device)
    for matrix in (parameter for parameter in model.parameters() if parameter.dim() == 2):
        nn.init.normal_(matrix, std=0.02)
    tokens, targets = torch.randint(50257, (2, batch, 1024), device=device)

    def loss() -> Tensor:
        return F.cross_entropy(F.linear(body(wte(tokens) + wpe.weight), wte.weight).flatten(0, 1), targets.flatten())

    return Workload(model, blocks, loss, adamw(model))


def unet(batch: int, device: str, dtype: Any) -> Workload:
    def two_convolutions(given: int, made: int) -> Module:
        convolutions = [nn.Conv2d(channels, made, 3, padding=1, bias=False) for channels in (given, made)]
        return nn.Sequential(*(part for c in convolutions for part in (c, nn.BatchNorm2d(made), nn.ReLU(inplace=True))))

    widths = [64, 128, 256, 512, 1024]
    down = [two_convolutions(given, made) for given, made in zip([3, *widths], widths, strict=False)]
    enlarge = [nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1]]
    up = [two_convolutions(2 * width, width) for width in widths[-2::-1]]
    head = nn.Conv2d(64, 8, 1)
    model = nn.ModuleList([*down, *enlarge, *up, head]).to(device, memory_format=torch.channels_last)
    images = torch.randn(batch, 256, 256, 3, device=device, dtype=dtype).permute(0, 3, 1, 2)
    labels = torch.randint(8, (batch, 256, 256), device=device)

    def loss() -> Tensor:
        skips = [down[0](images)]
        for block in down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for larger, block in zip(enlarge, up, strict=True):
            x = block(torch.cat([skips.pop(), larger(x)], 1))
        return F.cross_entropy(head(x), labels)

    return Workload(model, down + up, loss, adamw(model))


def tree_lstm(batch: int, device: str) -> Workload:
    """A new random tree of 64 leaves at each step."""
    width = 256
    embedding, head = nn.Embedding(10, width), nn.Linear(width, 10)
    joins = [nn.Linear(2 * width, 5 * width) for _ in range(3)]
    model = nn.ModuleList([embedding, head, *joins]).to(device)
    digits, values = torch.randint(10, (64, batch), device=device), torch.randint(10, (batch,), device=device)
    shapes = random.Random(0)

    def loss() -> Tensor:
        leaves = list(embedding(digits).unbind())
        subtrees: list[tuple[Tensor, Tensor]] = []
        while leaves or len(subtrees) > 1:
            if len(subtrees) < 2 or (leaves and shapes.randrange(2) == 0):
                cell = leaves.pop()
                subtrees.append((cell.tanh(), cell))
                continue
            (right, right_cell), (left, left_cell) = subtrees.pop(), subtrees.pop()
            gates, update = shapes.choice(joins)(torch.cat([left, right], 1)).split(4 * width, 1)
            gate = gates.sigmoid().chunk(4, 1)
            cell = gate[0] * update.tanh() + gate[1] * left_cell + gate[2] * right_cell
            subtrees.append((gate[3] * cell.tanh(), cell))
        return F.cross_entropy(head(subtrees[0][0]), values)

    return Workload(model, [], loss, adamw(model))


def attention(name: str, batch: int, length: int, device: str, dtype: Any) -> Workload:
    options: dict[str, Any] = {
        "attention-causal": {"is_causal": True},
        "attention-padded": {
            "attn_mask": (torch.arange(length) <= torch.randint(length // 2, length, (batch, 1, 1, 1))).to(device)
        },
        "attention-dropout": {"dropout_p": 0.1},
    }
    heads = (32, 128) if name == "attention-causal" else (16, 64)
    *x, grad = (torch.randn(batch, length, *heads, device=device, dtype=dtype).transpose(1, 2) for _ in range(4))
    holder = torch.optim.SGD([each.requires_grad_() for each in x])
    return Workload(None, [], lambda: F.scaled_dot_product_attention(*x, **options[name]), holder, grad)


def make_workload(name: str, batch: int, length: int, device: str, dtype: Any) -> Workload:
    if name.startswith("llama"):
        return Llama(name, batch, length, device)
    if name.startswith("attention"):
        return attention(name, batch, length, device, dtype)
    if name == "gpt2":
        return gpt2(batch, device)
    if name == "unet":
        return unet(batch, device, dtype)
    if name == "tree":
        return tree_lstm(batch, device)
    return resnet(name, batch, device, dtype)
