"""Gemma 3, which has a norm before and after each sublayer, and mostly sliding layers."""

import math
from dataclasses import replace

from specfast.checkpoint.fields import Fields
from specfast.models.config import Layer, ModelConfig, NormConfig, TensorNames
from specfast.models.families.common import sliding_layers, sliding_window
from specfast.models.families.llama import llama_like
from specfast.models.rope import read_rope

_DEFAULTS = {
    **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
    **{
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
}


def gemma3(config: Fields) -> ModelConfig:
    own = {
        "hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh"),
        "rope_theta": config.get("rope_theta", 1e6),
    }
    config = Fields({**_DEFAULTS, **config.values, **own}, config.model)
    model, pattern = (
        llama_like(config, head_dim=256, context=131072),
        config.size("sliding_window_pattern", 6),
    )
    unscaled = Fields(
        {**config.values, "rope_scaling": None, "rope_theta": config.get("rope_local_base_freq", 1e4)},
        config.model,
    )
    plain = NormConfig("rms", config.number("rms_norm_eps", 1e-6), offset=1)
    full = replace(model.mixers[0], qk_norm=plain, scale=config.number("query_pre_attn_scalar", 256) ** -0.5)
    local = replace(
        full,
        rope=read_rope(unscaled, model.head_dim, model.context, "sliding_attention"),
        window=sliding_window(config, model.context),
    )

    # Gemma multiplies its embeddings by the root of their width. Dividing all else in the residual by that
    # gives the same logits without a further op, and keeps the residual within float16.
    before, after = (
        replace(plain, eps=plain.eps / model.hidden),
        replace(plain, factor=1 / math.sqrt(model.hidden)),
    )
    slides = sliding_layers(config, [(index + 1) % pattern != 0 for index in range(len(model.layers))])
    layers = tuple(
        Layer(before, local if each else full, before, model.layers[0].mlp, after) for each in slides
    )
    names = TensorNames(mlp_norm="pre_feedforward_layernorm")
    # A factor of 8 in its RoPE scaling is already counted in its context.
    context = model.default_context or model.context
    return replace(
        model, layers=layers, final_norm=before, names=names, context=context, scaled_residual=True
    )
