"""The record of a family, and the decoder and the config keys that most families share."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from specfast.backends.base import Activation, Scoring
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import Architecture
from specfast.models.config import LayerConfig, ModelConfig
from specfast.models.layers.attention import AttentionConfig
from specfast.models.layers.mlp import MlpConfig
from specfast.models.layers.moe import MoeConfig
from specfast.models.layers.norm import NormConfig
from specfast.models.rope import LAYER_TYPES, read_rope

_MAX_LAYERS = _MAX_HEADS = 4096
_MAX_EXPERTS = 1024
_LONGEST_CONTEXT = 1 << 24  # Beyond this, float32 cannot tell positions apart.
_LONGEST_DEFAULT = 1 << 20  # Some configs give a huge number for "no limit".
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"),
    "relu": "relu",
}
# These keys change the maths unless they have these values. A family that has the maths leaves its key out.
NEUTRAL = {
    "add_cross_attention": False,
    "attention_chunk_size": 0,
    "attn_output_gate": True,
    "attn_logit_softcapping": 0,
    "dual_chunk_attention_config": {},
    "final_logit_softcapping": 0,
    "is_causal": True,
    "logit_scale": 1,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}


class Family(NamedTuple):
    model_type: str
    title: str  # The name that users know it by.
    describe: Callable[[Fields], ModelConfig]
    gguf: Architecture | None = None
    neutral: Mapping[str, object] = NEUTRAL  # A config with another value for one of these is refused.


def layer_count(config: Fields, key: str = "num_hidden_layers") -> int:
    return config.size(key, most=_MAX_LAYERS)


def head_count(config: Fields, key: str = "num_attention_heads") -> int:
    return config.size(key, most=_MAX_HEADS)


def activation(config: Fields, key: str, default: str) -> Activation:
    name = str(config.get(key, default))
    if name not in _ACTIVATIONS:
        raise config.refuse(
            f"the activation {name!r} ({key}) is not supported, only {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def llama_like(
    config: Fields,
    head_dim: int | None = None,
    context: int = 2048,
    qk_norm: bool = False,
    partial_rope: bool = False,
) -> ModelConfig:
    """Describes a decoder of Llama's layers. `head_dim` and `context` are the family's defaults."""
    hidden = config.size("hidden_size")
    heads = head_count(config)
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", head_dim or hidden // heads, most=4096)
    if heads % kv_heads:
        raise config.refuse(f"its {heads} attention heads cannot share {kv_heads} key-value heads evenly")
    if head_dim % 2:
        raise config.refuse(f"RoPE needs an even head_dim, not {head_dim}")
    context = config.size("max_position_embeddings", context)
    bias = config.flag("attention_bias")
    norm = NormConfig("rms", config.number("rms_norm_eps", 1e-6))
    rope = read_rope(config, head_dim, context, partial=partial_rope)
    attention = AttentionConfig(
        heads, kv_heads, head_dim, rope, qk_norm=norm if qk_norm else None, qkv_bias=bias, out_bias=bias
    )
    mlp = MlpConfig(
        config.size("intermediate_size"), activation(config, "hidden_act", "silu"), config.flag("mlp_bias")
    )
    return ModelConfig(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        context=min(max(context, rope.stretched), _LONGEST_CONTEXT),
        default_context=min(context, rope.long[0] if rope.long else _LONGEST_DEFAULT),
        layers=(LayerConfig(attention, mlp, norm),) * layer_count(config),
        final_norm=norm,
        tied=config.flag("tie_word_embeddings"),
    )


def sliding_layers(config: Fields, default: list[bool]) -> list[bool]:
    """Returns whether each layer slides, by `layer_types` if the config has that."""
    types = config.get("layer_types", [LAYER_TYPES[1] if slides else LAYER_TYPES[0] for slides in default])
    if (
        not isinstance(types, list)
        or len(types) != len(default)
        or any(kind not in LAYER_TYPES for kind in types)
    ):
        raise config.refuse(
            f"layer_types must name one of {LAYER_TYPES} for each of its {len(default)} layers"
        )
    return [kind == "sliding_attention" for kind in types]


def sliding_window(config: Fields, context: int) -> int | None:
    """Returns the window's size, or None if the config has none or it holds the whole context."""
    if config.get("sliding_window") is None:
        return None
    window = config.size("sliding_window")
    return window if window < context else None


def with_windows(config: Fields, model: ModelConfig, default: list[bool]) -> ModelConfig:
    """Gives the sliding layers their window and their RoPE.

    `default` says which they are if `layer_types` does not.
    """
    mixers = model.of_kind(AttentionConfig)
    window = sliding_window(config, model.context)
    if not any(sliding := sliding_layers(config, default)):
        return model
    rope = read_rope(config, mixers[0].head_dim, model.default_context or model.context, "sliding_attention")
    return model.with_mixers(
        [
            replace(mixer, window=window, rope=mixer.rope and rope) if slides else mixer
            for mixer, slides in zip(mixers, sliding, strict=True)
        ]
    )


def with_sparse_layers(config: Fields, model: ModelConfig, moe: MoeConfig) -> ModelConfig:
    """Gives experts to the layers that have them by Qwen's two keys. The others keep their MLP."""
    dense = config.token_ids("mlp_only_layers")
    step = config.size("decoder_sparse_step", 1)
    layers = (
        layer if index in dense or (index + 1) % step else replace(layer, mlp=moe)
        for index, layer in enumerate(model.layers)
    )
    return replace(model, layers=tuple(layers))


def read_experts(config: Fields, width_key: str, scoring: Scoring) -> MoeConfig:
    count_key = "num_experts" if config.get("num_experts") else "num_local_experts"
    count = config.size(count_key, most=_MAX_EXPERTS)
    top_k = config.size("num_experts_per_tok", most=count)
    return MoeConfig(count, top_k, scoring, config.size(width_key), activation(config, "hidden_act", "silu"))
