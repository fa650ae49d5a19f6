"""The description of a decoder. Each family fills it in from its own config.json."""

from dataclasses import dataclass, field
from typing import Literal

from specfast.backends.base import Activation
from specfast.models.rope import Rope


@dataclass(frozen=True)
class Layout:
    """What a family calls its tensors. The defaults are Llama's."""

    base: str = "model."  # before every name but the head's, in checkpoints that have it
    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned table, in place of RoPE
    first_position: int = 0  # that table's row for position 0
    projections: tuple[str, str] = ("project_in", "project_out")  # around an embedding of another width
    norm: str = "norm"
    layers: str = "layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one for all
    head_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one, for an MLP without a gate
    down: str = "mlp.down_proj"
    transposed: bool = False  # a layer's matrices are [columns, channels]
    buffers: tuple[str, ...] = (".rotary_emb.inv_freq",)  # the endings of tensors that are no weights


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
    tied: bool = False
    layout: Layout = field(default_factory=Layout)
    activation: Activation = "silu"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    norm: Literal["rms", "layer", "layer without weights"] = "rms"
    norm_first: bool = True  # else each norm follows its sublayer, and its output is the residual
    final_norm: bool = True
    head_norm: bool = False  # an RMS norm over each head of the queries and the keys
    windows: dict[int, int] = field(default_factory=dict)  # for each sliding layer, the keys that a row sees
    projected: int | None = None  # the width of the embedding and the head, where it is not `hidden`
    start_tokens: frozenset[int] = frozenset()
    end_tokens: frozenset[int] = frozenset()
    dtype: str = ""  # what the config claims; the weights themselves may differ
    four_bit: bool = False  # it claims to be quantised by bitsandbytes
