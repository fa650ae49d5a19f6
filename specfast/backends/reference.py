"""Eager PyTorch on any device: the definition that the other back ends are tested against."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specfast.backends import reference_sampling
from specfast.backends.base import FLOATS, Activation, Format, Norm, Source
from specfast.backends.quantize import GROUPS, quantized
from specfast.backends.state import NODES, OFF_PATH, PAGE, Cache, Row, Step

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda y: y,
    "silu": F.silu,
    "gelu": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class Dense(NamedTuple):
    values: Tensor  # [parts * channels, columns]
    bias: Tensor | None
    gated: bool


def _entries(cache: Cache, pool: Tensor) -> Tensor:
    """Keys or values as [layers, heads, slots, head_dim]."""
    return pool.view(*pool.shape[:2], -1, cache.head_dim)


def _slots(cache: Cache, lanes: Sequence[int] | int, indices: Sequence[int]) -> Tensor:
    index = torch.tensor(indices, dtype=torch.int64, device=cache.table.device)
    return cache.table[lanes, index // PAGE].long() * PAGE + index % PAGE


def _visible(row: Row) -> list[int]:
    return [*range(row.base), *(row.base + node for node in range(NODES) if row.ancestors >> node & 1)]


class ReferenceBackend:
    """Quantised weights get their format's values, but are held in the activations' dtype."""

    name = "reference"
    buckets: Sequence[int] = (256,)
    max_head_dim = sys.maxsize
    cheap_rows = 4

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def weight_bytes(self, channels: int, columns: int, format: Format) -> int:
        return channels * columns * self.dtype.itemsize

    def cache_bytes(self, head_dim: int) -> int:
        return 2 * head_dim * self.dtype.itemsize

    def pack(
        self,
        parts: Sequence[Source],
        format: Format,
        bias: Tensor | None = None,
        importance: Tensor | None = None,
    ) -> Dense:
        channels, columns = parts[0].shape
        values = torch.empty(len(parts), channels, columns, dtype=self.dtype, device=self.device)
        for part, out in zip(parts, values, strict=True):
            for first in range(0, channels, 1024):
                rows = part[first : first + 1024].to(self.device)
                out[first : first + 1024] = (
                    quantized(rows, format, importance)
                    if format in GROUPS
                    else rows.to(FLOATS.get(format, rows.dtype))
                )
        return Dense(
            values.flatten(0, 1), None if bias is None else bias.flatten().to(values), len(parts) == 2
        )

    def new_cache(self, layers: int, heads: int, head_dim: int, pages: int, table: Tensor) -> Cache:
        keys, values = torch.empty(
            2, layers, heads, pages, PAGE * head_dim, dtype=self.dtype, device=self.device
        )
        return Cache(keys, values, table, head_dim)

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        return ops

    def host(self, work: Callable[[], None]) -> None:
        work()

    def embed(self, weight: Dense, step: Step, out: Tensor, by_position: bool = False) -> None:
        for r, row in enumerate(step.read()):
            token = int(step.drafts[row.lane, row.node]) if row.node else row.token
            index = row.position if by_position else token
            out[r] = weight.values[index] if index < len(weight.values) else 0

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, norm: Norm | None, out: Tensor, count: Tensor
    ) -> None:
        n = int(count)
        x = residual[:n].float()
        for term in () if delta is None else delta.view(-1, *residual.shape):
            x = x + term[:n]
        residual[:n] = x
        x = residual[:n].float()
        if norm and norm.bias is not None:
            x = F.layer_norm(x, x.shape[1:], norm.gain, norm.bias, norm.eps)
        elif norm:
            x = F.rms_norm(x, x.shape[1:], norm.gain, norm.eps)
        out[:n] = x

    def linear(
        self, x: Tensor, weight: Dense, out: Tensor, count: Tensor, activation: Activation = "none"
    ) -> None:
        first, *up = F.linear(x[: int(count)], weight.values, weight.bias).chunk(1 + weight.gated, dim=-1)
        y = _ACTIVATIONS[activation](first)
        out[: len(y)] = y * up[0] if up else y

    def rope_store(
        self, qkv: Tensor, rope: Tensor, cache: Cache, layer: int, step: Step, norm: Norm | None = None
    ) -> None:
        rows, kv_heads = step.read(), cache.keys.shape[1]
        heads = qkv.unflatten(1, (-1, cache.head_dim))[: len(rows)]
        cos, sin = rope[[row.position for row in rows], None].chunk(2, dim=-1)
        turning = heads[:, :-kv_heads].float()
        if norm:
            gains = norm.gain[[0] * (turning.shape[1] - kv_heads) + [1] * kv_heads]
            turning = F.rms_norm(turning, [cache.head_dim], eps=norm.eps) * gains
        a, b = turning.chunk(2, dim=-1)
        heads[:, :-kv_heads] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
        slots = _slots(cache, [row.lane for row in rows], [row.base + row.node for row in rows])
        keys, values = heads[:, -2 * kv_heads :].transpose(0, 1).chunk(2)
        _entries(cache, cache.keys)[layer][:, slots] = keys
        _entries(cache, cache.values)[layer][:, slots] = values

    def attend(
        self, qkv: Tensor, cache: Cache, layer: int, step: Step, out: Tensor, window: int | None = None
    ) -> None:
        shape = (cache.keys.shape[1], -1, cache.head_dim)
        for lane, members in groupby(enumerate(step.read()), key=lambda member: member[1].lane):
            rows = list(members)
            slots = _slots(cache, lane, range(max(row.base + row.ancestors.bit_length() for _, row in rows)))
            keys, values = (
                _entries(cache, pool)[layer][:, slots].float() for pool in (cache.keys, cache.values)
            )
            for r, row in rows:
                start = max(row.position + 1 - window, 0) if window else 0
                seen = slice(start, row.base + 1) if row.ancestors == 1 else _visible(row)[start:]
                queries = qkv[r, : out.shape[1]].view(shape).float()
                scores = queries @ keys[:, seen].mT * cache.head_dim**-0.5
                out[r] = (scores.softmax(-1) @ values[:, seen]).flatten()

    propose = staticmethod(reference_sampling.propose)
    accept = staticmethod(reference_sampling.accept)
    logprobs = staticmethod(reference_sampling.logprobs)

    def commit(self, cache: Cache, step: Step) -> None:
        for row, token in zip(step.read(), step.chosen[: int(step.outputs)].tolist(), strict=False):
            if token != OFF_PATH and row.base + row.node != row.position:
                source, target = _slots(cache, row.lane, [row.base + row.node, row.position]).tolist()
                for pool in (cache.keys, cache.values):
                    _entries(cache, pool)[:, :, target] = _entries(cache, pool)[:, :, source]
