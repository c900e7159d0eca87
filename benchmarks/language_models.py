"""Language models from transformers, with random weights. Each builder's further arguments change the config."""

from typing import Any

import peft
import torch
import transformers
from transformers.models.llama import modeling_llama
from workload import Workload

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
LLAMA_3B = LLAMA_1B | {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
# With a quarter of its 48 layers, so that plain PyTorch can train it on one card.
QWEN3_30B_A3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def _llama(shape: dict[str, int], dtype: torch.dtype) -> Any:
    family = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(max_position_embeddings=131072, **family | shape)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def _with_lora(model: Any, modules: str | list[str] = "all-linear") -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=modules))


def _next_token_loss(model: Any, batch: int, length: int) -> Workload:
    tokens = torch.randint(model.config.vocab_size, (batch, length))

    def loss(share: float) -> torch.Tensor:
        cut = tokens[:, : round(share * length)].contiguous()
        return model(input_ids=cut, labels=cut, use_cache=False).loss

    return Workload(model, loss)


def _nf4_linear(inputs: int, outputs: int) -> Any:
    import bitsandbytes

    weight = torch.empty(outputs, inputs, dtype=torch.bfloat16).normal_(std=0.02)
    with torch.device("cpu"):  # where bitsandbytes expects to make its tables
        linear = bitsandbytes.nn.Linear4bit(inputs, outputs, False, torch.bfloat16, quant_type="nf4", device="meta")
        linear.weight = bitsandbytes.nn.Params4bit(weight, quant_type="nf4", module=linear).to(weight.device)
    return linear


def _nf4_llama(shape: dict[str, int]) -> Any:
    """Each matrix is quantized as soon as it is made, as in loading a file, so the bf16 model never has to fit."""
    model = _llama(shape | {"num_hidden_layers": 0}, torch.bfloat16)
    model.config.num_hidden_layers = shape["num_hidden_layers"]
    for index in range(model.config.num_hidden_layers):
        with torch.device("meta"):
            layer = modeling_llama.LlamaDecoderLayer(model.config, index)
        for name, module in list(layer.named_modules()):
            if isinstance(module, torch.nn.Linear):
                layer.set_submodule(name, _nf4_linear(module.in_features, module.out_features))
            elif isinstance(module, modeling_llama.LlamaRMSNorm):
                module.weight = torch.nn.Parameter(torch.ones(module.weight.shape, dtype=torch.bfloat16))
        model.model.layers.append(layer)
    model.is_loaded_in_4bit = True  # peft chooses its layers by this
    return model


def llama_1b(batch: int = 4, length: int = 2048, **changes: int) -> Workload:
    return _next_token_loss(_llama(LLAMA_1B | changes, torch.float32), batch, length)


def llama_3b(batch: int = 4, length: int = 2048, **changes: int) -> Workload:
    return _next_token_loss(_llama(LLAMA_3B | changes, torch.float32), batch, length)


def llama_8b(batch: int = 2, length: int = 4096, **changes: int) -> Workload:
    return _next_token_loss(_llama(LLAMA_8B | changes, torch.bfloat16), batch, length)


def llama_8b_lora(batch: int = 1, length: int = 4096, **changes: int) -> Workload:
    return _next_token_loss(_with_lora(_llama(LLAMA_8B | changes, torch.bfloat16)), batch, length)


def llama_8b_qlora(batch: int = 1, length: int = 4096, **changes: int) -> Workload:
    return _next_token_loss(_with_lora(_nf4_llama(LLAMA_8B | changes)), batch, length)


def llama_8b_generate(batch: int = 1, length: int = 512, new_tokens: int = 32, **changes: int) -> Workload:
    model = _llama(LLAMA_8B | changes, torch.bfloat16)
    prompt = torch.randint(model.config.vocab_size, (batch, length))
    greedy = {"do_sample": False, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "pad_token_id": 0}
    mask = torch.ones_like(prompt)
    return Workload(model, lambda _: model.generate(prompt, attention_mask=mask, **greedy), is_trained=False)


def qwen3_moe_lora(batch: int = 2, length: int = 4096, **changes: int) -> Workload:
    config = transformers.Qwen3MoeConfig(**QWEN3_30B_A3B | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return _next_token_loss(_with_lora(model, ["q_proj", "k_proj", "v_proj", "o_proj"]), batch, length)
