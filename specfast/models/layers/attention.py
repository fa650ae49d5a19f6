"""Attention over a paged KV cache, with grouped queries, RoPE and a sliding window."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from specfast.backends.base import Norm, Weight
from specfast.backends.state import ForwardBatch
from specfast.checkpoint.tensors import StackedTensor
from specfast.models.cache import KVSpec, LayerCache
from specfast.models.layers.base import MixerConfig, Sublayer, Workspace
from specfast.models.layers.norm import NormConfig
from specfast.models.rope import Rope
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

_QK_NORMS = "self_attn.q_norm", "self_attn.k_norm"


@dataclass(frozen=True)
class AttentionConfig(MixerConfig):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None  # A sliding layer sees only this many keys, the row's own included.
    causal: bool = True  # Without this, the rows of a drafted block all see each other.
    scale: float | None = None  # By default the scores are multiplied by 1 / sqrt(head_dim).
    qk_norm: NormConfig | None = None  # This norms each head of the queries and the keys.
    value_norm: bool = False  # With this, `qk_norm` also norms each head of the values, with no gain.
    wide_norm: NormConfig | None = None  # This norms all heads of the queries as one, and those of the keys.
    inputs: int = 1  # The queries, keys and values are projected from this many hidden states.
    qkv_bias: bool = False
    out_bias: bool = False
    gated: bool = False  # In the query projection, each head is followed by a gate for its result.
    sinks: bool = False  # Each head has a learned score, which takes a share of its softmax.
    shared_layer: int | None = None
    # Fused projections have one name. If the keys double as values, their name is there twice.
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
        return self.query_width + (0 if self.queries_only else 2 * self.key_width)

    @property
    def queries_only(self) -> bool:
        return self.shared_layer is not None

    @property
    def cache_spec(self) -> KVSpec:
        return KVSpec(self.kv_heads, self.head_dim, self.window)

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

    def build(self, reader: WeightReader, hidden: int) -> "Attention[StoredMatrix, StoredNorm]":
        wide_norms = []
        if self.wide_norm:
            reader = replace(reader, rank=Rank())
            for name, width in zip(_QK_NORMS, (self.query_width, self.key_width), strict=True):
                wide_norms.append(self.wide_norm.weights(reader, name, width))
        heads = reader.rank.heads(self.heads)
        qkv = self.qkv_matrix(reader, hidden, heads)
        qk_norm = self._head_norm(reader, self.qk_norm) if self.qk_norm else None
        gate = sinks = None
        if self.sinks:
            sinks = StoredArray(reader.tensor("self_attn.sinks", self.heads).cut(0, heads))
        if self.gated:
            runs = self._channels([2 * head + 1 for head in heads], [range(self.head_dim)])
            gate = reader.column_parallel([(self._projections(reader, hidden)[0], run) for run in runs])
        out = reader.row_parallel(
            reader.projection(self.out_name, hidden, self.query_width, self.out_bias),
            head_channels(heads, self.head_dim),
        )
        return Attention(self.shard(reader.rank), qkv, qk_norm, wide_norms, out, gate, sinks)

    def _head_norm(self, reader: WeightReader, norm: NormConfig) -> StoredNorm:
        """Returns the norm of the op `rope_store`. Without keys, their row of gains repeats the queries'."""
        names = _QK_NORMS[:1] * 2 if self.queries_only else _QK_NORMS
        gains = [reader.tensor(f"{name}.weight", self.head_dim) for name in names]
        stacked = StackedTensor(*(gain.cut(0, run) for gain in gains for run in self._rope_order))

        def adjust(stored: Tensor) -> Tensor:
            gain = norm.gain(stored)
            return torch.cat([gain, torch.ones_like(gain[:1])]) if self.value_norm else gain

        return StoredNorm(StoredArray(stacked, (2, -1), adjust), norm.eps)

    def qkv_matrix(self, reader: WeightReader, hidden: int, heads: Sequence[int]) -> StoredMatrix:
        """Returns the projection to the queries of `heads`, and to the keys and values of the rank."""
        query_heads = [2 * head for head in heads] if self.gated else heads
        key_heads = value_heads = self.kv_heads_of(reader.rank)
        projections = self._projections(reader, hidden)
        if len(self.qkv_names) == 1:
            projections *= 3
            key_heads = [self.heads + head for head in key_heads]
            value_heads = [self.kv_heads + head for head in key_heads]
        channels = (
            self._channels(query_heads, self._rope_order),
            self._channels(key_heads, self._rope_order),
            self._channels(value_heads, [range(self.head_dim)]),
        )
        pairs = zip(projections, channels[: len(projections)], strict=True)
        return reader.column_parallel([(projection, run) for projection, runs in pairs for run in runs])

    def _projections(self, reader: WeightReader, hidden: int) -> list[Projection]:
        queries = 2 * self.query_width if self.gated else self.query_width
        widths = [self.qkv_width] if len(self.qkv_names) == 1 else [queries, self.key_width, self.key_width]
        pairs = list(zip(self.qkv_names, widths, strict=True))
        return [
            reader.projection(name, width, self.inputs * hidden, self.qkv_bias)
            for name, width in (pairs[:1] if self.queries_only else pairs)
        ]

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


@dataclass(frozen=True)
class Attention(Sublayer, Generic[M, N]):
    config: AttentionConfig
    qkv: M
    qk_norm: N | None  # The norm of each head, as the op `rope_store` takes it.
    wide_norms: list[N]  # The norms across all heads of the queries and of the keys, or none.
    out: M
    gate: M | None
    sinks: Any  # This is None, or a `StoredArray` and once loaded a tensor.

    def project(
        self: "Attention[Weight, Norm]", x: Tensor, qkv: Tensor, count: Tensor, work: Workspace
    ) -> None:
        work.ops.linear(x, self.qkv, qkv, count)
        for first, norm in zip((0, self.config.query_width), self.wide_norms, strict=False):
            work.ops.norm_columns(qkv, first, norm, count)

    def store(
        self: "Attention[Weight, Norm]", qkv: Tensor, cache: LayerCache, batch: ForwardBatch, work: Workspace
    ) -> None:
        """Rotates the queries, if `qkv` has them, and puts the keys and values in the cache."""
        rope = self.config.rope
        table = work.rope_table(rope) if rope else None
        scales = work.query_scales(rope) if rope else None
        work.ops.rope_store(
            qkv, table, cache.store, cache.layer, batch, self.qk_norm, scales, self.config.queries_only
        )

    def forward(
        self: "Attention[Weight, Norm]",
        x: Tensor,
        cache: LayerCache,
        out: Tensor,
        count: Tensor,
        work: Workspace,
    ) -> None:
        qkv = work.buffer("qkv", self.config.qkv_width)[: len(x)]
        attended = work.buffer("attended", self.config.query_width)[: len(x)]
        projected = work.batch.first(count) if self.config.queries_only else work.batch
        self.project(x, qkv, projected.count, work)
        self.store(qkv, cache, projected, work)
        mask = work.batch if self.config.causal else work.non_causal_batch
        work.ops.attend(
            qkv,
            cache.store,
            cache.layer,
            mask.first(count),
            attended,
            self.config.window,
            self.config.scale,
            self.sinks,
        )
        if self.gate:
            gates = work.buffer("gates", self.config.query_width)[: len(x)]
            work.ops.linear(x, self.gate, gates, count, "sigmoid")
            work.ops.multiply(attended, gates, 0, count)
        work.ops.linear(attended, self.out, out, count)
