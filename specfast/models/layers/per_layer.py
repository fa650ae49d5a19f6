"""Per-layer embeddings, as Gemma's E models have: each layer gets a small input of its own for each token.

All layers' inputs are computed at the start of a pass, side by side in one buffer. A layer's last sublayer
gates its own by the residual, and projects it up.
"""

from dataclasses import dataclass, replace
from typing import Generic

from torch import Tensor

from specfast.backends.base import Activation, Norm, Weight
from specfast.backends.formats import WeightFormat
from specfast.models.cache import LayerCache
from specfast.models.layers.base import Sublayer, SublayerConfig, Workspace
from specfast.models.layers.norm import NormConfig
from specfast.models.stored import M, N, Rank, StoredArray, StoredMatrix, StoredNorm, WeightReader

_INPUTS = "per-layer inputs"


@dataclass(frozen=True)
class PerLayerConfig:
    """An input is (norm(projected embedding / √hidden) + √width * a table's row) / √2.

    The buffer holds that divided by √(width / 2), so that the table's row is added as it is. The norms
    take all these factors into their gains and their eps.
    """

    layers: int
    width: int
    vocabulary: int
    norm: NormConfig
    activation: Activation

    @property
    def total_width(self) -> int:
        return self.layers * self.width

    def build(
        self, reader: WeightReader, hidden: int, format: WeightFormat
    ) -> "PerLayerEmbedding[StoredMatrix, StoredNorm]":
        table = reader.tensor("embed_tokens_per_layer.weight", self.vocabulary, self.total_width)
        projection = reader.tensor("per_layer_model_projection.weight", self.total_width, hidden)
        gain = StoredArray(
            reader.tensor("per_layer_projection_norm.weight", self.width),
            adjust=lambda stored: (self.norm.gain(stored) * self.width**-0.5).repeat(self.layers, 1),
        )
        return PerLayerEmbedding(
            self,
            table=replace(reader.matrix(table, format), share=0),
            projection=reader.matrix(projection, format),
            norm=StoredNorm(gain, self.norm.eps * hidden),
        )


@dataclass(frozen=True)
class PerLayerEmbedding(Generic[M, N]):
    config: PerLayerConfig
    table: M
    projection: M
    norm: N

    def forward(self: "PerLayerEmbedding[Weight, Norm]", embedded: Tensor, work: Workspace) -> None:
        count = work.batch.count
        inputs = work.buffer(_INPUTS, self.config.total_width)[: len(embedded)]
        looked_up = work.buffer("per-layer rows", self.config.total_width)[: len(embedded)]
        work.ops.linear(embedded, self.projection, inputs, count)
        work.ops.norm_columns(inputs, 0, self.norm, count)
        work.ops.embed(self.table, work.batch, looked_up)
        work.ops.add_norm(inputs, looked_up, None, inputs, count)


@dataclass(frozen=True)
class PerLayerGateConfig(SublayerConfig):
    embedding: PerLayerConfig
    layer: int

    @property
    def replicated(self) -> bool:
        return True

    def divides_among(self, ranks: int) -> bool:
        return True

    def shard(self, rank: Rank) -> "PerLayerGateConfig":
        return self

    def build(self, reader: WeightReader, hidden: int) -> "PerLayerGate[StoredMatrix, StoredNorm]":
        width = self.embedding.width
        norm = replace(self.embedding.norm, eps=self.embedding.norm.eps / (width / 2))
        return PerLayerGate(
            self,
            gate=reader.matrix(reader.tensor("per_layer_input_gate.weight", width, hidden)),
            up=reader.matrix(reader.tensor("per_layer_projection.weight", hidden, width)),
            norm=norm.weights(reader, "post_per_layer_input_norm", hidden),
        )


@dataclass(frozen=True)
class PerLayerGate(Sublayer, Generic[M, N]):
    config: PerLayerGateConfig
    gate: M
    up: M
    norm: N

    def forward(
        self: "PerLayerGate[Weight, Norm]",
        x: Tensor,
        cache: LayerCache,
        out: Tensor,
        count: Tensor,
        work: Workspace,
    ) -> None:
        embedding = self.config.embedding
        inputs = work.buffer(_INPUTS, embedding.total_width)[: len(x)]
        gated = work.buffer("per-layer gate", embedding.width)[: len(x)]
        work.ops.linear(x, self.gate, gated, count, embedding.activation)
        work.ops.multiply(gated, inputs, self.config.layer * embedding.width, count)
        work.ops.linear(gated, self.up, out, count)
        work.ops.add_norm(out, None, self.norm, out, count)
