"""The record of a family, and the config keys that several families share."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from specfast.backends.base import Activation, Scoring
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import Architecture
from specfast.models.config import ModelConfig
from specfast.models.layers.attention import AttentionConfig
from specfast.models.layers.moe import MoeConfig
from specfast.models.rope import LAYER_TYPES, read_rope

_MAX_LAYERS = _MAX_HEADS = 4096
_MAX_EXPERTS = 1024
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"),
    "relu": "relu",
}


class Family(NamedTuple):
    model_type: str
    title: str  # The name that users know it by.
    describe: Callable[[Fields], ModelConfig]
    gguf: Architecture | None = None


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


def sliding_layers(config: Fields, default: list[bool]) -> list[bool]:
    """Returns whether each layer slides, by `layer_types` if the config has that."""
    types = config.get("layer_types")
    known = LAYER_TYPES
    if types is None:
        return default
    if not isinstance(types, list) or len(types) != len(default) or any(kind not in known for kind in types):
        raise config.refuse(f"layer_types must name one of {known} for each of its {len(default)} layers")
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
    if any(sliding := sliding_layers(config, default)):
        context = model.default_context or model.context
        rope = read_rope(config, mixers[0].head_dim, context, "sliding_attention")
        for index in compress(range(len(mixers)), sliding):
            mixers[index] = replace(mixers[index], window=window, rope=mixers[index].rope and rope)
    return model.with_mixers(mixers)


def read_experts(config: Fields, width_key: str, scoring: Scoring) -> MoeConfig:
    count_key = "num_experts" if config.get("num_experts") else "num_local_experts"
    count = config.size(count_key, most=_MAX_EXPERTS)
    top_k = config.size("num_experts_per_tok", most=count)
    return MoeConfig(count, top_k, scoring, config.size(width_key), activation(config, "hidden_act", "silu"))
