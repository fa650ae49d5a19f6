"""Gemma 3, which has a norm before and after each sublayer, and mostly sliding layers."""

import math
from dataclasses import replace
from typing import Any

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import OLLAMAS_VISION, Architecture, head_dim
from specfast.checkpoint.tensors import StoredTensor
from specfast.models.config import ModelConfig, TensorNames
from specfast.models.families.common import Family, llama_like, sliding_layers, sliding_window
from specfast.models.layers.attention import AttentionConfig
from specfast.models.layers.norm import NormConfig
from specfast.models.rope import LAYER_TYPES, read_rope

_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GGUF_KEYS = {
    "sliding_window": "attention.sliding_window",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "rope_local_base_freq": "rope.freq_base_swa",
}


def gemma3(config: Fields) -> ModelConfig:
    config = config.with_defaults(**_DEFAULTS).with_values(
        hidden_act=config.get("hidden_activation", "gelu_pytorch_tanh"),
        rope_theta=config.get("rope_theta", 1e6),
    )
    model = llama_like(config, head_dim=256, context=131072)
    norm = NormConfig("rms", config.number("rms_norm_eps", 1e-6), offset=1)
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    full = replace(model.of_kind(AttentionConfig)[0], qk_norm=norm, scale=scale)
    unscaled = config.with_values(rope_scaling=None, rope_theta=config.get("rope_local_base_freq", 1e4))
    local = replace(
        full,
        rope=read_rope(unscaled, full.head_dim, model.context, "sliding_attention"),
        window=sliding_window(config, model.context),
    )
    pattern = config.size("sliding_window_pattern", 6)
    sliding = sliding_layers(config, [(index + 1) % pattern != 0 for index in range(len(model.layers))])
    model = model.with_mixers([local if slides else full for slides in sliding])

    # Gemma multiplies its embeddings by the root of their width. Dividing all else in the residual by that
    # gives the same logits without a further op, and keeps the residual within float16.
    input_norm = replace(norm, eps=norm.eps / model.hidden)
    result_norm = replace(norm, factor=1 / math.sqrt(model.hidden))
    return replace(
        model.with_layers(input_norm=input_norm, result_norm=result_norm),
        final_norm=input_norm,
        names=TensorNames(input_norms=("input_layernorm", "pre_feedforward_layernorm")),
        context=model.default_context or model.context,  # This already counts its RoPE's factor of 8.
        scaled_residual=True,
    )


class _Gguf(Architecture):
    def config(self, metadata: Fields, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
        """The file lacks the scale of the scores. Only the 27B, of 62 layers, has an unusual one."""
        scalar = head_dim(metadata)
        if metadata.get("block_count") == 62:
            scalar = metadata.size("embedding_length") // metadata.size("attention.head_count")
        config = super().config(metadata, tensors) | {"query_pre_attn_scalar": scalar}
        if isinstance(pattern := config.get("sliding_window_pattern"), list):
            del config["sliding_window_pattern"]
            config["layer_types"] = [LAYER_TYPES[bool(slides)] for slides in pattern]
        return config | _ollamas_keys(metadata, config)


def _ollamas_keys(metadata: Fields, config: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that Ollama's converter has named differently, left out or got wrong."""
    keys = {}
    if metadata.get("rope.local.freq_base"):
        keys["rope_local_base_freq"] = metadata.get("rope.local.freq_base")
    if metadata.get("rope.global.freq_base"):
        keys["rope_theta"] = metadata.get("rope.global.freq_base")
        keys["final_logit_softcapping"] = None  # Those early files claim Gemma 2's, which no Gemma 3 has.
    if metadata.get("vision.block_count") and not config["rope_scaling"]:  # Each model with vision has this.
        keys["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return keys


_GGUF = _Gguf(
    "gemma3", {"ffn_norm": "pre_feedforward_layernorm"}, _GGUF_KEYS, norm_offset=1, ignored=OLLAMAS_VISION
)
FAMILIES = (Family("gemma3", "Gemma 3", gemma3, _GGUF),)
