"""The jobs under PyTorch by name: unmodified models in their published shapes, with random weights."""

from collections.abc import Callable

import diffusion_models
import language_models
import scientific_models
import torch
import transformers
from workload import Workload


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
    import timm

    device = torch.get_default_device()
    with torch.device("cpu"):  # timm reads tensors while it builds
        model = timm.create_model(name).to(device, memory_format=torch.channels_last)
    images, labels = torch.randn(128, 3, 224, 224).to(memory_format=torch.channels_last), torch.randint(1000, (128,))
    return Workload(model, lambda _: torch.nn.functional.cross_entropy(model(images), labels))


def small_ops() -> Workload:
    """Both ways through a chain of ops so small that the host bounds them. It needs no autocast and no optimizer."""
    weight = torch.ones(256, requires_grad=True)

    def gradient(_: float) -> torch.Tensor:
        with torch.enable_grad():
            value = weight
            for _ in range(500):
                value = (value + weight).tanh()
            return torch.autograd.grad(value.sum(), weight)[0]

    return Workload(torch.nn.Identity(), gradient, is_trained=False)


# Each builds on the default device, one tensor at a time.
BUILDERS: dict[str, Callable[..., Workload]] = {
    "llama-1b": language_models.llama_1b,
    "llama-3b": language_models.llama_3b,
    "llama-8b": language_models.llama_8b,
    "llama-8b-lora": language_models.llama_8b_lora,
    "llama-8b-qlora": language_models.llama_8b_qlora,
    "llama-8b-generate": language_models.llama_8b_generate,
    "qwen3-moe-lora": language_models.qwen3_moe_lora,
    "flux-lora": diffusion_models.flux_lora,
    "flux-denoising-step": diffusion_models.flux_denoising_step,
    "unet-3d": scientific_models.unet_3d,
    "graph-network": scientific_models.graph_network,
    "bert-large": bert_large,
    "vit-l": lambda: _image_classifier("vit_large_patch16_224"),
    "whisper-small": whisper_small,
    "convnext-b": lambda: _image_classifier("convnext_base"),
    "small-ops": small_ops,
}
