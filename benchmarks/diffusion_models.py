"""FLUX.1's transformer from diffusers, with random weights. Each builder's further arguments change the config."""

import functools
from collections.abc import Callable
from typing import Any

import peft
import torch
from workload import Workload

PIXELS_PER_TOKEN = 16


def _flux(batch: int, pixels: int, changes: dict[str, int]) -> tuple[Any, Callable[[], torch.Tensor], torch.Tensor]:
    """The model, a function that predicts the flow, and noise of that shape."""
    import diffusers

    torch.set_default_dtype(torch.bfloat16)  # In float32 it would first take 48 GB.
    try:
        model = diffusers.FluxTransformer2DModel(**changes).requires_grad_(False)
    finally:
        torch.set_default_dtype(torch.float32)
    config, side, words = model.config, pixels // PIXELS_PER_TOKEN, 512
    noise = functools.partial(torch.randn, dtype=torch.bfloat16)
    latents = noise(batch, side * side, config.in_channels)
    predict = functools.partial(
        model,
        latents,
        encoder_hidden_states=noise(batch, words, config.joint_attention_dim),
        pooled_projections=noise(batch, config.pooled_projection_dim),
        timestep=torch.rand(batch),
        img_ids=torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side)),
        txt_ids=torch.zeros(words, 3, dtype=torch.long),
    )
    return model, lambda: predict().sample, torch.randn(latents.shape)


def flux_denoising_step(batch: int = 1, pixels: int = 1024, **changes: int) -> Workload:
    model, predict, _ = _flux(batch, pixels, changes)
    return Workload(model, lambda _: predict(), is_trained=False)


def flux_lora(batch: int = 1, pixels: int = 1024, **changes: int) -> Workload:
    model, predict, flow = _flux(batch, pixels, changes)
    # PyTorch 2.11 caches cuDNN's attention backward without the gradient's strides. This model has two layouts of
    # those, so it would read past the gradient's end.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model.add_adapter(peft.LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    return Workload(model, lambda _: torch.nn.functional.mse_loss(predict().float(), flow))
