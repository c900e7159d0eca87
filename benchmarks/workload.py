"""A model with one batch, as published_step.py times it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers.models.llama import modeling_llama


@dataclass
class Workload:
    model: Any
    # The loss, or for inference the result. A language model's batch is cut to the given share of its length.
    compute: Callable[[float], torch.Tensor]
    is_trained: bool = True

    def use_checkpoints(self) -> None:
        if hasattr(self.model, "set_grad_checkpointing"):  # timm
            self.model.set_grad_checkpointing()
        elif hasattr(self.model, "enable_gradient_checkpointing"):  # diffusers
            self.model.enable_gradient_checkpointing()
        else:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def offload_weights(self, device: torch.device) -> None:
        """The library's own way. A language model keeps all but the second half of its layers on the device."""
        if hasattr(self.model, "enable_group_offload"):  # diffusers
            on_gpu = device.type == "cuda"
            self.model.cpu().enable_group_offload(
                device, offload_type="leaf_level", use_stream=on_gpu, record_stream=on_gpu
            )
            return
        layers = self.model.model.layers
        for layer in layers[len(layers) // 2 :]:
            importlib.import_module("accelerate").cpu_offload(layer, device)

    def compile_layers_and_loss(self) -> None:
        if hasattr(self.model, "compile_repeated_blocks"):  # diffusers
            self.model.compile_repeated_blocks()
        for module in self.model.modules():
            if isinstance(module, modeling_llama.LlamaDecoderLayer):
                module.compile()
            elif isinstance(module, modeling_llama.LlamaForCausalLM):
                module.loss_function = torch.compile(module.loss_function)
