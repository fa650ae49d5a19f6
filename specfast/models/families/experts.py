"""Mixtral and Qwen3-MoE, which are Mistral and Qwen3 with a mixture of experts for an MLP."""

from dataclasses import replace

from specfast.backends.base import Scoring
from specfast.checkpoint.fields import Fields
from specfast.models.config import Experts, Mlp, ModelConfig, TensorNames
from specfast.models.families.common import with_windows
from specfast.models.families.llama import llama_like

_MAX_EXPERTS = 1024


def with_experts(config: Fields, mlp: Mlp, width: int, scoring: Scoring, shared_width: int = 0) -> Mlp:
    count = config.size(
        "num_experts" if config.get("num_experts") else "num_local_experts", most=_MAX_EXPERTS
    )
    experts = Experts(count, config.size("num_experts_per_tok", most=count), scoring, shared_width)
    return replace(mlp, width=width, experts=experts)


def mixtral(config: Fields) -> ModelConfig:
    config = config.with_defaults(
        num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, num_experts_per_tok=2
    )
    model = llama_like(config, context=131072)
    mlp = with_experts(config, model.layers[0].mlp, model.layers[0].mlp.width, "chosen")
    names = TensorNames(
        router="block_sparse_moe.gate", expert=tuple(f"block_sparse_moe.experts.{{}}.w{n}" for n in (1, 3, 2))
    )
    model = replace(model, layers=tuple(replace(layer, mlp=mlp) for layer in model.layers), names=names)
    return with_windows(config, model, [True] * len(model.layers))


def qwen3_moe(config: Fields) -> ModelConfig:
    config = config.with_defaults(num_key_value_heads=4, sliding_window=4096, num_experts_per_tok=8)
    model = llama_like(config, context=32768, qk_norm=True)
    scoring: Scoring = "chosen" if config.flag("norm_topk_prob") else "all"
    mlp = with_experts(config, model.layers[0].mlp, config.size("moe_intermediate_size"), scoring)
    dense, step = config.token_ids("mlp_only_layers"), config.size("decoder_sparse_step", 1)
    layers = (
        layer if index in dense or (index + 1) % step else replace(layer, mlp=mlp)
        for index, layer in enumerate(model.layers)
    )
    model = replace(model, layers=tuple(layers))
    return (
        with_windows(config, model, [True] * len(model.layers))
        if config.flag("use_sliding_window")
        else model
    )
