"""Reads the config keys that several families share."""

from dataclasses import replace

from specfast.backends.base import Activation
from specfast.checkpoint.fields import Fields
from specfast.models.config import ModelConfig

_MAX_LAYERS = 4096
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"),
    "relu": "relu",
}


def layer_count(config: Fields, key: str = "num_hidden_layers") -> int:
    return config.size(key, most=_MAX_LAYERS)


def activation(config: Fields, key: str, default: str) -> Activation:
    name = str(config.get(key, default))
    if name not in _ACTIVATIONS:
        raise config.refuse(
            f"the activation {name!r} ({key}) is not supported, only {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def sliding_layers(config: Fields, default: list[bool]) -> list[bool]:
    """Returns whether each layer slides, by `layer_types` if the config has that."""
    types, known = config.get("layer_types"), ("full_attention", "sliding_attention")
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
    """Gives the sliding layers their window. `default` says which they are if `layer_types` does not."""
    window, pairs = (
        sliding_window(config, model.context),
        zip(model.mixers, sliding_layers(config, default), strict=True),
    )
    return model.with_mixers([replace(mixer, window=window) if slides else mixer for mixer, slides in pairs])
