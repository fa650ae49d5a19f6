"""Qwen3-Next, and Qwen3.5 to 3.8, in which most layers are recurrent. They are dense or have experts."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from specfast.backends.base import Scoring
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import OLLAMAS_VISION, Architecture
from specfast.checkpoint.gguf.tensors import GgufTensor
from specfast.checkpoint.tensors import StoredTensor
from specfast.models.config import ModelConfig
from specfast.models.families.common import (
    Family,
    activation,
    head_count,
    llama_like,
    read_experts,
    with_sparse_layers,
)
from specfast.models.layers.attention import AttentionConfig
from specfast.models.layers.delta_net import DeltaNetConfig
from specfast.models.layers.moe import MoeConfig
from specfast.models.layers.norm import NormConfig

_RECURRENT = "linear_attention"
_ATTENTION = "full_attention"
_MAX_HEAD_DIM = 128  # A GPU holds a recurrent head's whole state in registers.
_SHARED_EXPERT = {part: f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")}
_GGUF_NAMES = {
    "ssm_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt_bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **{f"ffn_{part}_shexp": name for part, name in _SHARED_EXPERT.items()},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}
_GGUF_KEYS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "full_attention_interval": "full_attention_interval",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_APART = "gguf_projections_apart"  # The reader of a GGUF file sets this key, which no config.json has.


def qwen3_5(config: Fields, interleaved: bool = False) -> ModelConfig:
    config = config.with_defaults(partial_rotary_factor=0.25, num_key_value_heads=4)
    model = llama_like(config, head_dim=256, context=32768, partial_rope=True)
    norm = NormConfig("rms", config.number("rms_norm_eps", 1e-6), offset=1)
    delta_net = DeltaNetConfig(
        key_heads=head_count(config, "linear_num_key_heads"),
        value_heads=head_count(config, "linear_num_value_heads"),
        key_dim=config.size("linear_key_head_dim", most=_MAX_HEAD_DIM),
        value_dim=config.size("linear_value_head_dim", most=_MAX_HEAD_DIM),
        taps=config.size("linear_conv_kernel_dim", 4, most=8),
        norm=replace(norm, offset=0),
        interleaved=interleaved,
    )
    if delta_net.value_heads % delta_net.key_heads or activation(config, "hidden_act", "silu") != "silu":
        raise config.refuse("its recurrent layers need SiLU, and equally many value heads for each key head")
    attention = replace(model.of_kind(AttentionConfig)[0], qk_norm=norm, gated=True)
    types = _layer_types(config, len(model.layers))
    model = model.with_mixers([attention if kind == _ATTENTION else delta_net for kind in types])
    return replace(model.with_layers(input_norm=norm), final_norm=norm)


def _layer_types(config: Fields, count: int) -> list[str]:
    known = _RECURRENT, _ATTENTION
    interval = config.size("full_attention_interval", 4)
    default = [_RECURRENT if (index + 1) % interval else _ATTENTION for index in range(count)]
    types = config.get("layer_types", default)
    if (
        not isinstance(types, list)
        or len(types) != count
        or any(kind not in known for kind in types)
        or _ATTENTION not in types
    ):
        raise config.refuse(
            f"layer_types must name one of {known} for each of its {count} layers, and one must attend"
        )
    return types


def qwen3_5_moe(config: Fields) -> ModelConfig:
    model = qwen3_5(config.with_values(intermediate_size=config.size("moe_intermediate_size")))
    return model.with_layers(mlp=_experts(config, "chosen"))


def qwen3_next(config: Fields) -> ModelConfig:
    config = config.with_defaults(num_key_value_heads=2, num_experts_per_tok=10, intermediate_size=5632)
    model = qwen3_5(config, interleaved=not config.flag(_APART))
    scoring: Scoring = "chosen" if config.flag("norm_topk_prob", True) else "all"
    return with_sparse_layers(config, model, _experts(config, scoring))


def _experts(config: Fields, scoring: Scoring) -> MoeConfig:
    shared = MoeConfig(
        experts=1,
        top_k=1,
        scoring="sigmoid",
        width=config.size("shared_expert_intermediate_size"),
        activation="silu",
        router_name="mlp.shared_expert_gate",
        expert_names=tuple(_SHARED_EXPERT.values()),
    )
    return replace(read_experts(config, "moe_intermediate_size", scoring), shared=shared)


def _layers_without_mtp(metadata: Fields) -> int:
    return metadata.size("block_count") - metadata.size("nextn_predict_layers", 0, least=0)


class _Gguf(Architecture):
    """The file counts the MTP layers among its blocks, and has the value heads in another order."""

    def config(self, metadata: Fields, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
        count = _layers_without_mtp(metadata)
        value_dim = metadata.size("ssm.inner_size") // metadata.size("ssm.time_step_rank")
        config = super().config(metadata, tensors)
        if isinstance(
            kv_heads := metadata.get("attention.head_count_kv"), list
        ):  # Ollama lists each layer's.
            config["layer_types"] = [_ATTENTION if heads else _RECURRENT for heads in kv_heads[:count]]
            config["num_key_value_heads"] = next(filter(None, kv_heads), 0)
        if isinstance(flags := metadata.get("attention.recurrent_layers"), list):
            config["layer_types"] = [_RECURRENT if flag else _ATTENTION for flag in flags[:count]]
        return config | {"num_hidden_layers": count, "linear_value_head_dim": value_dim}

    def original_name(self, metadata: Fields, name: str) -> str:
        name = re.sub(r"ssm_dt(\.bias)?$", "ssm_dt_bias", name)
        if block := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
            mtp_layer = int(block[1]) - _layers_without_mtp(metadata)
            if block[2].startswith("nextn."):
                name = block[2].replace("nextn.", "mtp.")
            elif mtp_layer >= 0:
                name = f"mtp.layers.{mtp_layer}.{block[2]}"
        return super().original_name(metadata, name)

    def fused_parts(
        self, metadata: Fields, layer: str, part: str, rows: int, stored: Mapping[str, GgufTensor]
    ) -> dict[str, int]:
        if part == "attn_qkv_gate":
            gates = metadata.size("ssm.inner_size")
            return {"ssm_qkv": rows - gates, "attn_gate": gates}
        if part == "ssm_beta_alpha":
            return {"ssm_beta": rows // 2, "ssm_alpha": rows - rows // 2}
        if part == "attn_qkv" and f"{layer}.ssm_a" in stored:  # Both kinds of mixer use this name.
            return {"ssm_qkv": rows}
        return super().fused_parts(metadata, layer, part, rows, stored)

    def reordered(self, metadata: Fields, name: str, tensor: GgufTensor) -> GgufTensor:
        if not re.search(r"\.(ssm_(?!norm)|attn_gate\.)", name):
            return tensor
        key_heads = metadata.size("ssm.group_count")
        group = metadata.size("ssm.time_step_rank") // key_heads

        def grouped(places: np.ndarray) -> np.ndarray:
            """In the file the key heads take turns. In the checkpoint each has its value heads together."""
            return places.reshape(group, key_heads, -1).swapaxes(0, 1).ravel()

        if ".ssm_out." in name:
            return replace(tensor, columns=grouped(np.arange(tensor.shape[-1])))
        first = (
            2 * key_heads * metadata.size("ssm.state_size") if re.search(r"\.ssm_(qkv|conv1d)\.", name) else 0
        )
        return replace(tensor, rows=np.concatenate([tensor.rows[:first], grouped(tensor.rows[first:])]))

    def restored(self, name: str, tensor: StoredTensor) -> StoredTensor:
        if name.endswith(".ssm_a"):
            return tensor.mapped(lambda rate: rate.float().neg().log())
        if ".ssm_conv1d." in name:
            return tensor.mapped(lambda taps: taps, (tensor.shape[0], 1, *tensor.shape[1:]))
        if ".ffn_gate_inp_shexp." in name and len(tensor.shape) == 1:
            return tensor.mapped(lambda row: row, (1, *tensor.shape))
        is_unchanged = ".ssm_norm." in name or name == "mtp.norm.weight"  # The second name is Ollama's.
        return tensor if is_unchanged else super().restored(name, tensor)


class _NextGguf(_Gguf):
    """The file keeps the order of the value heads. It has some of the fused projections taken apart."""

    def config(self, metadata: Fields, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
        return super().config(metadata, tensors) | {_APART: True}

    def tensors(self, metadata: Fields, stored: Mapping[str, GgufTensor]) -> dict[str, StoredTensor]:
        """Sorts the rows of those that are still interleaved, which gives the fused tensors of Qwen3.5."""
        key_heads = metadata.size("ssm.group_count")
        key_dim = metadata.size("ssm.state_size")
        value_width = metadata.size("ssm.inner_size") // key_heads
        group = metadata.size("ssm.time_step_rank") // key_heads
        interleaved = {
            "ssm_in": ("attn_qkv_gate", [key_dim, key_dim, value_width, value_width]),
            "ssm_ba": ("ssm_beta_alpha", [group, group]),
        }
        found = dict(stored)
        for name, tensor in stored.items():
            if (part := name.removesuffix(".weight").rpartition(".")[2]) in interleaved:
                fused, widths = interleaved[part]
                if len(tensor.rows) != key_heads * sum(widths):
                    raise tensor.misfit()
                parts = np.hsplit(found.pop(name).rows.reshape(key_heads, -1), np.cumsum(widths)[:-1])
                found[name.replace(part, fused)] = replace(tensor, rows=np.concatenate(parts, axis=None))
        return super().tensors(metadata, found)

    def reordered(self, metadata: Fields, name: str, tensor: GgufTensor) -> GgufTensor:
        return tensor


# Ollama may leave an MTP layer's stacked experts unconverted. Without them, only that layer is lost.
_IGNORED = *OLLAMAS_VISION, "mtp.layers.0.mlp.experts.gate_up_proj", "mtp.layers.0.mlp.experts.down_proj"
_GGUF = _Gguf("qwen35", _GGUF_NAMES, _GGUF_KEYS, norm_offset=1, ignored=_IGNORED, has_mtp=True)
FAMILIES = (
    Family("qwen3_5", "Qwen3.5", qwen3_5, _GGUF),
    Family("qwen3_5_moe", "Qwen3.5-MoE", qwen3_5_moe, replace(_GGUF, name="qwen35moe")),
    Family("qwen3_next", "Qwen3-Next", qwen3_next, replace(_NextGguf(**vars(_GGUF)), name="qwen3next")),
)
