"""The weights of a decoder, and how they are arranged from a checkpoint's tensors."""

from dataclasses import dataclass
from typing import Any, Generic

from specfast.backends.base import Norm, Weight
from specfast.backends.formats import INT8
from specfast.checkpoint.tensors import stored_format
from specfast.models.config import ModelConfig
from specfast.models.layers.norm import NormConfig, scaling
from specfast.models.shapes import HEAD
from specfast.models.stored import M, N, StoredMatrix, StoredNorm, WeightReader


@dataclass(frozen=True)
class LayerWeights(Generic[N]):
    """An input norm precedes its sublayer. In a post-norm model it is that of the sublayer before."""

    mixer_norm: N | None
    mixer: Any  # This and `mlp` are what their kind's `weights` returns.
    mlp_norm: N | None
    mlp: Any
    mixer_result_norm: N | None
    mlp_result_norm: N | None


@dataclass(frozen=True)
class ModelWeights(Generic[M, N]):
    layers: list[LayerWeights[N]]
    norm: N | None
    embedding: M
    head: M | None  # Only rank 0 has one.
    positions: M | None = None
    project_in: M | None = None
    project_out: M | None = None
    embedding_norm: N | None = None
    bytes_per_pass: int = 0  # A pass reads all weights but the tables that it only looks up.


StoredWeights = ModelWeights[StoredMatrix, StoredNorm]
PackedWeights = ModelWeights[Weight, Norm]


def layer_reader(config: ModelConfig, reader: WeightReader, index: int) -> WeightReader:
    return reader.under(f"{config.names.layers}.{index}")


def _norms(
    norm: NormConfig | None, reader: WeightReader, names: tuple[str, str], hidden: int
) -> list[StoredNorm | None]:
    return [norm.weights(reader, name, hidden) if norm else None for name in names]


def read_layers(
    config: ModelConfig, reader: WeightReader
) -> tuple[list[LayerWeights[StoredNorm]], StoredNorm | None]:
    """Returns the weights of the layers, and the norm that follows the last."""
    layers = []
    last_norm = None
    for index, layer in enumerate(config.layers):
        tensors = layer_reader(config, reader, index)
        norms = _norms(layer.input_norm, tensors, config.names.input_norms, config.hidden)
        if config.post_norm:  # The norm after one sublayer is the norm before the next.
            norms.insert(0, last_norm)
            last_norm = norms.pop()
        results = _norms(layer.result_norm, tensors, config.names.result_norms, config.hidden)
        layers.append(
            LayerWeights(
                norms[0], layer.mixer.weights(tensors), norms[1], layer.mlp.weights(tensors), *results
            )
        )
    if config.final_norm:
        last_norm = config.final_norm.weights(reader, config.names.norm, config.hidden)
    return layers, last_norm


def read_weights(config: ModelConfig, reader: WeightReader, vocabulary: int) -> StoredWeights:
    """Returns all weights of the reader's rank, with the embedding and the head cut to `vocabulary`."""
    names = config.names
    wide = INT8 if reader.format.bits < 8 else reader.format  # The head suffers most from fewer bits.
    table = reader[f"{names.embedding}.weight"]
    embedding = reader.matrix(table.cut(0, slice(vocabulary)), wide)
    head = embedding if reader[HEAD] is table else reader.matrix(reader[HEAD].cut(0, slice(vocabulary)), wide)
    positions = None
    if names.positions:  # A pass reads next to nothing of this table, so quantising would only lose.
        rows = reader[f"{names.positions}.weight"].cut(0, slice(names.first_position, None))
        positions = reader.matrix(rows, stored_format({"": rows}) if wide.group_size else wide)
    project_in, project_out = (
        reader.matrix(reader[f"{name}.weight"], wide) if config.embedding_width else None
        for name in names.projections
    )
    embedding_norm = None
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
    )
