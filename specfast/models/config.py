"""The description of a decoder. Each family fills it in from its own config.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from specfast.backends.base import Activation
from specfast.checkpoint.quantized.config import Quantization
from specfast.models.cache import CacheSpec, KVSpec, StateSpec
from specfast.models.layers.base import MixerConfig, SublayerConfig
from specfast.models.layers.norm import NormConfig
from specfast.models.layers.per_layer import PerLayerConfig

Kind = TypeVar("Kind", bound=SublayerConfig)

MTP = "mtp."  # The prefix of the tensors of a built-in drafter.
_ROPE_TABLES = "inv_freq", "original_inv_freq", "cos_cached", "sin_cached", "_cos_cached", "_sin_cached"


@dataclass(frozen=True)
class LayerConfig:
    """A layer mixes the rows and then transforms each alone. Both results are added to the residual."""

    mixer: MixerConfig
    mlp: SublayerConfig
    input_norm: NormConfig | None  # Each of the two sublayers has such a norm for its input.
    result_norm: NormConfig | None = None  # Each of the two sublayers has such a norm for its result.
    extra: SublayerConfig | None = None  # A third sublayer reads the residual itself. Ranks do not divide it.


@dataclass(frozen=True)
class TensorNames:
    """Says what a family calls the tensors outside its sublayers. The defaults are Llama's."""

    base: str = "model."  # Some checkpoints have this before every name but the head's.
    embedding: str = "embed_tokens"
    positions: str | None = None  # This is a table of learned positions, in place of RoPE.
    first_position: int = 0  # The row of position 0 in the table of learned positions.
    projections: tuple[str, str] = ("project_in", "project_out")  # See ModelConfig.embedding_width.
    norm: str = "norm"
    layers: str = "layers"
    # Each of these two has the mixer's norm and then the MLP's.
    input_norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    result_norms: tuple[str, str] = ("post_attention_layernorm", "post_feedforward_layernorm")
    layer_scale: str | None = None  # This is one number, which multiplies the residual at a layer's end.
    transposed: bool = False  # The layers' matrices are stored as [columns, channels].
    ignored: tuple[str, ...] = (MTP,)  # Tensors with these prefixes belong to another model.
    # Tensors with these endings are no weights. Some trainers save RoPE's tables.
    buffers: tuple[str, ...] = tuple(f"rotary_emb.{name}" for name in _ROPE_TABLES)


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden: int
    context: int  # RoPE scaling can make this longer than `default_context`.
    layers: tuple[LayerConfig, ...]
    final_norm: NormConfig | None
    default_context: int | None = None  # An engine takes this one unless max_context asks for more.
    post_norm: bool = False  # Each input norm follows its sublayer instead, and gives the next residual.
    tied: bool = False
    embedding_width: int = 0  # If set, the embedding has this width and is projected to and from `hidden`.
    embedding_scale: float = 1
    per_layer: PerLayerConfig | None = None
    head_activation: Activation = "none"
    names: TensorNames = field(default_factory=TensorNames)
    start_tokens: frozenset[int] = frozenset()
    end_tokens: frozenset[int] = frozenset()
    suppressed_tokens: frozenset[int] = frozenset()  # The checkpoint says that these must not be written.
    # The settings that the checkpoint recommends.
    sampling: Mapping[str, Any] = field(default_factory=dict, hash=False)
    model_type: str = ""
    scaled_residual: bool = False  # The hidden states before the final norm are not on their usual scale.
    dtype: str = ""  # This is what config.json claims. The weights themselves may differ.
    quantization: Quantization | None = None

    @property
    def sublayers(self) -> list[SublayerConfig]:
        """All sublayers in their order, each followed by its parts."""
        outer = (each for layer in self.layers for each in (layer.mixer, layer.mlp, layer.extra) if each)
        return [each for sublayer in outer for each in (sublayer, *sublayer.parts)]

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [sublayer for sublayer in self.sublayers if isinstance(sublayer, kind)]

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """The spec of each layer that has a cache of its own."""
        return [layer.mixer.cache_spec for layer in self.layers if layer.mixer.shared_layer is None]

    @property
    def kv_specs(self) -> list[KVSpec]:
        return [spec for spec in self.cache_specs if isinstance(spec, KVSpec)]

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(spec, StateSpec) for spec in self.cache_specs)

    def with_layers(self, **changes: Any) -> "ModelConfig":
        """Returns the same decoder with these fields replaced in every layer."""
        return replace(self, layers=tuple(replace(layer, **changes) for layer in self.layers))

    def with_attention(self, **changes: Any) -> "ModelConfig":
        """Returns the same decoder with these fields replaced in each mixer, which must be attention."""
        return self.with_mixers([replace(cast(Any, layer.mixer), **changes) for layer in self.layers])

    def with_mixers(self, mixers: Sequence[MixerConfig]) -> "ModelConfig":
        """Returns the same decoder with a new mixer in each layer."""
        pairs = zip(self.layers, mixers, strict=True)
        return replace(self, layers=tuple(replace(layer, mixer=mixer) for layer, mixer in pairs))
