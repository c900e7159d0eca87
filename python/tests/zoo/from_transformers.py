"""Shrinks any config of transformers by the names of its fields, and makes a batch for each kind of model."""

import inspect

import torch
import transformers

from zoo.findings import NotInLibrary
from zoo.specimen import Specimen

WIDTH, HEADS, VOCABULARY = 32, 2, 128
# Ids below this one are special. Batches draw theirs from the rest.
FIRST_WORD = 16
SIZES = {
    """hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim projection_dim
    projection_size out_hidden_size output_hidden_size attention_hidden_size pooler_hidden_size encoder_hidden_size
    moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size
    lru_width""": WIDTH,
    """intermediate_size ffn_dim d_ff n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff
    intermediate_size_mlp mamba_d_ssm""": 2 * WIDTH,
    """num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
    attention_heads num_encoder_attention_heads num_decoder_attention_heads num_kv_heads linear_num_key_heads
    linear_num_value_heads""": HEADS,
    """head_dim d_kv d_head v_head_dim kv_channels kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim
    mamba_d_head mamba_head_dim""": WIDTH // HEADS,
    "rotary_dim qk_rope_head_dim qk_nope_head_dim": WIDTH // HEADS // 2,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k": 2,
    "n_group topk_group n_groups mamba_n_groups first_k_dense_replace": 1,
    "mamba_n_heads mamba_num_heads num_conv_pos_embedding_groups": 4,
    "patch_size state_size mamba_d_state ssm_state_size": 8,
    "block_size local_radius chunk_size mamba_chunk_size num_conv_pos_embeddings num_mel_bins": 16,
    "sliding_window": 48,
    "max_position_embeddings n_positions max_seq_len max_target_positions": 256,
    "vocab_size decoder_vocab_size": VOCABULARY,
}
DEPTHS = """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
    num_encoder_layers depth"""
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _small_fields(default, size):
    """The arguments that make this config small. A field that is derived from others is left to follow them."""
    small = {name: value for names, value in SIZES.items() for name in names.split()}
    small |= dict.fromkeys(DEPTHS.split(), size.layers) | {"image_size": size.pixels}
    parameters = inspect.signature(type(default)).parameters
    fields = {name: value for name, value in small.items() if name in parameters}
    fields = {name: value for name, value in fields.items() if type(getattr(default, name, None)) is int}
    fields |= {name: value for name, value in SPECIAL_TOKENS.items() if name in parameters}
    if default.is_encoder_decoder:
        fields["decoder_start_token_id"] = SPECIAL_TOKENS["bos_token_id"]
    fields |= {name: 0.0 for name in parameters if name.endswith("layerdrop")}
    others = (name for name in parameters if name.endswith(("_token_id", "_token_index")) and name not in fields)
    fields |= {name: index for index, name in enumerate(others, start=3)}
    if "use_cache" in parameters:
        fields["use_cache"] = False  # as checkpointing would
    if "conv_dim" in parameters and isinstance(default.conv_dim, list | tuple):
        fields["conv_dim"] = [WIDTH // 2] * len(default.conv_dim)
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            fields[name] = _small_fields(part, size) | {"model_type": part.model_type}
    return fields


def _merged(fields, changes):
    nested = {name: _merged(fields[name], value) for name, value in changes.items() if type(fields.get(name)) is dict}
    return fields | changes | nested


def _words(size):
    return torch.randint(FIRST_WORD, VOCABULARY, (size.batch, size.tokens))


def _pixels(size):
    return torch.randn(size.batch, 3, size.pixels, size.pixels)


def _text(model, size):
    words = _words(size)
    mask = torch.ones_like(words)
    mask[0, -3:] = 0
    return {"input_ids": words, "attention_mask": mask, "labels": words}


def _image(model, size):
    return {"pixel_values": _pixels(size), "labels": torch.randint(2, (size.batch,))}


def _image_and_caption(model, size):
    return {"input_ids": _words(size), "pixel_values": _pixels(size), "return_loss": True}


def _text_around_image(model, size):
    config = model.config
    pixels = {"pixel_values": _pixels(size)}
    if "image_grid_thw" in (parameters := inspect.signature(model.forward).parameters):  # flattened patches
        vision = config.vision_config
        side = size.pixels // vision.patch_size
        patches = torch.randn(size.batch * side * side, 3 * vision.temporal_patch_size * vision.patch_size**2)
        pixels = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, side, side]] * size.batch)}
    elif "pixel_attention_mask" in parameters:  # several images for each text
        pixels["pixel_values"].unsqueeze_(1)
    with torch.no_grad():
        features = model.model.get_image_features(**pixels).pooler_output
    count = sum(each.numel() for each in features) // (size.batch * WIDTH)
    words = _words(size)
    prompt = torch.cat([words[:, :2], torch.full((size.batch, count), config.image_token_id), words[:, 2:]], 1)
    kinds = {name: (prompt == config.image_token_id).long() for name in parameters if name.endswith("token_type_ids")}
    return {"input_ids": prompt, "labels": prompt, **pixels, **kinds}


def _waveform(model, size):
    samples = torch.randn(size.batch, size.tokens * model.config.inputs_to_logits_ratio)
    return {"input_values": samples, "labels": _words(size)[:, : size.tokens // 4]}


def _spectrogram(model, size):
    frames = 2 * model.config.max_source_positions
    return {"input_features": torch.randn(size.batch, model.config.num_mel_bins, frames), "labels": _words(size)}


# For each kind of model, its auto class and its batch.
KINDS = {
    "causal": ("AutoModelForCausalLM", _text),
    "masked": ("AutoModelForMaskedLM", _text),
    "seq2seq": ("AutoModelForSeq2SeqLM", _text),
    "image": ("AutoModelForImageClassification", _image),
    "contrastive": ("AutoModel", _image_and_caption),
    "vision-language": ("AutoModelForImageTextToText", _text_around_image),
    "waveform": ("AutoModelForCTC", _waveform),
    "spectrogram": ("AutoModelForSpeechSeq2Seq", _spectrogram),
}


def make_config(architecture, size):
    if architecture.name not in transformers.CONFIG_MAPPING:
        raise NotInLibrary
    config_class = transformers.CONFIG_MAPPING[architecture.name]
    return config_class(**_merged(_small_fields(config_class(), size), architecture.changes))


def build(architecture, size):
    auto_class, make_batch = KINDS[architecture.kind]
    model = getattr(transformers, auto_class).from_config(make_config(architecture, size), dtype=torch.float32)

    def use_checkpoints():
        model.gradient_checkpointing_enable({"use_reentrant": False})

    return Specimen(
        model, make_batch(model.eval(), size), use_checkpoints if model.supports_gradient_checkpointing else None
    )
