"""Translates a GGUF architecture's keys and tensor names into those of its original checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.tensors import StoredTensor
from specfast.errors import ModelError

_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    **{f"ffn_{each}_exps": f"mlp.experts.{{}}.{each}_proj" for each in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
}
_LLAMA_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_GPT2_NAMES = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "blk": "h",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_GPT2_KEYS = {
    "n_layer": "block_count",
    "n_positions": "context_length",
    "n_embd": "embedding_length",
    "n_inner": "feed_forward_length",
    "n_head": "attention.head_count",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
}
_QWEN3_5_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ssm_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt_bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **{f"ffn_{each}_shexp": f"mlp.shared_expert.{each}_proj" for each in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}
_QWEN3_5_KEYS = _LLAMA_KEYS | {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "full_attention_interval": "full_attention_interval",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_SCALING = {
    "type": "rope_type",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    **dict.fromkeys(("attn_factor", "yarn_attn_factor"), "attention_factor"),
    **{key: key for key in ("factor", "original_context_length", "finetuned")},
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    names: Mapping[str, str] = field(default_factory=dict)  # These come before Llama's.
    keys: Mapping[str, str] = field(default_factory=_LLAMA_KEYS.copy)
    paired: bool = False  # Its queries and keys are stored with RoPE's pairs side by side.
    norm_offset: float = 0  # This has been added to its norms' weights.
    recurrent: bool = False  # It has gated DeltaNet layers, and perhaps MTP layers behind its own.

    def name(self, stored: str, own: Fields) -> str:
        """Returns a tensor's usual name. That of experts has a place for their number."""
        names = {"output": "lm_head", **_LLAMA_NAMES, **self.names}
        # Early files have the experts apart.
        if early := re.fullmatch(r"(.*ffn_[a-z]+)\.(\d+)\.weight", stored):
            return self.name(f"{early[1]}_exps.weight", own).format(early[2])
        if self.recurrent and (block := re.fullmatch(r"blk\.(\d+)\.(.+)", stored)):
            number, rest = int(block[1]) - _layer_count(own), block[2].replace("ssm_dt.bias", "ssm_dt_bias")
            if rest.startswith("nextn."):
                stored = rest.replace("nextn.", "mtp.")
            else:
                stored = f"blk.{block[1]}.{rest}" if number < 0 else f"mtp.layers.{number}.{rest}"
        return ".".join(names.get(part, part) for part in stored.split("."))


_WINDOWED = _LLAMA_KEYS | {"sliding_window": "attention.sliding_window"}
_ARCHITECTURES = {
    "llama": Architecture("llama", paired=True),
    "smollm3": Architecture("smollm3", paired=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe"),
    "qwen35": Architecture("qwen3_5", _QWEN3_5_NAMES, _QWEN3_5_KEYS, norm_offset=1, recurrent=True),
    "qwen35moe": Architecture("qwen3_5_moe", _QWEN3_5_NAMES, _QWEN3_5_KEYS, norm_offset=1, recurrent=True),
    "phi3": Architecture("phi3", {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}, _WINDOWED),
    "gemma3": Architecture(
        "gemma3",
        {
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        _WINDOWED | {"sliding_window_pattern": "attention.sliding_window_pattern"},
        norm_offset=1,
    ),
    "gpt2": Architecture("gpt2", _GPT2_NAMES, _GPT2_KEYS),
}
_MIXTRAL = Architecture(
    "mixtral",
    {
        f"ffn_{each}_exps": f"block_sparse_moe.experts.{{}}.w{n}"
        for n, each in enumerate(("gate", "down", "up"), start=1)
    },
    paired=True,
)


def architecture(model: str, name: object, experts: bool = False) -> Architecture:
    if (found := _ARCHITECTURES.get(str(name))) is None:
        raise ModelError(
            f"{model}: the GGUF architecture {name!r} is not supported, only {', '.join(_ARCHITECTURES)};"
            " try the model's original files, with quantize"
        )
    return _MIXTRAL if name == "llama" and experts else found


def head_dim(own: Fields) -> int:
    return own.size("attention.key_length", own.size("embedding_length") // own.size("attention.head_count"))


def _layer_count(own: Fields) -> int:
    return own.size("block_count") - own.size("nextn_predict_layers", 0, least=0)


def recurrence_sizes(own: Fields) -> tuple[int, int, int, int]:
    """Returns the numbers of key heads and of value heads, and the width of each."""
    heads = own.size("ssm.time_step_rank")
    return own.size("ssm.group_count"), heads, own.size("ssm.state_size"), own.size("ssm.inner_size") // heads


def _recurrent_config(own: Fields) -> dict[str, Any]:
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
    config: dict[str, Any] = {
        f"linear_{n}": size for n, size in zip(names, recurrence_sizes(own), strict=True)
    }
    count = _layer_count(own)
    if isinstance(flags := own.get("attention.recurrent_layers"), list):
        config["layer_types"] = ["linear_attention" if each else "full_attention" for each in flags[:count]]
    return config | {"num_hidden_layers": count}


def make_config(kind: Architecture, own: Fields, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
    """`own` has the architecture's metadata. The tensors that only describe RoPE are taken out."""
    config = {name: own.get(key) for name, key in kind.keys.items() if own.get(key)}
    size, matrices = head_dim(own), [each for each in tensors.values() if len(each.shape) == 2]
    if kind.model_type == "gemma3":  # The file does not have the scale, and only the 27B has one of its own.
        usual = own.size("embedding_length") // own.size("attention.head_count")
        config["query_pre_attn_scalar"] = usual if own.get("block_count") == 62 else size
    if kind.recurrent:
        config |= _recurrent_config(own)
    return config | {
        "model_type": kind.model_type,
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "attention_bias": "model.layers.0.self_attn.o_proj.bias" in tensors,
        "mlp_bias": "model.layers.0.mlp.down_proj.bias" in tensors,
        "head_dim": size,
        "norm_topk_prob": True,
        "partial_rotary_factor": own.size("rope.dimension_count", size) / size,
        "rope_scaling": _rope_scaling(own, tensors),
        "dtype": "float16" if all(each.dtype == "F16" for each in matrices) else "bfloat16",
    }


def _rope_scaling(own: Fields, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
    prefix = "rope.scaling."
    stored = {key.removeprefix(prefix): value for key, value in own.values.items() if key.startswith(prefix)}
    for key in stored.keys() - _SCALING.keys():
        raise own.refuse(f"{prefix}{key} in its metadata is not supported")
    scaling = {_SCALING[key]: value for key, value in stored.items() if value != "none"}
    if scaling.get("rope_type") == "yarn" and "attention_factor" in scaling:
        # The converter writes either the magnitude or a factor on it to one key. No magnitude is below 1.
        value = scaling.pop("attention_factor")
        is_factor = "yarn_attn_factor" not in stored or own.number(f"{prefix}yarn_attn_factor") < 1
        scaling["attn_factor" if is_factor else "attention_factor"] = value
    if own.get("rope.scale_linear", 1) != 1:
        scaling = {"rope_type": "linear", "factor": own.get("rope.scale_linear")}
    # Llama 3's scaling is stored as a divisor for each frequency, which is longrope with one list.
    for name, keys in (
        ("freqs", ("short", "long")),
        ("factors_short", ("short",)),
        ("factors_long", ("long",)),
    ):
        if divisors := tensors.pop(f"rope_{name}.weight", None):
            scaling |= {"rope_type": "longrope", **{f"{key}_factor": divisors[:].tolist() for key in keys}}
    return scaling
