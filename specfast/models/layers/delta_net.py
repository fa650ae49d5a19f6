"""The gated DeltaNet (arXiv 2412.06464), a recurrent mixer whose state has a fixed size."""

from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from specfast.backends.base import DeltaRule, Norm, Weight
from specfast.checkpoint.tensors import StackedTensor
from specfast.models.cache import LayerCache, StateSpec
from specfast.models.layers.base import MixerConfig, Sublayer, Workspace
from specfast.models.layers.norm import NormConfig
from specfast.models.stored import (
    M,
    N,
    Projection,
    Rank,
    StoredArray,
    StoredMatrix,
    StoredNorm,
    WeightReader,
    head_channels,
)


@dataclass(frozen=True)
class DeltaNetConfig(MixerConfig):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm: NormConfig
    interleaved: bool = False  # As in Qwen3-Next, two fused projections have each key head's inputs together.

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

    def divides_among(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0

    def shard(self, rank: Rank) -> "DeltaNetConfig":
        return replace(
            self, key_heads=self.key_heads // rank.count, value_heads=self.value_heads // rank.count
        )

    def build(self, reader: WeightReader, hidden: int) -> "DeltaNet[StoredMatrix, StoredNorm]":
        reader = reader.under("linear_attn")
        channels = 2 * self.key_width + self.value_width
        key_heads = reader.rank.heads(self.key_heads)
        value_heads = reader.rank.heads(self.value_heads)
        values = head_channels(value_heads, self.value_dim)
        qkv = [
            head_channels(key_heads, self.key_dim),
            head_channels(key_heads, self.key_dim, offset=self.key_width),
            head_channels(value_heads, self.value_dim, offset=2 * self.key_width),
        ]
        if self.interleaved:
            inputs = self._interleaved_inputs(reader, hidden, key_heads)
        else:
            inputs = [
                *((reader.projection("in_proj_qkv", channels, hidden), run) for run in qkv),
                (reader.projection("in_proj_z", self.value_width, hidden), values),
                (reader.projection("in_proj_b", self.value_heads, hidden), value_heads),
                (reader.projection("in_proj_a", self.value_heads, hidden), value_heads),
            ]
        taps = [reader.tensor("conv1d.weight", channels, 1, self.taps).cut(0, run) for run in qkv]
        decay = [reader.tensor(name, self.value_heads).cut(0, value_heads) for name in ("A_log", "dt_bias")]
        return DeltaNet(
            self.shard(reader.rank),
            qkv=reader.column_parallel(inputs),
            out=reader.row_parallel(reader.projection("out_proj", hidden, self.value_width), values),
            taps=StoredArray(StackedTensor(*taps), (-1, self.taps), torch.t),
            decay=StoredArray(StackedTensor(*decay), (2, -1)),
            norm=self.norm.weights(reader, "norm", self.value_dim),
        )

    def _interleaved_inputs(
        self, reader: WeightReader, hidden: int, key_heads: range
    ) -> list[tuple[Projection, range]]:
        """Returns the channels of these heads' queries, then of their keys, values, gates, b and a."""
        group = self.value_heads // self.key_heads
        fused = {
            "in_proj_qkvz": [self.key_dim] * 2 + [group * self.value_dim] * 2,
            "in_proj_ba": [group] * 2,
        }
        inputs = []
        for name, widths in fused.items():
            projection = reader.projection(name, self.key_heads * sum(widths), hidden)
            for part, width in enumerate(widths):
                starts = (head * sum(widths) + sum(widths[:part]) for head in key_heads)
                inputs += [(projection, range(start, start + width)) for start in starts]
        return inputs


@dataclass(frozen=True, eq=False)
class DeltaNet(Sublayer, Generic[M, N]):
    """The taps and the decay are each a `StoredArray`, and once loaded a tensor as in `DeltaRule`."""

    config: DeltaNetConfig
    qkv: M  # This gives the whole input of the op `recur`, which starts with the queries, keys and values.
    out: M
    taps: Any
    decay: Any
    norm: N

    def forward(
        self: "DeltaNet[Weight, Norm]",
        x: Tensor,
        cache: LayerCache,
        out: Tensor,
        count: Tensor,
        work: Workspace,
    ) -> None:
        inputs = work.buffer("recurrent inputs", self.config.cache_spec.input_width)[: len(x)]
        tree_inputs = self._tree_inputs(work)[: len(x)]
        work.ops.linear(x, self.qkv, inputs, work.batch.count)
        work.ops.add_norm(inputs[: len(tree_inputs)], None, None, tree_inputs, work.batch.outputs)  # A copy.
        outputs = self._recur(inputs, cache, work, commit=False)
        work.ops.linear(outputs[: len(x)], self.out, out, count)

    def commit(self: "DeltaNet[Weight, Norm]", cache: LayerCache, work: Workspace) -> None:
        self._recur(self._tree_inputs(work), cache, work, commit=True)

    def _tree_inputs(self, work: Workspace) -> Tensor:
        """Returns the layer's own buffer, which keeps a tree's inputs until its accepted nodes are known."""
        return work.buffer(self, self.config.cache_spec.input_width, rows=work.batch.max_outputs)

    def _recur(
        self: "DeltaNet[Weight, Norm]", inputs: Tensor, cache: LayerCache, work: Workspace, commit: bool
    ) -> Tensor:
        rule = DeltaRule(self.config.key_heads, self.config.key_dim, self.taps, self.decay, self.norm)
        outputs = work.buffer("recurrent outputs", self.config.value_width)
        work.ops.recur(inputs, rule, cache.store, cache.layer, work.batch, outputs, commit)
        return outputs
