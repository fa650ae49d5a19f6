"""Granite 3, dense or with experts. It is Llama with four multipliers."""

from dataclasses import replace

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import Architecture
from specfast.models.config import ModelConfig
from specfast.models.families.common import Family, llama_like, read_experts
from specfast.models.layers.norm import NormConfig

_ROUTER = "block_sparse_moe.router.layer"
_GGUF = Architecture(
    "granite",
    names={"ffn_gate_inp": _ROUTER},
    keys={
        "attention_multiplier": "attention.scale",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    },
    paired=True,
)


def granite(config: Fields) -> ModelConfig:
    # A null is refused, since what it means in transformers depends on the attention kernel.
    scale = config.with_defaults(attention_multiplier=1).number("attention_multiplier")
    model = llama_like(config).with_attention(scale=scale)
    # Granite multiplies each sublayer's result before it adds that to the residual. Dividing the embedding
    # instead divides the whole residual, which an RMS norm ignores if its eps is divided by the square.
    residual = config.number("residual_multiplier", 1, least=1e-6)
    norm = NormConfig("rms", config.number("rms_norm_eps", 1e-6) / residual**2)
    return replace(
        model.with_layers(input_norm=norm),
        embedding_scale=config.number("embedding_multiplier", 1) / residual,
        final_norm=replace(norm, factor=1 / config.number("logits_scaling", 1)),
        scaled_residual=True,
    )


def granite_moe(config: Fields) -> ModelConfig:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    moe = replace(
        read_experts(config, "intermediate_size", "chosen"),
        router_name=_ROUTER,
        stacked_router=("block_sparse_moe.router.weight",),
        stacked_gate_up=("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        stacked_down=("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    )
    return granite(config).with_layers(mlp=moe)


FAMILIES = (
    Family("granite", "Granite", granite, _GGUF),
    Family("granitemoe", "Granite MoE", granite_moe, replace(_GGUF, name="granitemoe")),
)
