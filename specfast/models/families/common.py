"""Reads the config keys that several families share."""

from dataclasses import replace
from itertools import compress

from specfast.backends.base import Activation
from specfast.checkpoint.fields import Fields
from specfast.models.config import ModelConfig
from specfast.models.rope import LAYER_TYPES, read_rope

_MAX_LAYERS = _MAX_HEADS = 4096
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"),
    "relu": "relu",
}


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
    types, known = config.get("layer_types"), LAYER_TYPES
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
    mixers, window = model.mixers, sliding_window(config, model.context)
    if any(sliding := sliding_layers(config, default)):
        rope = read_rope(config, model.head_dim, model.default_context or model.context, "sliding_attention")
        for index in compress(range(len(mixers)), sliding):
            mixers[index] = replace(mixers[index], window=window, rope=mixers[index].rope and rope)
    return model.with_mixers(mixers)
