"""Attention over a paged KV cache, with grouped queries, RoPE and a sliding window."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic

from torch import Tensor

from specfast.backends.base import Norm, Weight
from specfast.backends.state import ForwardBatch
from specfast.checkpoint.tensors import StackedTensor
from specfast.models.cache import KVSpec, LayerCache
from specfast.models.layers.base import MixerConfig, Shapes, Sublayer, Workspace, linear_shapes
from specfast.models.layers.norm import NormConfig
from specfast.models.rope import Rope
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

_QK_NORMS = "self_attn.q_norm", "self_attn.k_norm"


@dataclass(frozen=True)
class AttentionWeights(Generic[M, N]):
    qkv: M
    qk_norm: N | None  # The norm of each head. Its gain has a row for the queries and one for the keys.
    wide_norms: list[N]  # The norms across all heads of the queries and of the keys, or none.
    out: M
    gate: M | None


@dataclass(frozen=True)
class AttentionConfig(MixerConfig):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None  # A sliding layer sees only this many keys, the row's own included.
    scale: float | None = None  # By default the scores are multiplied by 1 / sqrt(head_dim).
    qk_norm: NormConfig | None = None  # This norms each head of the queries and the keys.
    wide_norm: NormConfig | None = None  # This norms all heads of the queries as one, and those of the keys.
    qkv_bias: bool = False
    out_bias: bool = False
    gated: bool = False  # In the query projection, each head is followed by a gate for its result.
    # A checkpoint that has fused the three projections has one name.
    qkv_names: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out_name: str = "self_attn.o_proj"

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.query_width + 2 * self.key_width

    @property
    def cache_spec(self) -> KVSpec:
        return KVSpec(self.kv_heads, self.head_dim, self.window)

    def shapes(self, hidden: int) -> Shapes:
        queries = 2 * self.query_width if self.gated else self.query_width
        widths = [self.qkv_width] if len(self.qkv_names) == 1 else [queries, self.key_width, self.key_width]
        shapes = Shapes()
        for name, width in zip(self.qkv_names, widths, strict=True):
            shapes |= linear_shapes(name, width, hidden, self.qkv_bias)
        if norm := self.qk_norm or self.wide_norm:
            for name, width in zip(_QK_NORMS, (self.query_width, self.key_width), strict=True):
                shapes |= norm.shapes(name, width if self.wide_norm else self.head_dim)
        return shapes | linear_shapes(self.out_name, hidden, self.query_width, self.out_bias)

    @property
    def replicated(self) -> bool:
        """A norm across all heads needs them all on one rank."""
        return self.wide_norm is not None

    def divides_among(self, ranks: int) -> bool:
        return self.heads % ranks == 0

    def kv_heads_of(self, rank: Rank) -> list[int]:
        """Returns the KV heads of a rank, each for equally many of its heads. Ranks may hold the same."""
        heads = rank.heads(self.heads)
        group = self.heads // self.kv_heads
        return [head // group for head in heads[:: math.gcd(len(heads), group)]]

    def shard(self, rank: Rank) -> "AttentionConfig":
        if self.replicated:
            return self
        return replace(self, heads=self.heads // rank.count, kv_heads=len(self.kv_heads_of(rank)))

    def weights(self, reader: WeightReader) -> AttentionWeights[StoredMatrix, StoredNorm]:
        wide_norms = []
        if self.wide_norm:
            reader = replace(reader, rank=Rank())
            for name, width in zip(_QK_NORMS, (self.query_width, self.key_width), strict=True):
                wide_norms.append(self.wide_norm.weights(reader, name, width))
        heads = reader.rank.heads(self.heads)
        qk_norm = None
        if self.qk_norm:
            gains = (reader[f"{name}.weight"].cut(0, run) for name in _QK_NORMS for run in self._rope_order)
            gain = StoredArray(StackedTensor(*gains), (2, -1), self.qk_norm.gain)
            qk_norm = StoredNorm(gain, self.qk_norm.eps)
        gate = None
        if self.gated:
            runs = self._channels([2 * head + 1 for head in heads], [range(self.head_dim)])
            gate = reader.column_parallel([(self.qkv_names[0], run) for run in runs])
        out = reader.row_parallel(self.out_name, head_channels(heads, self.head_dim))
        return AttentionWeights(self.qkv_matrix(reader, heads), qk_norm, wide_norms, out, gate)

    def qkv_matrix(self, reader: WeightReader, heads: Sequence[int]) -> StoredMatrix:
        """Returns the projection to the queries of `heads`, and to the keys and values of the rank."""
        query_heads = [2 * head for head in heads] if self.gated else heads
        key_heads = value_heads = self.kv_heads_of(reader.rank)
        names = self.qkv_names
        if len(names) == 1:
            names *= 3
            key_heads = [self.heads + head for head in key_heads]
            value_heads = [self.kv_heads + head for head in key_heads]
        channels = (
            self._channels(query_heads, self._rope_order),
            self._channels(key_heads, self._rope_order),
            self._channels(value_heads, [range(self.head_dim)]),
        )
        pairs = zip(names, channels, strict=True)
        return reader.column_parallel([(name, run) for name, runs in pairs for run in runs])

    @property
    def _rope_order(self) -> list[range]:
        return self.rope.channel_order() if self.rope else [range(self.head_dim)]

    def _channels(self, heads: Iterable[int], order: Sequence[range]) -> list[range]:
        """Returns the channels of these heads, each head's in the given order, in as few runs as possible."""
        runs: list[range] = []
        for head in heads:
            for part in order:
                start = head * self.head_dim + part.start
                first = runs.pop().start if runs and runs[-1].stop == start else start
                runs.append(range(first, start + len(part)))
        return runs

    def build(self, weights: AttentionWeights[Weight, Norm], workspace: Workspace) -> "Attention":
        return Attention(self, weights, workspace)


class Attention(Sublayer):
    def __init__(
        self, config: AttentionConfig, weights: AttentionWeights[Weight, Norm], workspace: Workspace
    ) -> None:
        super().__init__(workspace)
        self.config = config
        self.weights = weights
        self.mask = self.batch  # A drafter may put the same rows with other ancestors here.
        self.rope_table = workspace.rope_table(config.rope) if config.rope else None
        self._qkv = workspace.buffer("qkv", config.qkv_width)
        self._attended = workspace.buffer("attended", config.query_width)
        self._gates = workspace.buffer("gates", config.query_width if config.gated else 0)

    def project(self, x: Tensor, qkv: Tensor) -> None:
        self.ops.linear(x, self.weights.qkv, qkv, self.batch.count)
        for first, norm in zip((0, self.config.query_width), self.weights.wide_norms, strict=False):
            self.ops.norm_columns(qkv, first, norm, self.batch.count)

    def store(self, qkv: Tensor, cache: LayerCache, batch: ForwardBatch) -> None:
        """Rotates the queries, if `qkv` has them, and puts the keys and values in the cache."""
        self.ops.rope_store(qkv, self.rope_table, cache.store, cache.layer, batch, self.weights.qk_norm)

    def forward(self, x: Tensor, cache: LayerCache, out: Tensor, count: Tensor) -> None:
        qkv = self._qkv[: len(x)]
        attended = self._attended[: len(x)]
        self.project(x, qkv)
        self.store(qkv, cache, self.batch)
        self.ops.attend(
            qkv, cache.store, cache.layer, self.mask, attended, self.config.window, self.config.scale
        )
        if self.weights.gate:
            gates = self._gates[: len(x)]
            self.ops.linear(x, self.weights.gate, gates, count)
            self.ops.gate(attended, gates, count)
        self.ops.linear(attended, self.weights.out, out, count)
