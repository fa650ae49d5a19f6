"""The back end in eager PyTorch, for any device. It defines the ops that the others are tested against."""

import sys
from collections.abc import Callable, Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from specfast.backends.base import Activation, Norm, Source, TorchBackend, Weight
from specfast.backends.formats import WeightFormat
from specfast.backends.quantize import quantized
from specfast.backends.queue import Queue
from specfast.backends.reference import drafting, layers, sampling
from specfast.backends.reference.trees import grow
from specfast.backends.state import NODES, OFF_PATH, PAGE, ForwardBatch, KVCache, Row


def _entries(cache: KVCache, pool: Tensor) -> Tensor:
    """Views keys or values as [layers, heads, slots, head_dim]."""
    return pool.view(*pool.shape[:2], -1, cache.head_dim)


def _slots(cache: KVCache, requests: Sequence[int] | int, indices: Sequence[int]) -> Tensor:
    index = torch.tensor(indices, dtype=torch.int64, device=cache.block_tables.device)
    return cache.block_tables[requests, index // PAGE].long() * PAGE + index % PAGE


def _visible(row: Row) -> list[int]:
    return [*range(row.base), *(row.base + node for node in range(NODES) if row.ancestors >> node & 1)]


class ReferenceBackend(TorchBackend, layers.LayerOps, drafting.DraftingOps, sampling.SamplingOps):
    """Quantised weights get their format's values, but are held in the activations' dtype."""

    name = "reference"
    buckets: Sequence[int] = (256,)
    max_head_dim = sys.maxsize
    cheap_rows = 4

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.queue = Queue(device)

    def weight_bytes(self, channels: int, columns: int, format: WeightFormat) -> int:
        return channels * columns * self.dtype.itemsize

    def pack(
        self,
        parts: Sequence[Source],
        format: WeightFormat,
        bias: Tensor | None = None,
        importance: Tensor | None = None,
    ) -> Weight:
        channels, columns = parts[0].shape
        values = torch.empty(len(parts), channels, columns, dtype=self.dtype, device=self.device)
        for part, out in zip(parts, values, strict=True):
            for first in range(0, channels, 1024):
                rows = part[first : first + 1024].to(self.device)
                if not format.group_size:
                    rows = rows.to(format.dtype)
                elif not format.imported:
                    rows = quantized(rows, format, importance)
                out[first : first + 1024] = rows
        bias = None if bias is None else bias.flatten().to(values)
        return Weight(format, channels, columns, len(parts) == 2, values.flatten(0, 1), bias)

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        return ops

    def close(self) -> None:
        """Does nothing, since its collectives run in Python."""

    def embed(self, weight: Weight, batch: ForwardBatch, out: Tensor, by_position: bool = False) -> None:
        for r, row in enumerate(batch.read()):
            token = int(batch.drafts[row.req_index, row.node]) if row.node else row.token
            index = row.position if by_position else token
            out[r] = weight.values[index] if index < len(weight.values) else 0

    def add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        norm: Norm | None,
        out: Tensor,
        count: Tensor,
        scale: Tensor | None = None,
    ) -> None:
        n = int(count)
        x = residual[:n].float()
        for term in () if delta is None else delta.view(-1, *residual.shape):
            x = x + term[:n]
        residual[:n] = x if scale is None else x * scale
        x = residual[:n].float()
        if norm and norm.bias is not None:
            x = F.layer_norm(x, x.shape[1:], norm.gain, norm.bias, norm.eps)
        elif norm:
            x = F.rms_norm(x, x.shape[1:], norm.gain, norm.eps)
        out[:n] = x

    def norm_columns(self, x: Tensor, first: int, norm: Norm, count: Tensor) -> None:
        columns = x[: int(count), first : first + norm.gain.numel()].unflatten(1, norm.gain.shape)
        columns[:] = F.rms_norm(columns.float(), norm.gain.shape[-1:], eps=norm.eps) * norm.gain

    def linear(
        self, x: Tensor, weight: Weight, out: Tensor, count: Tensor, activation: Activation = "none"
    ) -> None:
        for first, piece in weight.pieces():
            parts = F.linear(x[: int(count)], piece.values, piece.bias).split(piece.channels, dim=-1)
            out[: int(count), first : first + piece.channels] = layers.activate(activation, *parts)

    def rope_store(
        self,
        qkv: Tensor,
        rope: Tensor | None,
        cache: KVCache,
        layer: int,
        batch: ForwardBatch,
        norm: Norm | None = None,
        query_scales: Tensor | None = None,
        queries_only: bool = False,
    ) -> None:
        rows = batch.read()
        positions = [row.position for row in rows]
        heads = qkv.unflatten(1, (-1, cache.head_dim))[: len(rows)]
        kv_heads = 0 if queries_only else cache.keys.shape[1]
        parts = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        for index, part in enumerate(parts):  # These are the queries, the keys and the values.
            x = part.float()
            if norm and index < len(norm.gain):
                x = F.rms_norm(x, [cache.head_dim], eps=norm.eps) * norm.gain[index]
            if rope is not None and index < 2:
                cos, sin = rope[positions, None].chunk(2, dim=-1)
                a, b = x.chunk(2, dim=-1)
                x = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
            if query_scales is not None and index == 0:
                x = x * query_scales[positions, None, None]
            part[:] = x
        if queries_only:
            return
        slots = _slots(cache, [row.req_index for row in rows], [row.base + row.node for row in rows])
        keys, values = heads[:, -2 * kv_heads :].transpose(0, 1).chunk(2)
        _entries(cache, cache.keys)[layer][:, slots] = keys
        _entries(cache, cache.values)[layer][:, slots] = values

    def attend(
        self,
        qkv: Tensor,
        cache: KVCache,
        layer: int,
        batch: ForwardBatch,
        out: Tensor,
        window: int | None = None,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        shape = (cache.keys.shape[1], -1, cache.head_dim)
        for req_index, members in groupby(enumerate(batch.read()), key=lambda member: member[1].req_index):
            rows = list(members)
            slots = _slots(
                cache, req_index, range(max(row.base + row.ancestors.bit_length() for _, row in rows))
            )
            keys, values = (
                _entries(cache, pool)[layer][:, slots].float() for pool in (cache.keys, cache.values)
            )
            for r, row in rows:
                start = max(row.position + 1 - window, 0) if window else 0
                seen = slice(start, row.base + 1) if row.ancestors == 1 else _visible(row)[start:]
                queries = qkv[r, : out.shape[1]].view(shape).float()
                scores = queries @ keys[:, seen].mT * (scale or cache.head_dim**-0.5)
                if sinks is None:
                    weights = scores.softmax(-1)
                else:
                    weights = torch.cat([scores, sinks.view(*shape[:2], 1)], dim=-1).softmax(-1)[..., :-1]
                out[r] = (weights @ values[:, seen]).flatten()

    def as_roots(self, batch: ForwardBatch, out: ForwardBatch) -> None:
        roots = [row._replace(position=row.base, node=0, ancestors=1) for row in batch.read()]
        out.write(roots[: int(batch.outputs)], roots[int(batch.outputs) :])

    grow = staticmethod(grow)

    def commit(self, cache: KVCache, batch: ForwardBatch) -> None:
        for row, token in zip(batch.read(), batch.chosen[: int(batch.outputs)].tolist(), strict=False):
            if token != OFF_PATH and row.base + row.node != row.position:
                source, target = _slots(cache, row.req_index, [row.base + row.node, row.position]).tolist()
                for pool in (cache.keys, cache.values):
                    _entries(cache, pool)[:, :, target] = _entries(cache, pool)[:, :, source]
