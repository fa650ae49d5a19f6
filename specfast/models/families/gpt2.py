"""GPT-2 and OPT, which have learned positions, layer norms and an MLP without a gate."""

from dataclasses import replace

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.gguf.architectures import Architecture
from specfast.models.config import LayerConfig, ModelConfig, TensorNames
from specfast.models.families.common import Family, activation, head_count, layer_count
from specfast.models.layers.attention import AttentionConfig
from specfast.models.layers.mlp import MlpConfig
from specfast.models.layers.norm import NormConfig

_GPT2_NAMES = TensorNames(
    base="transformer.",
    embedding="wte",
    positions="wpe",
    norm="ln_f",
    layers="h",
    input_norms=("ln_1", "ln_2"),
    transposed=True,
    buffers=(".attn.bias", ".attn.masked_bias"),
)
_GPT2_GGUF = Architecture(
    "gpt2",
    names={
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
    },
    keys={
        "n_layer": "block_count",
        "n_positions": "context_length",
        "n_embd": "embedding_length",
        "n_inner": "feed_forward_length",
        "n_head": "attention.head_count",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
    },
)
_OPT_NAMES = TensorNames(
    embedding="decoder.embed_tokens",
    positions="decoder.embed_positions",
    first_position=2,
    projections=("decoder.project_in", "decoder.project_out"),
    norm="decoder.final_layer_norm",
    layers="decoder.layers",
    input_norms=("self_attn_layer_norm", "final_layer_norm"),
    buffers=("decoder.version",),
)


def _attention(config: Fields, hidden: int, heads: int, bias: bool) -> AttentionConfig:
    if hidden % (2 * heads):
        raise config.refuse(f"its width of {hidden} does not divide into {heads} heads of an even size")
    return AttentionConfig(heads, heads, hidden // heads, rope=None, qkv_bias=bias, out_bias=bias)


def gpt2(config: Fields) -> ModelConfig:
    hidden = config.size("n_embd")
    attention = _attention(config, hidden, head_count(config, "n_head"), bias=True)
    attention = replace(attention, qkv_names=("attn.c_attn",), out_name="attn.c_proj")
    norm = NormConfig("layer", config.number("layer_norm_epsilon", 1e-5))
    function = activation(config, "activation_function", "gelu_new")
    width = config.size("n_inner", 4 * hidden)
    mlp = MlpConfig(width, function, bias=True, up_names=("mlp.c_fc",), down_name="mlp.c_proj")
    scales = [None if config.flag("scale_attn_weights", True) else 1.0] * layer_count(config, "n_layer")
    if config.flag("scale_attn_by_inverse_layer_idx"):
        scales = [
            (scale or attention.head_dim**-0.5) / number for number, scale in enumerate(scales, start=1)
        ]
    return ModelConfig(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        context=config.size("n_positions", 1024),
        layers=tuple(LayerConfig(replace(attention, scale=scale), mlp, norm) for scale in scales),
        final_norm=norm,
        tied=config.flag("tie_word_embeddings", True),
        names=_GPT2_NAMES,
    )


def opt(config: Fields) -> ModelConfig:
    hidden = config.size("hidden_size")
    bias = config.flag("enable_bias", True)
    attention = replace(_attention(config, hidden, head_count(config), bias), out_name="self_attn.out_proj")
    norm = NormConfig("layer", 1e-5, config.flag("layer_norm_elementwise_affine", True))
    function = activation(config, "activation_function", "relu")
    mlp = MlpConfig(config.size("ffn_dim"), function, bias, up_names=("fc1",), down_name="fc2")
    embedding_width = config.size("word_embed_proj_dim", hidden)
    pre_norm = config.flag("do_layer_norm_before", True)
    return ModelConfig(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        context=config.size("max_position_embeddings", 2048),
        layers=(LayerConfig(attention, mlp, norm),) * layer_count(config),
        final_norm=norm if pre_norm and not config.flag("_remove_final_layer_norm") else None,
        post_norm=not pre_norm,
        tied=config.flag("tie_word_embeddings", True),
        embedding_width=0 if embedding_width == hidden else embedding_width,
        names=_OPT_NAMES,
    )


FAMILIES = Family("gpt2", "GPT-2", gpt2, _GPT2_GGUF), Family("opt", "OPT", opt)
