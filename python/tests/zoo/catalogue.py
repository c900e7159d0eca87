"""The architectures, under the names that their libraries know them by."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Architecture:
    library: str
    # Tells the library's builder which head and which batch to make.
    kind: str
    name: str
    # The arguments that the builder's general way of shrinking does not get right.
    changes: dict[str, Any] = field(default_factory=dict)


def _group(library, kind, names="", **changed):
    return [Architecture(library, kind, name, changed.get(name, {})) for name in [*names.split(), *changed]]


# The three axes of an image's positions must share a head's eight frequencies.
_QWEN_TEXT = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}

_TEXT = [
    *_group(
        "transformers",
        "causal",
        """apertus biogpt bitnet bloom cohere2 ctrl diffllama doge exaone4 falcon gemma gemma2 gemma3_text glm4 gpt2
        gpt_bigcode gpt_neox gptj granite llama mistral mpt olmo2 opt persimmon phi phi3 qwen2 qwen3 smollm3 stablelm
        starcoder2 xglm xlnet""",
        codegen={"n_head": 4},
    ),
    *_group(
        "transformers",
        "masked",
        """albert bert big_bird convbert deberta deberta-v2 distilbert electra fnet modernbert mpnet nystromformer
        roberta roformer""",
        longformer={"attention_window": 16},
    ),
    *_group("transformers", "seq2seq", "bart longt5 m2m_100 marian pegasus pegasus_x prophetnet t5 t5gemma umt5"),
]

_MIXTURES_OF_EXPERTS = [
    *_group(
        "transformers",
        "causal",
        """afmoe deepseek_v3 ernie4_5_moe glm4_moe gpt_oss granitemoe jetmoe llama4_text minimax_m2 mixtral olmoe phimoe
        qwen2_moe qwen3_moe""",
        deepseek_v2={"num_experts_per_tok": 2},
    ),
    *_group("transformers", "seq2seq", "switch_transformers", **{"nllb-moe": {"encoder_sparse_step": 2}}),
]

# With their recurrent relatives, and the hybrids that have some layers of attention.
_STATE_SPACE = _group(
    "transformers",
    "causal",
    "falcon_h1 falcon_mamba granitemoehybrid mamba minimax nemotron_h olmo_hybrid rwkv xlstm",
    bamba={"attn_layer_indices": [1]},
    jamba={"attn_layer_period": 2, "attn_layer_offset": 0},
    lfm2={"full_attn_idxs": [1]},
    mamba2={"num_heads": 4},
    qwen3_next={"full_attention_interval": 2},
    recurrent_gemma={"block_types": ["recurrent", "attention"]},
)

_VISION = [
    *_group("transformers", "image", "beit data2vec-vision dinov2 ijepa vit"),
    *_group(
        "timm",
        "flat",
        "cait_xxs24_224 deit3_small_patch16_224 eva02_tiny_patch14_224 xcit_nano_12_p16_224",
    ),
    *_group(
        "timm",
        "staged",
        convnextv2_atto={"dims": (8, 16, 24, 32)},
        davit_tiny={"embed_dims": (8, 16, 24, 32), "num_heads": (1, 1, 2, 2), "window_size": 4},
        mambaout_femto={"dims": (8, 16, 24, 32)},
        pvt_v2_b0={"embed_dims": (8, 16, 24, 32), "num_heads": (1, 1, 2, 2)},
        swin_tiny_patch4_window7_224={"img_size": 64, "embed_dim": 8, "num_heads": (1, 1, 2, 2), "window_size": 4},
    ),
    *_group("timm", "residual", "ecaresnet50d res2net50_26w_4s resnet50"),
    *_group(
        "timm",
        "published",
        "dla46x_c lcnet_035 mobilenetv2_035 mobilevit_xxs test_efficientnet",
        test_maxvit={"img_size": 64},
        densenet121={"growth_rate": 8, "block_config": (6, 6)},
    ),
]

_VISION_LANGUAGE = [
    *_group("transformers", "contrastive", "blip clip siglip"),
    *_group(
        "transformers",
        "vision-language",
        "aya_vision deepseek_vl idefics3 internvl llava ovis2 paligemma",
        gemma3={"mm_tokens_per_image": 4},
        qwen2_vl={"text_config": _QWEN_TEXT},
        qwen2_5_vl={"text_config": _QWEN_TEXT},
        qwen3_vl={"text_config": _QWEN_TEXT, "vision_config": {"deepstack_visual_indexes": [0]}},
    ),
]

_AUDIO = [
    *_group("transformers", "waveform", "data2vec-audio hubert sew unispeech-sat wav2vec2 wavlm"),
    *_group("transformers", "waveform", **{"wav2vec2-conformer": {"vocab_size": 128}}),
    *_group("transformers", "spectrogram", whisper={"max_source_positions": 64}),
    *_group("diffusers", "audio", "StableAudioDiTModel"),
]

_DIFFUSION = [
    *_group(
        "diffusers",
        "image",
        """AuraFlowTransformer2DModel AutoencoderKL DiTTransformer2DModel Lumina2Transformer2DModel
        SanaTransformer2DModel UNet2DModel VQModel""",
        SD3Transformer2DModel={"pos_embed_max_size": 16},
        PixArtTransformer2DModel={"use_additional_conditions": False},
        UNet2DConditionModel={"attention_head_dim": 2, "num_attention_heads": None},
    ),
    *_group("diffusers", "tokens", "FluxTransformer2DModel LTXVideoTransformer3DModel"),
    *_group(
        "diffusers",
        "video",
        "MochiTransformer3DModel WanTransformer3DModel",
        HunyuanVideoTransformer3DModel={"guidance_embeds": False},
    ),
    *_group("diffusers", "frames", "CogVideoXTransformer3DModel"),
]

ARCHITECTURES = {
    each.name: each
    for each in [*_TEXT, *_MIXTURES_OF_EXPERTS, *_STATE_SPACE, *_VISION, *_VISION_LANGUAGE, *_AUDIO, *_DIFFUSION]
}
