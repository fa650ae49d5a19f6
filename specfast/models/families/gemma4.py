"""Gemma 4. Its global layers have wider heads. It may have experts, shared caches and per-layer inputs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from specfast.backends.base import SOFTCAP
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import OLLAMAS_VISION, Architecture
from specfast.checkpoint.gguf.tensors import GgufTensor
from specfast.checkpoint.tensors import StoredTensor
from specfast.models.config import LayerConfig, ModelConfig, TensorNames
from specfast.models.families.common import (
    NEUTRAL,
    Family,
    activation,
    layer_count,
    llama_like,
    read_experts,
    sliding_layers,
    sliding_window,
)
from specfast.models.layers.attention import AttentionConfig
from specfast.models.layers.base import SublayerConfig
from specfast.models.layers.mlp import MlpConfig
from specfast.models.layers.norm import NormConfig
from specfast.models.layers.parallel_moe import ParallelMoeConfig
from specfast.models.layers.per_layer import PerLayerConfig, PerLayerGateConfig
from specfast.models.rope import LAYER_TYPES, read_rope

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_BY_LAYER = {"head_dim", "num_key_value_heads"}  # Only these keys may differ from layer to layer.
_OTHER_MODALITIES = "model.audio_", "model.vision_", "model.embed_audio.", "model.embed_vision."
_KEYS_AS_VALUES = "self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj"
_EXPERT = tuple(f"experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))
_NEUTRAL = {
    key: value
    for key, value in NEUTRAL.items()
    if key not in ("final_logit_softcapping", "use_bidirectional_attention")
}


def gemma4(config: Fields) -> ModelConfig:
    config = config.with_defaults(**_DEFAULTS)
    count = layer_count(config)
    sliding = _sliding(config)
    own = count - config.size("num_kv_shared_layers", 0, least=0, most=count - 1)
    # The layers from `own` on read the cache of the last layer of their type before them.
    last_of_type = {slides: index for index, slides in enumerate(sliding[:own])}
    if set(sliding) != last_of_type.keys():
        raise config.refuse("its num_kv_shared_layers leave a type of layer with no cache to share")
    return gemma4_decoder(config, {index: last_of_type[sliding[index]] for index in range(own, count)})


def gemma4_decoder(config: Fields, shared: Mapping[int, int]) -> ModelConfig:
    """Describes a decoder in which each layer in `shared` reads the cache of the layer given for it."""
    config = config.with_defaults(**_DEFAULTS)
    config = config.with_values(
        hidden_act=config.get("hidden_activation", "gelu_pytorch_tanh"),
        mlp_bias=False,
        rope_parameters=config.get("rope_parameters", _DEFAULTS["rope_parameters"]),
    )
    if config.get("use_bidirectional_attention", "vision") != "vision":
        raise config.refuse("use_bidirectional_attention makes it an encoder, which cannot generate")
    if (cap := config.get("final_logit_softcapping")) not in (None, SOFTCAP):
        raise config.refuse(f"final_logit_softcapping = {cap!r} is not supported, only {SOFTCAP:g}")
    model = llama_like(config, context=131072)
    norm = NormConfig("rms", config.number("rms_norm_eps", 1e-6))
    per_layer = _per_layer(config, norm)
    layers = tuple(
        LayerConfig(
            replace(attention, qk_norm=norm, shared_layer=shared.get(index)),
            _mlp(config, norm, doubled=index in shared and config.flag("use_double_wide_mlp")),
            input_norm=norm,
            result_norm=norm,
            extra=PerLayerGateConfig(per_layer, index) if per_layer else None,
        )
        for index, attention in enumerate(_attentions(config, model.context))
    )
    # Published checkpoints keep the projections that a layer with a shared cache does not use.
    unused = (f"model.layers.{index}.self_attn.{part}_" for index in shared for part in "kv")
    return replace(
        model,
        layers=layers,
        embedding_scale=math.sqrt(model.hidden),
        per_layer=per_layer,
        head_activation="softcap" if cap else "none",
        names=TensorNames(
            input_norms=("input_layernorm", "pre_feedforward_layernorm"),
            layer_scale="layer_scalar",
            ignored=(*_OTHER_MODALITIES, *unused),
        ),
    )


def _sliding(config: Fields) -> list[bool]:
    """Returns whether each layer slides. As in transformers, the last never does."""
    usual = [(index + 1) % 6 != 0 for index in range(layer_count(config))]
    return [*sliding_layers(config, usual)[:-1], False]


def _heads_by_layer(config: Fields) -> list[Fields]:
    """Returns the config as each layer sees it. Older configs describe the global layers by two keys."""
    sliding = _sliding(config)
    if "per_layer_config" not in config.values:
        wide = config.with_values(head_dim=config.get("global_head_dim", 512))
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            wide = wide.with_values(num_key_value_heads=config.get("num_global_key_value_heads"))
        return [config if slides else wide for slides in sliding]
    sections = Fields(config.section("per_layer_config"), config.model)
    layers = [config] * len(sliding)
    for key in sections.values:
        if not key.isdecimal() or int(key) >= len(layers) or sections.section(key).keys() - _BY_LAYER:
            raise config.refuse(
                f"its per_layer_config may only give a layer {' and '.join(sorted(_BY_LAYER))}"
            )
        layers[int(key)] = config.with_values(**sections.section(key))
    return layers


def _attentions(config: Fields, context: int) -> list[AttentionConfig]:
    by_type: dict[bool, AttentionConfig] = {}
    attentions = []
    for own, slides in zip(_heads_by_layer(config), _sliding(config), strict=True):
        (attention,) = llama_like(own.with_values(num_hidden_layers=1)).of_kind(AttentionConfig)
        if slides not in by_type:
            by_type[slides] = replace(
                attention,
                rope=read_rope(config, attention.head_dim, context, LAYER_TYPES[slides]),
                window=sliding_window(config, context) if slides else None,
                scale=1.0,
                value_norm=True,
                qkv_names=_KEYS_AS_VALUES
                if config.flag("attention_k_eq_v") and not slides
                else attention.qkv_names,
            )
        if replace(attention.cache_spec, window=by_type[slides].window) != by_type[slides].cache_spec:
            raise config.refuse("its per_layer_config gives layers of one type different heads")
        attentions.append(by_type[slides])
    return attentions


def _mlp(config: Fields, norm: NormConfig, doubled: bool) -> SublayerConfig:
    width = config.size("intermediate_size") * (2 if doubled else 1)
    dense = MlpConfig(width, activation(config, "hidden_act", ""))
    if not config.flag("enable_moe_block"):
        return dense
    config = config.with_values(num_experts_per_tok=config.get("top_k_experts"))
    moe = replace(
        read_experts(config, "moe_intermediate_size", "chosen"),
        gains_name="router.per_expert_scale",
        router_name="router.proj",
        expert_names=_EXPERT,
        stacked_router=(),
        stacked_gate_up=("experts.gate_up_proj",),
        stacked_down=("experts.down_proj",),
    )
    return ParallelMoeConfig(dense, moe, norm)


def _per_layer(config: Fields, norm: NormConfig) -> PerLayerConfig | None:
    if not (width := config.size("hidden_size_per_layer_input", 0, least=0)):
        return None
    vocabulary = config.size("vocab_size_per_layer_input", 262144)
    return PerLayerConfig(layer_count(config), width, vocabulary, norm, activation(config, "hidden_act", ""))


def gemma4_unified(config: Fields) -> ModelConfig:
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262144)
    return gemma4(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


_GGUF_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    **dict(zip(("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), _EXPERT, strict=True)),
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_GGUF_ENDINGS = {  # These tensors belong to no module, so their names have no ".weight".
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # This is Ollama's name for it.
}
_GGUF_KEYS = {
    "sliding_window": "attention.sliding_window",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "top_k_experts": "expert_used_count",
}
_STOPPED = 1e29  # The converter divides each frequency that "proportional" RoPE stops by more than this.


class Gemma4Gguf(Architecture):
    def tensors(self, metadata: Fields, stored: Mapping[str, GgufTensor]) -> dict[str, StoredTensor]:
        """For experts in NVFP4, the converter has multiplied each one's gain into its factor."""
        found = super().tensors(metadata, stored)
        for name, tensor in stored.items():
            if name.endswith(".ffn_down_exps.weight") and tensor.factors:
                gains = self.original_name(metadata, name.replace(".weight", ".scale"))
                found[gains] = StoredTensor.whole(torch.ones(tensor.count).__getitem__, "F32", [tensor.count])
        return found

    def original_name(self, metadata: Fields, name: str) -> str:
        for ending, original in _GGUF_ENDINGS.items():
            if name.endswith(f".{ending}"):
                return super().original_name(metadata, name.removesuffix(ending)) + original
        return super().original_name(metadata, name)

    def config(self, metadata: Fields, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
        sliding = metadata.listed("attention.sliding_window_pattern")
        kv_heads = metadata.listed("attention.head_count_kv")
        widths = metadata.listed("feed_forward_length")
        if (
            len(sliding) != metadata.get("block_count")
            or len(kv_heads) not in (1, len(sliding))
            or not widths
        ):
            raise metadata.refuse("its metadata does not describe each layer")
        divisors = tensors.pop("rope_freqs.weight", None)
        if divisors is None or not ((divisors[:] == 1) | (divisors[:] > _STOPPED)).all():
            raise metadata.refuse("its rope_freqs are not those of Gemma 4's RoPE")
        wide = {"head_dim": metadata.size("attention.key_length"), "num_key_value_heads": kv_heads[-1]}
        first_global = sliding.index(False) if False in sliding else len(sliding) - 1
        table = tensors.get("model.embed_tokens_per_layer.weight")
        return super().config(metadata, tensors) | {
            "layer_types": [LAYER_TYPES[bool(slides)] for slides in sliding],
            "head_dim": metadata.size("attention.key_length_swa"),
            "num_key_value_heads": kv_heads[0],
            "per_layer_config": {str(index): wide for index, slides in enumerate(sliding) if not slides},
            "attention_k_eq_v": f"model.layers.{first_global}.self_attn.v_proj.weight" not in tensors,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "enable_moe_block": bool(metadata.get("expert_count")),
            "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": table.shape[0] if table else None,
            "partial_rotary_factor": None,
            "rope_scaling": None,
            "rope_parameters": {
                "sliding_attention": {"rope_theta": metadata.get("rope.freq_base_swa", 1e4)},
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": metadata.get("rope.freq_base", 1e6),
                    "partial_rotary_factor": int((divisors[:] == 1).sum()) / divisors.shape[0],
                },
            },
        }


_OLLAMAS_ENCODERS = *OLLAMAS_VISION, "a.", "model.vision_tower."
GGUF = Gemma4Gguf("gemma4", _GGUF_NAMES, _GGUF_KEYS, ignored=_OLLAMAS_ENCODERS)
FAMILIES = (
    Family("gemma4", "Gemma 4", gemma4, GGUF, _NEUTRAL),
    Family("gemma4_unified", "Gemma 4", gemma4_unified, neutral=_NEUTRAL),
)
