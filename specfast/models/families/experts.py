"""Mixtral and Qwen3-MoE, which are Mistral and Qwen3 with a mixture of experts for an MLP."""

from dataclasses import replace

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import Architecture
from specfast.models.config import ModelConfig
from specfast.models.families.common import Family, llama_like, read_experts, with_sparse_layers, with_windows
from specfast.models.families.llama import mistral

_MIXTRAL_EXPERT = tuple(f"block_sparse_moe.experts.{{}}.w{number}" for number in (1, 3, 2))
_MIXTRAL_GGUF_NAMES = dict(
    zip(("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), _MIXTRAL_EXPERT, strict=True)
)


def mixtral(config: Fields) -> ModelConfig:
    config = config.with_defaults(
        sliding_window=None, rms_norm_eps=1e-5, rope_theta=1e6, num_experts_per_tok=2
    )
    moe = read_experts(config, "intermediate_size", "chosen")
    return mistral(config).with_layers(
        mlp=replace(moe, router_name="block_sparse_moe.gate", expert_names=_MIXTRAL_EXPERT)
    )


def qwen3_moe(config: Fields) -> ModelConfig:
    config = config.with_defaults(num_key_value_heads=4, sliding_window=4096, num_experts_per_tok=8)
    model = llama_like(config, context=32768, qk_norm=True)
    moe = read_experts(config, "moe_intermediate_size", "chosen" if config.flag("norm_topk_prob") else "all")
    model = with_sparse_layers(config, model, moe)
    if config.flag("use_sliding_window"):
        return with_windows(config, model, [True] * len(model.layers))
    return model


FAMILIES = (
    Family(
        "mixtral",
        "Mixtral",
        mixtral,
        Architecture("llama", _MIXTRAL_GGUF_NAMES, paired=True, needs_experts=True),
    ),
    Family("qwen3_moe", "Qwen3-MoE", qwen3_moe, Architecture("qwen3moe")),
)
