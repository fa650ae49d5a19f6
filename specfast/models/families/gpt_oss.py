"""gpt-oss: attention with sinks, in which every other layer slides, and experts with biases and a clamp."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from specfast.backends.base import SWIGLU_ALPHA, SWIGLU_LIMIT
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import Architecture
from specfast.checkpoint.gguf.tensors import GgufTensor
from specfast.checkpoint.tensors import StoredTensor
from specfast.errors import ModelError
from specfast.models.config import ModelConfig
from specfast.models.families.common import NEUTRAL, Family, llama_like, read_experts, with_windows
from specfast.models.layers.moe import MoeConfig

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = {
    "attention_bias": True,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
}
_STACKED = re.compile(r"(?P<layer>.*\.)mlp\.experts\.(?P<part>gate_up|down)_proj(?P<bias>_bias)?")


@dataclass(frozen=True)
class _InterleavedMoe(MoeConfig):
    def renamed(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Takes the stacked experts apart. Their gates and up projections alternate channel by channel."""
        single = {}
        for name, tensor in tensors.items():
            if not (stacked := _STACKED.fullmatch(name)):
                single[name] = tensor
                continue
            ending = "bias" if stacked["bias"] else "weight"
            if len(tensor.shape) != (2 if stacked["bias"] else 3):
                raise ModelError(f"{name} has the shape {list(tensor.shape)}, so it is no stack of experts")
            for expert, own in enumerate(tensor.unstack(transposed=ending == "weight")):
                gate, up, down = (
                    f"{stacked['layer']}{part.format(expert)}.{ending}" for part in self.expert_names
                )
                if stacked["part"] == "down":
                    single[down] = own
                else:
                    single[gate] = own.cut(0, slice(0, None, 2))
                    single[up] = own.cut(0, slice(1, None, 2))
        return single


def gpt_oss(config: Fields) -> ModelConfig:
    config = config.with_defaults(**_DEFAULTS).with_values(hidden_act="silu")
    if not config.get("rope_parameters") and not config.get("rope_scaling"):
        config = config.with_values(rope_scaling=_YARN)
    model = llama_like(config, head_dim=64, context=131072).with_attention(sinks=True)
    model = with_windows(config, model, [index % 2 == 0 for index in range(len(model.layers))])
    moe = _InterleavedMoe(**vars(read_experts(config, "intermediate_size", "chosen")))
    return model.with_layers(
        mlp=replace(moe, activation="clamped_swiglu", bias=True, router_name="mlp.router")
    )


class _Gguf(Architecture):
    def config(self, metadata: Fields, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
        """Earlier files do not say that its YaRN leaves the ramp's ends unrounded."""
        config = super().config(metadata, tensors)
        return config | {"rope_scaling": {"truncate": False, **config["rope_scaling"]}}

    def original_name(self, metadata: Fields, name: str) -> str:
        return super().original_name(metadata, name).replace(".sinks.weight", ".sinks")

    def tensors(self, metadata: Fields, stored: Mapping[str, GgufTensor]) -> dict[str, StoredTensor]:
        """The experts' biases are the rows of one matrix."""
        biases = {name: tensor for name, tensor in stored.items() if name.endswith("_exps.bias")}
        found = super().tensors(metadata, {name: stored[name] for name in stored if name not in biases})
        for name, tensor in biases.items():
            for expert, bias in enumerate(tensor.stored()[0].unstack()):
                found[self.original_name(metadata, name).format(expert)] = bias
        return found


_GGUF = _Gguf(
    "gpt-oss",
    {"attn_sinks": "self_attn.sinks", "ffn_gate_inp": "mlp.router"},
    {"sliding_window": "attention.sliding_window"},
)
_NEUTRAL = {**NEUTRAL, "swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_ALPHA}
FAMILIES = (Family("gpt_oss", "gpt-oss", gpt_oss, _GGUF, _NEUTRAL),)
