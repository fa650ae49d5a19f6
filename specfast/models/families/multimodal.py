"""The text models of Qwen's VL models and of Mistral 3. They are other families with other defaults."""

from typing import Any

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import Architecture
from specfast.checkpoint.tensors import StoredTensor
from specfast.models.config import ModelConfig
from specfast.models.families.common import Family, llama_like
from specfast.models.families.experts import qwen3_moe
from specfast.models.families.llama import mistral, qwen2

_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def qwen2_vl(config: Fields) -> ModelConfig:
    return qwen2(
        config.with_defaults(num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, max_window_layers=80)
    )


def qwen3_vl(config: Fields) -> ModelConfig:
    return llama_like(config.with_defaults(rope_theta=5e5), head_dim=128, context=128000, qk_norm=True)


def qwen3_vl_moe(config: Fields) -> ModelConfig:
    config = config.with_defaults(
        num_key_value_heads=16, max_position_embeddings=128000, rope_theta=5e5, num_experts_per_tok=4
    )
    return qwen3_moe(config.with_values(norm_topk_prob=True, use_sliding_window=False))


def ministral3(config: Fields) -> ModelConfig:
    """Describes Ministral 3 and Devstral 2, whose RoPE also scales the queries by their position."""
    config = config.with_defaults(
        head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5, sliding_window=None
    )
    if not config.get("rope_parameters") and not config.get("rope_scaling"):
        config = config.with_values(rope_parameters=_MINISTRAL_ROPE)
    return mistral(config)


def mistral3(config: Fields) -> ModelConfig:
    """Here `model_type` is that of the text model, if its section names one."""
    describe = {"mistral3": mistral, "mistral": mistral, "ministral": mistral, "ministral3": ministral3}
    if (kind := str(config.get("model_type"))) not in describe:
        raise config.refuse(
            f"its text model of the type {kind!r} is not supported, only Mistral and Ministral 3"
        )
    return describe[kind](config.with_defaults(tie_word_embeddings=True))


class _Mistral3Gguf(Architecture):
    def config(self, metadata: Fields, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
        config = super().config(metadata, tensors)
        if beta := metadata.get("attention.temperature_scale"):
            trained = metadata.size("rope.scaling.original_context_length")
            config["rope_scaling"] |= {
                "llama_4_scaling_beta": beta,
                "original_max_position_embeddings": trained,
            }
        return config | {"sliding_window": metadata.get("attention.sliding_window") or None}


FAMILIES = (
    Family("qwen2_5_vl", "Qwen2.5-VL", qwen2_vl, Architecture("qwen2vl")),
    Family("qwen2_vl", "Qwen2-VL", qwen2_vl),  # Its GGUF files are like Qwen2.5-VL's.
    Family("qwen3_vl", "Qwen3-VL", qwen3_vl, Architecture("qwen3vl")),
    Family("qwen3_vl_moe", "Qwen3-VL-MoE", qwen3_vl_moe, Architecture("qwen3vlmoe")),
    Family("mistral3", "Mistral 3", mistral3, _Mistral3Gguf("mistral3", paired=True)),
    Family("ministral3", "Ministral 3", ministral3),  # Its GGUF files are Mistral 3's.
)
