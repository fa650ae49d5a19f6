"""Llama, and the families that vary its layer: Qwen2, Qwen3, Mistral, SmolLM3 and Phi-3."""

from dataclasses import replace

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import Architecture
from specfast.models.config import ModelConfig
from specfast.models.families.common import (
    Family,
    llama_like,
    sliding_layers,
    sliding_window,
    with_windows,
)
from specfast.models.layers.attention import AttentionConfig
from specfast.models.layers.mlp import MlpConfig


def llama(config: Fields) -> ModelConfig:
    model = llama_like(config)
    if config.flag("use_sliding_window", True) and sliding_window(config, model.default_context or 0):
        raise config.refuse("Llama has no sliding_window: remove the key, or make the model_type 'mistral'")
    return model


def mistral(config: Fields) -> ModelConfig:
    config = config.with_defaults(num_key_value_heads=8, sliding_window=4096)
    model = llama_like(config, context=131072)
    return with_windows(config, model, [True] * len(model.layers))


def qwen2(config: Fields) -> ModelConfig:
    model = llama_like(config, context=32768).with_attention(qkv_bias=True, out_bias=False)
    return _with_qwens_windows(config, model)


def qwen3(config: Fields) -> ModelConfig:
    return _with_qwens_windows(config, llama_like(config, head_dim=128, context=32768, qk_norm=True))


def smollm3(config: Fields) -> ModelConfig:
    """Describes SmolLM3, which is Llama without RoPE in some layers. Those may slide instead."""
    config = config.with_defaults(num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
    model = llama_like(config, context=32768)
    interval = config.size("no_rope_layer_interval", 4)
    count = len(model.layers)
    # Despite the key's name, a 1 means that the layer has RoPE.
    flags = config.get("no_rope_layers", [(index + 1) % interval != 0 for index in range(count)])
    if not isinstance(flags, list) or len(flags) < count or any(flag not in (0, 1) for flag in flags):
        raise config.refuse(f"no_rope_layers must have a 0 or a 1 for each of its {count} layers")
    pairs = zip(model.of_kind(AttentionConfig), flags, strict=False)
    model = model.with_mixers([mixer if flag else replace(mixer, rope=None) for mixer, flag in pairs])
    return _with_optional_windows(config, model, [not flag for flag in flags[:count]])


def phi3(config: Fields) -> ModelConfig:
    config = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    if (scaling := config.section("rope_scaling")).get("type") == "yarn":  # Early files misname it so.
        config = config.with_values(rope_scaling={**scaling, "type": "longrope"})
    model = llama_like(config, context=4096, partial_rope=True)
    model = model.with_attention(
        window=sliding_window(config, model.context), qkv_names=("self_attn.qkv_proj",)
    )
    return model.with_layers(
        mlp=replace(model.of_kind(MlpConfig)[0], up_names=("mlp.gate_up_proj",), fused=True)
    )


def _with_qwens_windows(config: Fields, model: ModelConfig) -> ModelConfig:
    first = config.size("max_window_layers", 28, least=0) if config.flag("use_sliding_window") else 0
    default = [index >= first for index in range(len(model.layers))]
    return _with_optional_windows(config.with_defaults(sliding_window=4096), model, default)


def _with_optional_windows(config: Fields, model: ModelConfig, default: list[bool]) -> ModelConfig:
    """Applies `with_windows` in a family where `use_sliding_window` switches the windows on."""
    if config.flag("use_sliding_window"):
        return with_windows(config, model, default)
    if any(sliding_layers(config, [False] * len(model.layers))):
        raise config.refuse("its layer_types has sliding layers, but use_sliding_window is off")
    return model


_PHI3_GGUF = Architecture(
    "phi3",
    names={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    keys={"sliding_window": "attention.sliding_window"},
)
FAMILIES = (
    Family("llama", "Llama", llama, Architecture("llama", paired=True)),
    Family("qwen2", "Qwen2 or 2.5", qwen2, Architecture("qwen2")),
    Family("qwen3", "Qwen3", qwen3, Architecture("qwen3")),
    Family("mistral", "Mistral", mistral),  # Its GGUF files are Llama's.
    Family("ministral", "Ministral", mistral),  # transformers saves a Mistral with layer_types so.
    Family("smollm3", "SmolLM3", smollm3, Architecture("smollm3", paired=True)),
    Family("phi3", "Phi-3 or 4", phi3, _PHI3_GGUF),
)
