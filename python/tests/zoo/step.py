"""One training step of an architecture, from making the model to reading all that the step gave."""

import hashlib
import importlib
import math
import random

import numpy
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from zoo.specimen import Size

RESULTS = ["loss", "outputs", "gradients", "buffers", "generator"]
# With every result evicted, each op recomputes all before it. So that run gets the least depth with two of everything.
SHALLOW = Size(layers=2, batch=2, tokens=16, pixels=32)


def deep(device):
    """The activations outweigh the weights, and on a GPU also the allocator's rounding."""
    return Size(layers=6, batch=4 if device == "cpu" else 64, tokens=96, pixels=64)


class NoCheckpointing(Exception):
    pass


def _copies_on_the_host(tensors, device):
    if device == "cpu":
        # numpy() would pin the tensor itself, and a whole copy would add to the peak.
        return (piece.clone() for tensor in tensors for piece in tensor.detach().reshape(-1).split(1 << 14))
    copies = [tensor.detach().to("cpu", non_blocking=True) for tensor in tensors]
    torch.cuda.synchronize(device)  # only once, since each wait is long on a shared GPU
    return copies


def _digest(tensors, device):
    digest = hashlib.sha256()
    for copy in _copies_on_the_host(tensors, device):
        digest.update(copy.contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def train(architecture, size, device, checkpoints=False):
    """Returns a digest of each kind of result."""
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):  # Audio models draw their masks with NumPy.
        seed(0)
    specimen = importlib.import_module(f"zoo.from_{architecture.library}").build(architecture, size)
    if checkpoints:
        if specimen.use_checkpoints is None:
            raise NoCheckpointing
        specimen.use_checkpoints()
    model = specimen.model.to(device, non_blocking=True).train()

    result = model(**tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), specimen.inputs))
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    loss = getattr(result, "loss", None)
    if loss is None:
        loss = (outputs[0] - 1).square().mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    if not 0 < torch.nn.utils.get_total_norm(gradients).item() < math.inf:
        raise ArithmeticError("the gradients are all zero, or not finite")
    results = [[loss], outputs, gradients, model.buffers(), [torch.rand(4, device=device)]]
    return {name: _digest(tensors, device) for name, tensors in zip(RESULTS, results, strict=True)}
