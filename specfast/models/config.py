"""The description of a decoder. Each family fills it in from its own config.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from specfast.backends.base import Activation, Scoring
from specfast.checkpoint.quantized import Quantization
from specfast.models.rope import Rope


@dataclass(frozen=True)
class NormConfig:
    kind: Literal["rms", "layer"]
    eps: float
    affine: bool = True  # Without this, the norm has no weights.
    offset: float = 0  # The gain is the stored weight plus this,
    factor: float = 1  # times this.


@dataclass(frozen=True)
class Attention:
    """A mixer that attends to the KV cache. Its head counts are the model's, since one pool serves all."""

    rope: Rope | None
    window: int | None = None  # A sliding layer sees only this many keys, the row's own included.
    scale: float | None = None  # By default the scores are multiplied by 1 / sqrt(head_dim).
    qk_norm: NormConfig | None = None  # This norms each head of the queries and the keys.
    qkv_bias: bool = False
    out_bias: bool = False
    gated: bool = False  # Each head's query is followed by a gate for its result.


@dataclass(frozen=True)
class Recurrence:
    """A mixer that keeps a state of a fixed size, by the gated delta rule."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm: NormConfig

    @property
    def channels(self) -> int:
        """The width of its queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def inputs(self) -> int:
        """The width of a row that the op `recur` takes."""
        return self.channels + self.value_heads * (self.value_dim + 2)

    @property
    def state_size(self) -> int:
        return self.key_dim * self.value_dim + self.taps * (2 * self.key_dim + self.value_dim)


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    scoring: Scoring
    shared_width: int = 0  # Every row also runs a shared expert of this width, behind a gate of its own.


@dataclass(frozen=True)
class Mlp:
    """A feed-forward network, or one for each expert. It is gated if the family names two up projections."""

    width: int
    activation: Activation
    bias: bool = False
    experts: Experts | None = None


@dataclass(frozen=True)
class Layer:
    """A layer mixes the rows and then transforms each alone. Both results are added to the residual."""

    mixer_norm: NormConfig
    mixer: Attention | Recurrence
    mlp_norm: NormConfig
    mlp: Mlp
    result_norm: NormConfig | None = None  # Each of the two results then has a norm too.


@dataclass(frozen=True)
class TensorNames:
    """Says what a family calls its tensors. The defaults are Llama's."""

    base: str = "model."  # Some checkpoints have this before every name but the head's.
    embedding: str = "embed_tokens"
    positions: str | None = None  # This is a table of learned positions, in place of RoPE.
    first_position: int = 0  # This row of that table is position 0.
    projections: tuple[str, str] = ("project_in", "project_out")  # See ModelConfig.embedding_width.
    norm: str = "norm"
    layers: str = "layers"
    mixer_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # Or one, if fused.
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # An MLP without a gate has one.
    down: str = "mlp.down_proj"
    fused_up: str | None = None  # This tensor has the rows of both up projections.
    result_norms: tuple[str, str] = ("post_attention_layernorm", "post_feedforward_layernorm")
    recurrence: str = "linear_attn"
    router: str = "mlp.gate"
    expert: tuple[str, ...] = tuple(f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))
    shared_expert: tuple[str, ...] = tuple(
        f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")
    )
    shared_router: str = "mlp.shared_expert_gate"
    transposed: bool = False  # The layers' matrices are stored as [columns, channels].
    # Tensors with these endings are no weights. Some trainers save RoPE's tables.
    buffers: tuple[str, ...] = tuple(
        f"rotary_emb.{name}"
        for name in (
            "inv_freq",
            "original_inv_freq",
            "cos_cached",
            "sin_cached",
            "_cos_cached",
            "_sin_cached",
        )
    )


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int  # RoPE scaling can make this longer than `default_context`.
    layers: tuple[Layer, ...]
    final_norm: NormConfig | None
    default_context: int | None = None  # An engine takes this one unless max_context asks for more.
    post_norm: bool = False  # Each norm follows its sublayer, and its output becomes the residual.
    tied: bool = False
    embedding_width: int | None = None  # An embedding of another width is projected to and from `hidden`.
    names: TensorNames = field(default_factory=TensorNames)
    start_tokens: frozenset[int] = frozenset()
    end_tokens: frozenset[int] = frozenset()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # The settings that the checkpoint recommends.
    model_type: str = ""
    scaled_residual: bool = False  # The hidden states before the final norm are not on their usual scale.
    dtype: str = ""  # This is what config.json claims. The weights themselves may differ.
    quantization: Quantization | None = None

    @property
    def mixers(self) -> list[Attention]:
        """The mixers that attend, which are those with a KV cache."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def recurrences(self) -> list[Recurrence]:
        """The other mixers, which are all alike."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Recurrence)]

    @property
    def windowed(self) -> list[bool]:
        """Says which of `mixers` can go to a pool for sliding layers. At least one stays behind."""
        slides = [mixer.window is not None for mixer in self.mixers]
        return [False, *slides[1:]] if all(slides) else slides

    def with_mixers(self, mixers: Sequence[Attention]) -> "ModelConfig":
        """Returns the same decoder with a new mixer in each layer."""
        pairs = zip(self.layers, mixers, strict=True)
        return replace(self, layers=tuple(replace(layer, mixer=mixer) for layer, mixer in pairs))
