"""Shrinks a model of diffusers by the names of its arguments, and makes a batch by those of its forward()."""

import inspect

import diffusers
import torch

from zoo.findings import NotInLibrary
from zoo.specimen import Specimen

WIDTH, HEADS, CHANNELS, WORDS, FRAMES = 32, 2, 4, 8, 2
SIZES = {
    """hidden_size cross_attention_dim joint_attention_dim caption_projection_dim pooled_projection_dim caption_channels
    text_dim text_embed_dim time_embed_dim freq_dim cap_feat_dim cross_attention_input_dim
    global_states_input_dim""": WIDTH,
    "ffn_dim multiple_of": 2 * WIDTH,
    "num_attention_heads num_cross_attention_heads num_key_value_attention_heads num_kv_heads": HEADS,
    "attention_head_dim cross_attention_head_dim": WIDTH // HEADS,
    "in_channels out_channels norm_num_groups": CHANNELS,
    "max_text_seq_length max_sequence_length": WORDS,
    "num_refiner_layers": 1,
    "axes_dims_rope rope_axes_dim axes_dim_rope": (4, 6, 6),
    "block_out_channels": (WIDTH // 4, WIDTH // 2),
}
# A model with two of these kinds of layer has half of its depth in each.
DEPTHS = {"num_layers", "num_single_layers", "num_mmdit_layers", "num_single_dit_layers"}


def _small_arguments(model_class, size, side):
    parameters = inspect.signature(model_class.__init__).parameters
    small = {name: value for names, value in SIZES.items() for name in names.split()}
    small |= dict.fromkeys(["sample_size", "sample_width", "sample_height"], side)
    small["layers_per_block"] = size.layers // 2
    depths = DEPTHS & set(parameters)
    small |= {name: size.layers // len(depths) for name in depths}
    for name in {"down_block_types", "up_block_types"} & set(parameters):
        blocks = parameters[name].default
        small[name] = (blocks[0], blocks[-1])
    return {name: value for name, value in small.items() if name in parameters}


def _batch(model, layout, batch, side):
    shapes = {
        "image": (CHANNELS, side, side),
        "video": (CHANNELS, FRAMES, side, side),
        "frames": (FRAMES, CHANNELS, side, side),
        "tokens": (side * side, CHANNELS),
        "audio": (CHANNELS, side * side),
    }
    latents = torch.randn(batch, *shapes[layout])
    offered = {
        "sample": latents,
        "hidden_states": latents,
        "sample_posterior": True,
        "timestep": torch.randint(1000, (batch,)),
        "encoder_hidden_states": torch.randn(batch, WORDS, WIDTH),
        "encoder_attention_mask": torch.ones(batch, WORDS, dtype=torch.bool),
        "pooled_projections": torch.randn(batch, WIDTH),
        "global_hidden_states": torch.randn(batch, 1, WIDTH),
        "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side)),
        "txt_ids": torch.zeros(WORDS, 3),
        "num_frames": 1,
        "height": side,
        "width": side,
    }
    if model.config.get("norm_type") == "ada_norm_zero":
        offered["class_labels"] = torch.randint(10, (batch,))
    return {name: value for name, value in offered.items() if name in inspect.signature(model.forward).parameters}


def build(architecture, size):
    if not hasattr(diffusers, architecture.name):
        raise NotInLibrary
    model_class, side = getattr(diffusers, architecture.name), size.pixels // 4
    model = model_class(**_small_arguments(model_class, size, side) | architecture.changes)
    use_checkpoints = model.enable_gradient_checkpointing if model._supports_gradient_checkpointing else None
    return Specimen(model, _batch(model, architecture.kind, size.batch, side), use_checkpoints)
