"""Models from transformers and timm, unmodified, in their published shapes and with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import peft
import timm
import torch
import transformers
from transformers.models.llama import modeling_llama


@dataclass
class Workload:
    model: Any
    # Of one batch. A language model's is cut to the given share of its length.
    loss: Callable[[float], torch.Tensor]

    def use_checkpoints(self) -> None:
        if hasattr(self.model, "set_grad_checkpointing"):
            self.model.set_grad_checkpointing()
        else:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def compile_layers_and_loss(self) -> None:
        for module in self.model.modules():
            if isinstance(module, modeling_llama.LlamaDecoderLayer):
                module.compile()
            elif isinstance(module, modeling_llama.LlamaForCausalLM):
                module.loss_function = torch.compile(module.loss_function)


def _llama(batch: int, length: int, with_lora: bool, heads: int = 32, **shape: Any) -> Workload:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        use_cache=False,
        **shape,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if with_lora else torch.float32)
    if with_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    tokens = torch.randint(config.vocab_size, (batch, length))

    def loss(share: float) -> torch.Tensor:
        cut = tokens[:, : round(share * length)].contiguous()
        return model(input_ids=cut, labels=cut).loss

    return Workload(model, loss)


def llama_1b(layers: int = 16, batch: int = 4, length: int = 2048) -> Workload:
    return _llama(
        batch,
        length,
        False,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        tie_word_embeddings=True,
    )


def llama_3b(batch: int = 4, length: int = 2048) -> Workload:
    return _llama(
        batch,
        length,
        False,
        24,
        hidden_size=3072,
        intermediate_size=8192,
        num_hidden_layers=28,
        tie_word_embeddings=True,
    )


def llama_8b_lora(layers: int = 32, batch: int = 1, length: int = 4096) -> Workload:
    return _llama(batch, length, True, hidden_size=4096, intermediate_size=14336, num_hidden_layers=layers)


def bert_large() -> Workload:
    config = transformers.BertConfig(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
    )
    model = transformers.BertForSequenceClassification(config)
    tokens, labels = torch.randint(config.vocab_size, (32, 512)), torch.randint(2, (32,))
    mask = (torch.arange(512) < torch.randint(256, 512, (32, 1))).long()
    return Workload(model, lambda _: model(input_ids=tokens, attention_mask=mask, labels=labels).loss)


def whisper_small() -> Workload:
    half = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    shape = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in half.items()}
    config = transformers.WhisperConfig(d_model=768, use_cache=False, **shape)
    model = transformers.WhisperForConditionalGeneration(config)
    spectra, labels = torch.randn(32, 80, 3000), torch.randint(50000, (32, 128))
    return Workload(model, lambda _: model(input_features=spectra, labels=labels).loss)


def _image_classifier(name: str) -> Workload:
    device = torch.get_default_device()
    with torch.device("cpu"):  # timm reads tensors while it builds
        model = timm.create_model(name).to(device, memory_format=torch.channels_last)
    images, labels = torch.randn(128, 3, 224, 224).to(memory_format=torch.channels_last), torch.randint(1000, (128,))
    return Workload(model, lambda _: torch.nn.functional.cross_entropy(model(images), labels))


# Each builds on the default device.
BUILDERS: dict[str, Callable[..., Workload]] = {
    "llama-1b": llama_1b,
    "llama-3b": llama_3b,
    "llama-8b-lora": llama_8b_lora,
    "bert-large": bert_large,
    "vit-l": lambda: _image_classifier("vit_large_patch16_224"),
    "whisper-small": whisper_small,
    "convnext-b": lambda: _image_classifier("convnext_base"),
}
