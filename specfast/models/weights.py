"""The weights of a decoder, and how they are read from a checkpoint's tensors."""

from dataclasses import dataclass
from typing import Any, Generic

from specfast.backends.base import Norm, Weight
from specfast.backends.formats import INT8
from specfast.checkpoint.tensors import stored_format
from specfast.models.config import ModelConfig
from specfast.models.layers.norm import NormConfig, scaling
from specfast.models.layers.per_layer import PerLayerEmbedding
from specfast.models.stored import M, N, StoredArray, StoredMatrix, StoredNorm, WeightReader

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Layer(Generic[N]):
    """An input norm precedes its sublayer. In a post-norm model it is that of the sublayer before."""

    mixer_norm: N | None
    mixer: Any  # This, `mlp` and `extra` are the `Sublayer` that their config has built.
    mlp_norm: N | None
    mlp: Any
    mixer_result_norm: N | None
    mlp_result_norm: N | None
    extra: Any
    scale: Any  # This is None, or a `StoredArray` and once loaded a tensor.


@dataclass(frozen=True)
class ModelWeights(Generic[M, N]):
    layers: list[Layer[N]]
    norm: N | None
    embedding: M
    head: M | None  # Only rank 0 has one.
    positions: M | None = None
    project_in: M | None = None
    project_out: M | None = None
    embedding_norm: N | None = None
    per_layer: PerLayerEmbedding[M, N] | None = None
    bytes_per_pass: int = 0  # A pass reads all weights but the tables that it only looks up.


StoredWeights = ModelWeights[StoredMatrix, StoredNorm]
PackedWeights = ModelWeights[Weight, Norm]


def _norm(norm: NormConfig | None, reader: WeightReader, name: str, width: int) -> StoredNorm | None:
    return norm.weights(reader, name, width) if norm else None


def read_layers(
    config: ModelConfig, reader: WeightReader
) -> tuple[list[Layer[StoredNorm]], StoredNorm | None]:
    """Returns the layers, and the norm that follows the last."""
    names = config.names
    layers = []
    last_norm = None
    for index, layer in enumerate(config.layers):
        tensors = reader.under(f"{names.layers}.{index}")
        mixer = layer.mixer.build(tensors, config.hidden)
        mlp = layer.mlp.build(tensors, config.hidden)
        extra = layer.extra.build(tensors, config.hidden) if layer.extra else None
        scale = StoredArray(tensors.tensor(names.layer_scale, 1)) if names.layer_scale else None
        input_norms = [
            _norm(None if sublayer.reads_residual else layer.input_norm, tensors, name, config.hidden)
            for sublayer, name in zip((layer.mixer, layer.mlp), names.input_norms, strict=True)
        ]
        result_norms = [_norm(layer.result_norm, tensors, name, config.hidden) for name in names.result_norms]
        if config.post_norm:  # The norm after one sublayer is the norm before the next.
            input_norms.insert(0, last_norm)
            last_norm = input_norms.pop()
        layers.append(
            Layer(input_norms[0], mixer, input_norms[1], mlp, result_norms[0], result_norms[1], extra, scale)
        )
    if config.final_norm:
        last_norm = config.final_norm.weights(reader, names.norm, config.hidden)
    return layers, last_norm


def read_weights(config: ModelConfig, reader: WeightReader, vocabulary: int) -> StoredWeights:
    """Returns all weights of the reader's rank, with the embedding and the head cut to `vocabulary`."""
    names = config.names
    width = config.embedding_width or config.hidden
    wide = INT8 if reader.format.bits < 8 else reader.format  # The head suffers most from fewer bits.
    table = reader.tensor(f"{names.embedding}.weight", config.vocabulary, width)
    head_table = reader.tensor(HEAD, config.vocabulary, width)
    embedding = reader.matrix(table.cut(0, slice(vocabulary)), wide)
    head = embedding if head_table is table else reader.matrix(head_table.cut(0, slice(vocabulary)), wide)
    positions = project_in = project_out = embedding_norm = None
    if names.positions:  # A pass reads next to nothing of this table, so quantising would only lose.
        whole = reader.tensor(
            f"{names.positions}.weight", names.first_position + config.context, config.hidden
        )
        rows = whole.cut(0, slice(names.first_position, None))
        positions = reader.matrix(rows, stored_format({"": rows}) if wide.group_size else wide)
    if config.embedding_width:
        project_in = reader.matrix(
            reader.tensor(f"{names.projections[0]}.weight", config.hidden, width), wide
        )
        project_out = reader.matrix(
            reader.tensor(f"{names.projections[1]}.weight", width, config.hidden), wide
        )
    if config.embedding_scale != 1:
        embedding_norm = scaling(config.embedding_scale).weights(reader, names.embedding, config.hidden)
    is_driver = reader.rank.index == 0
    return ModelWeights(
        *read_layers(config, reader),
        embedding=embedding,
        head=head if is_driver else None,
        positions=positions,
        project_in=project_in,
        project_out=project_out if is_driver else None,
        embedding_norm=embedding_norm,
        per_layer=config.per_layer.build(reader, config.hidden, wide) if config.per_layer else None,
    )
