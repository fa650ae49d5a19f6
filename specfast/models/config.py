"""The description of a decoder, read from config.json."""

from dataclasses import dataclass, field, replace

from specfast.models.fields import Fields
from specfast.models.files import ModelFiles
from specfast.models.rope import Rope, read_rope


@dataclass(frozen=True)
class Config:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    eps: float
    rope: Rope
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    start_tokens: frozenset[int]
    end_tokens: frozenset[int]
    dtype: str  # what the config claims; the weights themselves may differ
    head_norm: bool = False  # an RMS norm over each head of the queries and the keys
    windows: dict[int, int] = field(default_factory=dict)  # for each sliding layer, the keys that a row sees


def read_config(files: ModelFiles) -> Config:
    config = Fields(files.json("config.json"), files.name)
    _refuse_other_models(config)
    generation = Fields(files.json("generation_config.json"), files.name)
    decoder = read_decoder(config)
    return replace(decoder, end_tokens=generation.token_ids("eos_token_id") or decoder.end_tokens)


def read_decoder(config: Fields) -> Config:
    """The keys that models of Llama's layout share."""
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise config.refuse(f"the activation {config.get('hidden_act')!r} is not supported, only 'silu'")
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads, head_dim = (
        config.size("num_key_value_heads", heads),
        config.size("head_dim", hidden // heads, most=4096),
    )
    if heads % kv_heads:
        raise config.refuse(f"its {heads} attention heads cannot share {kv_heads} key-value heads evenly")
    if head_dim % 2:
        raise config.refuse(f"RoPE needs an even head_dim, not {head_dim}")
    context = config.size("max_position_embeddings", 2048)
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
        attention_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        start_tokens=config.token_ids("bos_token_id"),
        end_tokens=config.token_ids("eos_token_id"),
        dtype=str(config.get("dtype", config.get("torch_dtype"))),
    )


def _refuse_other_models(config: Fields) -> None:
    kind, architectures = config.get("model_type"), config.get("architectures", ["LlamaForCausalLM"])
    if kind != "llama" or architectures != ["LlamaForCausalLM"]:
        raise config.refuse(
            f"the architecture {config.get('architectures')} (model_type {kind!r}) is not supported;"
            " specfast runs LlamaForCausalLM: Llama 2, 3, 3.1, 3.2 and models of their layout"
        )
    if quantization := config.section("quantization_config"):
        raise config.refuse(
            f"checkpoints quantised with {quantization.get('quant_method')!r} are not supported;"
            " take the 16-bit model and set quantize to 'int8' or 'int4'"
        )
