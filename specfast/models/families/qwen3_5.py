"""Qwen3.5 and its successors, in which most layers are recurrent. They are dense or have experts."""

from dataclasses import replace

from specfast.checkpoint.fields import Fields
from specfast.models.config import Layer, ModelConfig, NormConfig, Recurrence
from specfast.models.families.common import head_count
from specfast.models.families.experts import with_experts
from specfast.models.families.llama import llama_like

_TYPES = "linear_attention", "full_attention"
_WIDEST = 128  # A GPU holds a head's whole state in registers.


def qwen3_5(config: Fields) -> ModelConfig:
    config = config.with_defaults(partial_rotary_factor=0.25, num_key_value_heads=4)
    model, plain = (
        llama_like(config, 256, 32768, partial_rope=True),
        NormConfig("rms", config.number("rms_norm_eps", 1e-6)),
    )
    norm, mlp, count = replace(plain, offset=1), model.layers[0].mlp, len(model.layers)
    heads = (head_count(config, f"linear_num_{kind}_heads") for kind in ("key", "value"))
    dims = (config.size(f"linear_{kind}_head_dim", most=_WIDEST) for kind in ("key", "value"))
    recurrence = Recurrence(
        next(heads),
        next(heads),
        next(dims),
        next(dims),
        config.size("linear_conv_kernel_dim", 4, most=8),
        plain,
    )
    if recurrence.value_heads % recurrence.key_heads or mlp.activation != "silu":
        raise config.refuse("its recurrent layers need SiLU, and equally many value heads for each key head")
    attention, interval = (
        replace(model.mixers[0], qk_norm=norm, gated=True),
        config.size("full_attention_interval", 4),
    )
    types = config.get("layer_types", [_TYPES[(index + 1) % interval == 0] for index in range(count)])
    if (
        not isinstance(types, list)
        or len(types) != count
        or any(each not in _TYPES for each in types)
        or _TYPES[1] not in types
    ):
        raise config.refuse(
            f"layer_types must name one of {_TYPES} for each of its {count} layers, and one must attend"
        )
    layers = tuple(Layer(norm, attention if each == _TYPES[1] else recurrence, norm, mlp) for each in types)
    return replace(model, layers=layers, final_norm=norm)


def qwen3_5_moe(config: Fields) -> ModelConfig:
    width = config.size("moe_intermediate_size")
    model = qwen3_5(Fields({**config.values, "intermediate_size": width}, config.model))
    mlp = with_experts(
        config, model.layers[0].mlp, width, "chosen", config.size("shared_expert_intermediate_size")
    )
    return replace(model, layers=tuple(replace(layer, mlp=mlp) for layer in model.layers))
