"""The gated DeltaNet (arXiv 2412.06464), a recurrent mixer whose state has a fixed size."""

from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from specfast.backends.base import DeltaRule, Norm, Weight
from specfast.checkpoint.tensors import StackedTensor
from specfast.models.cache import LayerCache, StateSpec
from specfast.models.layers.base import MixerConfig, Shapes, Sublayer, Workspace, linear_shapes
from specfast.models.layers.norm import NormConfig
from specfast.models.stored import (
    M,
    N,
    Rank,
    StoredArray,
    StoredMatrix,
    StoredNorm,
    WeightReader,
    head_channels,
)


@dataclass(frozen=True)
class DeltaNetWeights(Generic[M, N]):
    """The taps and the decay are each a `StoredArray`, and once loaded a tensor as in `DeltaRule`."""

    qkv: M  # This gives the whole input of the op `recur`, which starts with the queries, keys and values.
    out: M
    taps: Any
    decay: Any
    norm: N


@dataclass(frozen=True)
class DeltaNetConfig(MixerConfig):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm: NormConfig
    name: str = "linear_attn"

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def cache_spec(self) -> StateSpec:
        """The layouts of a state and of an input are those of `StateCache` and of the op `recur`."""
        head_size = self.key_dim * self.value_dim + self.taps * (2 * self.key_dim + self.value_dim)
        input_width = 2 * (self.key_width + self.value_width + self.value_heads)
        return StateSpec(self.value_heads, head_size, input_width)

    def shapes(self, hidden: int) -> Shapes:
        heads = self.value_heads
        channels = 2 * self.key_width + self.value_width
        shapes: Shapes = {"conv1d.weight": (channels, 1, self.taps), "A_log": (heads,), "dt_bias": (heads,)}
        for part, width in (("qkv", channels), ("z", self.value_width), ("b", heads), ("a", heads)):
            shapes |= linear_shapes(f"in_proj_{part}", width, hidden)
        shapes |= self.norm.shapes("norm", self.value_dim)
        shapes |= linear_shapes("out_proj", hidden, self.value_width)
        return {f"{self.name}.{name}": shape for name, shape in shapes.items()}

    def divides_among(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0

    def shard(self, rank: Rank) -> "DeltaNetConfig":
        return replace(
            self, key_heads=self.key_heads // rank.count, value_heads=self.value_heads // rank.count
        )

    def weights(self, reader: WeightReader) -> DeltaNetWeights[StoredMatrix, StoredNorm]:
        reader = reader.under(self.name)
        key_heads = reader.rank.heads(self.key_heads)
        value_heads = reader.rank.heads(self.value_heads)
        values = head_channels(value_heads, self.value_dim)
        qkv = [
            head_channels(key_heads, self.key_dim),
            head_channels(key_heads, self.key_dim, offset=self.key_width),
            head_channels(value_heads, self.value_dim, offset=2 * self.key_width),
        ]
        inputs = [*(("qkv", run) for run in qkv), ("z", values), ("b", value_heads), ("a", value_heads)]
        taps = StackedTensor(*(reader["conv1d.weight"].cut(0, run) for run in qkv))
        decay = StackedTensor(*(reader[name].cut(0, value_heads) for name in ("A_log", "dt_bias")))
        return DeltaNetWeights(
            qkv=reader.column_parallel([(f"in_proj_{part}", run) for part, run in inputs]),
            out=reader.row_parallel("out_proj", values),
            taps=StoredArray(taps, (-1, self.taps), torch.t),
            decay=StoredArray(decay, (2, -1)),
            norm=self.norm.weights(reader, "norm", self.value_dim),
        )

    def build(self, weights: DeltaNetWeights[Weight, Norm], workspace: Workspace) -> "DeltaNet":
        return DeltaNet(self, weights, workspace)


class DeltaNet(Sublayer):
    def __init__(
        self, config: DeltaNetConfig, weights: DeltaNetWeights[Weight, Norm], workspace: Workspace
    ) -> None:
        super().__init__(workspace)
        self._weights = weights
        self._rule = DeltaRule(config.key_heads, config.key_dim, weights.taps, weights.decay, weights.norm)
        self._inputs = workspace.buffer("recurrent inputs", config.cache_spec.input_width)
        self._outputs = workspace.buffer("recurrent outputs", config.value_width)
        # A tree's inputs are kept until it is known which of its nodes are accepted.
        self._tree_inputs = torch.empty_like(self._inputs[: self.batch.max_outputs])

    def forward(self, x: Tensor, cache: LayerCache, out: Tensor, count: Tensor) -> None:
        inputs = self._inputs[: len(x)]
        tree_inputs = self._tree_inputs[: len(x)]
        self.ops.linear(x, self._weights.qkv, inputs, self.batch.count)
        self.ops.add_norm(inputs[: len(tree_inputs)], None, None, tree_inputs, self.batch.outputs)  # A copy.
        self._recur(inputs, cache, commit=False)
        self.ops.linear(self._outputs[: len(x)], self._weights.out, out, count)

    def commit(self, cache: LayerCache) -> None:
        self._recur(self._tree_inputs, cache, commit=True)

    def _recur(self, inputs: Tensor, cache: LayerCache, commit: bool) -> None:
        self.ops.recur(inputs, self._rule, cache.store, cache.layer, self.batch, self._outputs, commit)
