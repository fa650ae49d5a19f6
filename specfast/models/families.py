"""From each family's config.json to the one decoder's description."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from specfast.backends.base import Activation
from specfast.models.config import Config, Layout
from specfast.models.fields import Fields, unsupported
from specfast.models.files import ModelFiles
from specfast.models.rope import Rope, read_rope

_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"),
    "relu": "relu",
}
_PLAIN = {  # keys that change the maths, and the values at which they do not
    "add_cross_attention": False,
    "attention_chunk_size": 0,
    "attn_logit_softcapping": 0,
    "dual_chunk_attention_config": {},
    "final_logit_softcapping": 0,
    "is_causal": True,
    "logit_scale": 1,
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_mrope": False,
}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")

_GPT2 = Layout(
    base="transformer.",
    embedding="wte",
    positions="wpe",
    norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    transposed=True,
    buffers=(".attn.bias", ".attn.masked_bias"),
)
_OPT = Layout(
    embedding="decoder.embed_tokens",
    positions="decoder.embed_positions",
    first_position=2,
    projections=("decoder.project_in", "decoder.project_out"),
    norm="decoder.final_layer_norm",
    layers="decoder.layers",
    attention_norm="self_attn_layer_norm",
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    up=("fc1",),
    down="fc2",
    buffers=("decoder.version",),
)


def rotary(config: Fields, head_dim: int | None = None, context: int = 2048) -> Config:
    """What the families of Llama's layout share. The arguments are defaults."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", head_dim or hidden // heads, most=4096)
    if heads % kv_heads:
        raise config.refuse(f"its {heads} attention heads cannot share {kv_heads} key-value heads evenly")
    if head_dim % 2:
        raise config.refuse(f"RoPE needs an even head_dim, not {head_dim}")
    context = config.size("max_position_embeddings", context)
    return Config(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        intermediate=config.size("intermediate_size"),
        layers=config.size("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        eps=config.number("rms_norm_eps", 1e-6),
        rope=read_rope(config, head_dim, context),
        tied=config.flag("tie_word_embeddings"),
        activation=_activation(config, "hidden_act", "silu"),
        qkv_bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
    )


def _llama(config: Fields) -> Config:
    decoder = rotary(config)
    if config.flag("use_sliding_window", True) and _window(config, None, decoder):
        raise config.refuse("Llama has no sliding_window: remove the key, or make the model_type 'mistral'")
    return decoder


def _qwen2(config: Fields) -> Config:
    return _with_qwens_windows(config, replace(rotary(config, context=32768), qkv_bias=True, out_bias=False))


def _qwen3(config: Fields) -> Config:
    return _with_qwens_windows(config, replace(rotary(config, 128, 32768), head_norm=True))


def _mistral(config: Fields) -> Config:
    decoder = rotary(Fields({"num_key_value_heads": 8, **config.values}, config.model), context=131072)
    return _with_windows(config, decoder, first=0)


def _gpt2(config: Fields) -> Config:
    hidden = config.size("n_embd")
    decoder = _learned(config, hidden, config.size("n_head"), config.size("n_layer"), _GPT2, biased=True)
    return replace(
        decoder,
        intermediate=config.size("n_inner", 4 * hidden),
        context=config.size("n_positions", 1024),
        eps=config.number("layer_norm_epsilon", 1e-5),
        activation=_activation(config, "activation_function", "gelu_new"),
    )


def _opt(config: Fields) -> Config:
    hidden, heads, layers = map(config.size, ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    width, norm_first = config.size("word_embed_proj_dim", hidden), config.flag("do_layer_norm_before", True)
    return replace(
        _learned(config, hidden, heads, layers, _OPT, biased=config.flag("enable_bias", True)),
        intermediate=config.size("ffn_dim"),
        context=config.size("max_position_embeddings", 2048),
        activation=_activation(config, "activation_function", "relu"),
        norm="layer" if config.flag("layer_norm_elementwise_affine", True) else "layer without weights",
        norm_first=norm_first,
        final_norm=norm_first and not config.flag("_remove_final_layer_norm"),
        projected=None if width == hidden else width,
    )


_FAMILIES: Mapping[str, tuple[str, Callable[[Fields], Config]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "mistral": ("MistralForCausalLM", _mistral),
    "gpt2": ("GPT2LMHeadModel", _gpt2),
    "opt": ("OPTForCausalLM", _opt),
}


def read_config(files: ModelFiles) -> Config:
    config = Fields(files.json("config.json"), files.name)
    kind, named = config.get("model_type"), config.get("architectures")
    if any(config.get(key) for key in _EXPERTS):
        raise unsupported(files.name, f"a mixture of experts ({named or kind})")
    architecture, read = _FAMILIES.get(str(kind), (None, None))
    if read is None or named not in (None, [architecture]):
        raise unsupported(files.name, f"the architecture {named} (model_type {kind!r})")
    four_bit = _is_four_bit(config)
    for key, plain in _PLAIN.items():
        if config.get(key, plain) != plain:
            raise config.refuse(f"{key} = {config.get(key)!r} in its config is not supported")
    generation = Fields(files.json("generation_config.json"), files.name)
    return replace(
        read(config),
        start_tokens=config.token_ids("bos_token_id"),
        end_tokens=generation.token_ids("eos_token_id") or config.token_ids("eos_token_id"),
        dtype=str(config.get("dtype", config.get("torch_dtype"))),
        four_bit=four_bit,
    )


def _is_four_bit(config: Fields) -> bool:
    if config.get("quantization"):
        raise unsupported(config.model, "MLX quantisation")
    section: dict[str, Any] = config.section("quantization_config")
    method = section.get("quant_method", "bitsandbytes" if "load_in_4bit" in section else None)
    if section and method != "bitsandbytes":
        raise unsupported(config.model, f"quantisation with {method!r}")
    if section and not (section.get("load_in_4bit") or section.get("_load_in_4bit")):
        raise unsupported(config.model, "quantisation with bitsandbytes in 8 bits")
    return bool(section)


def _learned(config: Fields, hidden: int, heads: int, layers: int, layout: Layout, biased: bool) -> Config:
    """What the families with learned positions and layer norms share."""
    if hidden % (2 * heads):
        raise config.refuse(f"its width of {hidden} does not divide into {heads} heads of an even size")
    return Config(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        intermediate=4 * hidden,
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        context=1024,
        eps=1e-5,
        rope=Rope(torch.zeros(hidden // heads // 2)),  # turns nothing
        tied=config.flag("tie_word_embeddings", True),
        layout=layout,
        qkv_bias=biased,
        out_bias=biased,
        mlp_bias=biased,
        norm="layer",
    )


def _activation(config: Fields, key: str, default: str) -> Activation:
    name = str(config.get(key, default))
    if name not in _ACTIVATIONS:
        raise config.refuse(
            f"the activation {name!r} ({key}) is not supported, only {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def sliding_layers(config: Fields, default: list[bool]) -> list[bool]:
    types, known = config.get("layer_types"), ("full_attention", "sliding_attention")
    if types is None:
        return default
    if not isinstance(types, list) or len(types) != len(default) or any(kind not in known for kind in types):
        raise config.refuse(f"layer_types must name one of {known} for each of its {len(default)} layers")
    return [kind == "sliding_attention" for kind in types]


def _window(config: Fields, absent: int | None, decoder: Config) -> int | None:
    """Here null is not the same as absent: it means no window. So does one that holds the context."""
    if config.values.get("sliding_window", absent) is None:
        return None
    window = config.size("sliding_window", absent)
    return window if window < decoder.context else None


def _with_windows(config: Fields, decoder: Config, first: int) -> Config:
    """Unless layer_types says otherwise, the layers from `first` on slide."""
    window = _window(config, 4096, decoder)
    sliding = sliding_layers(config, [layer >= first for layer in range(decoder.layers)])
    return replace(
        decoder, windows={layer: window for layer, slides in enumerate(sliding) if window and slides}
    )


def _with_qwens_windows(config: Fields, decoder: Config) -> Config:
    if config.flag("use_sliding_window"):
        return _with_windows(config, decoder, config.size("max_window_layers", 28, least=0))
    if any(sliding_layers(config, [False] * decoder.layers)):
        raise config.refuse("its layer_types has sliding layers, but use_sliding_window is off")
    return decoder
