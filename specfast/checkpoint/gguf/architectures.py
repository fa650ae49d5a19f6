"""Undoes llama.cpp's converter: it turns a GGUF file's keys and tensors into those of the checkpoint.

Each family lists its own architectures. What most of them share is here, and is Llama's.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.tensors import GgufTensor
from specfast.checkpoint.tensors import StoredTensor

OLLAMAS_VISION = "v.", "mm."  # Its files have the vision encoder among the model's tensors.
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "output_norm": "model.norm",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_SCALING = {
    "type": "rope_type",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_log_multiplier": "mscale_all_dim",
    **dict.fromkeys(("attn_factor", "yarn_attn_factor"), "attention_factor"),
    **{key: key for key in ("factor", "original_context_length", "finetuned")},
}


@dataclass(frozen=True)
class Architecture:
    """A family whose conversion does more than the fields can say overrides the methods.

    In each method, `metadata` has the file's keys for this architecture, without their prefix.
    """

    name: str  # The value of general.architecture.
    names: Mapping[str, str] = field(default_factory=dict)  # From a part of a GGUF name to the checkpoint's.
    keys: Mapping[str, str] = field(default_factory=dict)  # From a key of config.json to the GGUF's.
    paired: bool = False  # Its queries and keys are stored with RoPE's pairs side by side.
    norm_offset: float = 0  # This has been added to its norms' weights.
    needs_experts: bool = False  # Without experts, a file of this name is of another architecture.
    ignored: tuple[str, ...] = ()  # Tensors with these prefixes belong to another model.
    has_mtp: bool = False  # Its models come with an MTP layer, which may be in a file of its own.

    def config(self, metadata: Fields, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
        """Returns the config.json. The tensors that only describe RoPE are taken out of `tensors`."""
        keys = {**_KEYS, **self.keys}
        size = head_dim(metadata)
        half_precision = all(tensor.dtype == "F16" for tensor in tensors.values() if len(tensor.shape) == 2)
        return {name: metadata.get(key) for name, key in keys.items() if metadata.get(key)} | {
            "tie_word_embeddings": "lm_head.weight" not in tensors,
            "attention_bias": "model.layers.0.self_attn.o_proj.bias" in tensors,
            "mlp_bias": "model.layers.0.mlp.down_proj.bias" in tensors,
            "head_dim": size,
            "norm_topk_prob": True,
            "partial_rotary_factor": metadata.size("rope.dimension_count", size) / size,
            "rope_scaling": _rope_scaling(metadata, tensors),
            "dtype": "float16" if half_precision else "bfloat16",
        }

    def tensors(self, metadata: Fields, stored: Mapping[str, GgufTensor]) -> dict[str, StoredTensor]:
        """Returns the checkpoint's tensors under their own names, without reading them."""
        found = {}
        for fused_name, fused in stored.items():
            layer, _, part = fused_name.rpartition(".")[0].rpartition(".")
            sizes = self.fused_parts(metadata, layer, part, len(fused.rows), stored)
            if min(sizes.values()) < 1:
                raise fused.misfit()
            for piece, rows in zip(
                sizes, np.split(fused.rows, np.cumsum([*sizes.values()])[:-1]), strict=True
            ):
                name = fused_name.replace(part, piece)
                try:
                    tensor = self.reordered(metadata, name, replace(fused, rows=rows))
                except ValueError as error:
                    raise fused.misfit() from error
                original_name = self.original_name(metadata, name)
                for expert, matrix in enumerate(tensor.stored()):
                    found[original_name.replace("{}", str(expert))] = self.restored(name, matrix)
        return found

    def original_name(self, metadata: Fields, name: str) -> str:
        """Returns a tensor's name in the checkpoint. That of experts has braces for their number."""
        if early := re.fullmatch(r"(.*ffn_[a-z]+)\.(\d+)\.weight", name):  # Early files have experts apart.
            return self.original_name(metadata, f"{early[1]}_exps.weight").format(early[2])
        names = {**_NAMES, **self.names}
        return ".".join(names.get(part, part) for part in name.split("."))

    def fused_parts(
        self, metadata: Fields, layer: str, part: str, rows: int, stored: Mapping[str, GgufTensor]
    ) -> dict[str, int]:
        """Returns the rows of each projection that the converter has joined in a layer's tensor `part`."""
        if part == "ffn_gate_up_exps":
            return {"ffn_gate_exps": rows // 2, "ffn_up_exps": rows - rows // 2}
        if part == "attn_qkv" and part not in self.names:
            heads = metadata.size("attention.head_count_kv", metadata.size("attention.head_count"))
            keys = heads * head_dim(metadata)
            return {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}
        return {part: rows}

    def reordered(self, metadata: Fields, name: str, tensor: GgufTensor) -> GgufTensor:
        """Puts rows and columns back in their places. Raises a ValueError if the heads do not divide them."""
        if not self.paired or not re.search(r"\.attn_[qk]\.", name):
            return tensor
        pairs = tensor.rows.reshape(-1, head_dim(metadata) // 2, 2)
        return replace(tensor, rows=pairs.swapaxes(1, 2).ravel())

    def restored(self, name: str, tensor: StoredTensor) -> StoredTensor:
        """Gives a small tensor its former values and shape."""
        if self.norm_offset and name.endswith("norm.weight"):
            return tensor.mapped(lambda gain: gain.float() - self.norm_offset)
        return tensor


def find_model_type(known: Mapping[str, Architecture], metadata: Fields) -> str:
    """Returns the key in `known` of a file's architecture, given all its metadata, or refuses the file."""
    if (kind := metadata.get("general.type", "model")) != "model":
        raise metadata.refuse(f"it is a GGUF {kind}: name a model, or a PEFT adapter")
    if any(key.startswith("prism.hadamard.") for key in metadata.values):
        raise metadata.refuse("its weights are rotated, which is not supported: take a file like Q4_K_M")
    name = metadata.get("general.architecture")
    experts = metadata.get(f"{name}.expert_count")
    matching = [
        model_type
        for model_type, architecture in known.items()
        if architecture.name == name and (experts or not architecture.needs_experts)
    ]
    if not matching:
        names = dict.fromkeys(architecture.name for architecture in known.values())
        raise metadata.refuse(
            f"the GGUF architecture {name!r} is not supported, only {', '.join(names)};"
            " try the model's original files, with quantize"
        )
    return max(matching, key=lambda model_type: known[model_type].needs_experts)


def head_dim(metadata: Fields) -> int:
    usual = metadata.size("embedding_length") // metadata.size("attention.head_count")
    return metadata.size("attention.key_length", usual)


def _rope_scaling(metadata: Fields, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
    prefix = "rope.scaling."
    stored = {
        key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)
    }
    for key in stored.keys() - _SCALING.keys():
        raise metadata.refuse(f"{prefix}{key} in its metadata is not supported")
    scaling = {_SCALING[key]: value for key, value in stored.items() if value != "none"}
    if scaling.get("rope_type") == "yarn" and "attention_factor" in scaling:
        # The converter writes either the magnitude or a factor on it to one key. No magnitude is below 1.
        value = scaling.pop("attention_factor")
        is_factor = "yarn_attn_factor" not in stored or metadata.number(f"{prefix}yarn_attn_factor") < 1
        scaling["attn_factor" if is_factor else "attention_factor"] = value
    if "mscale_all_dim" in scaling:  # The converter leaves out its numerator, which llama.cpp takes to be 1.
        scaling["mscale"] = 1
    if metadata.get("rope.scale_linear", 1) != 1:
        scaling = {"rope_type": "linear", "factor": metadata.get("rope.scale_linear")}
    # Llama 3's scaling is stored as a divisor for each frequency, which is longrope with one list.
    for name, keys in (
        ("freqs", ("short", "long")),
        ("factors_short", ("short",)),
        ("factors_long", ("long",)),
    ):
        if divisors := tensors.pop(f"rope_{name}.weight", None):
            scaling |= {"rope_type": "longrope", **{f"{key}_factor": divisors[:].tolist() for key in keys}}
    return scaling
