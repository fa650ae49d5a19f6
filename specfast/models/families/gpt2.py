"""GPT-2 and OPT, which have learned positions, layer norms and an MLP without a gate."""

from dataclasses import replace

from specfast.checkpoint.fields import Fields
from specfast.models.config import Attention, Layer, Mlp, ModelConfig, NormConfig, TensorNames
from specfast.models.families.common import activation, head_count, layer_count

_GPT2 = TensorNames(
    base="transformer.",
    embedding="wte",
    positions="wpe",
    norm="ln_f",
    layers="h",
    mixer_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    transposed=True,
    buffers=(".attn.bias", ".attn.masked_bias"),
)
_OPT = TensorNames(
    embedding="decoder.embed_tokens",
    positions="decoder.embed_positions",
    first_position=2,
    projections=("decoder.project_in", "decoder.project_out"),
    norm="decoder.final_layer_norm",
    layers="decoder.layers",
    mixer_norm="self_attn_layer_norm",
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    up=("fc1",),
    down="fc2",
    buffers=("decoder.version",),
)


def gpt2(config: Fields) -> ModelConfig:
    hidden, heads, layers = (
        config.size("n_embd"),
        head_count(config, "n_head"),
        layer_count(config, "n_layer"),
    )
    norm = NormConfig("layer", config.number("layer_norm_epsilon", 1e-5))
    mlp = Mlp(config.size("n_inner", 4 * hidden), activation(config, "activation_function", "gelu_new"), True)
    model = _gpt2_like(config, _GPT2, hidden, heads, layers, config.size("n_positions", 1024), norm, mlp)
    scale = None if config.flag("scale_attn_weights", True) else 1.0
    scales = [scale] * layers
    if config.flag("scale_attn_by_inverse_layer_idx"):
        scales = [(scale or model.head_dim**-0.5) / (index + 1) for index in range(layers)]
    return model.with_mixers([replace(model.mixers[0], scale=scale) for scale in scales])


def opt(config: Fields) -> ModelConfig:
    hidden, heads, layers = (
        config.size("hidden_size"),
        head_count(config),
        layer_count(config),
    )
    norm = NormConfig("layer", 1e-5, config.flag("layer_norm_elementwise_affine", True))
    function = activation(config, "activation_function", "relu")
    mlp = Mlp(config.size("ffn_dim"), function, config.flag("enable_bias", True))
    width, pre_norm = config.size("word_embed_proj_dim", hidden), config.flag("do_layer_norm_before", True)
    return replace(
        _gpt2_like(
            config, _OPT, hidden, heads, layers, config.size("max_position_embeddings", 2048), norm, mlp
        ),
        final_norm=norm if pre_norm and not config.flag("_remove_final_layer_norm") else None,
        post_norm=not pre_norm,
        embedding_width=None if width == hidden else width,
    )


def _gpt2_like(
    config: Fields,
    names: TensorNames,
    hidden: int,
    heads: int,
    layers: int,
    context: int,
    norm: NormConfig,
    mlp: Mlp,
) -> ModelConfig:
    if hidden % (2 * heads):
        raise config.refuse(f"its width of {hidden} does not divide into {heads} heads of an even size")
    attention = Attention(rope=None, qkv_bias=mlp.bias, out_bias=mlp.bias)
    return ModelConfig(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        context=context,
        layers=(Layer(norm, attention, norm, mlp),) * layers,
        final_norm=norm,
        tied=config.flag("tie_word_embeddings", True),
        names=names,
    )
