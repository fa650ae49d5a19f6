"""Norms and rotates a batch's queries and keys, and puts its keys and values in the cache.

A head's part of the cache is [slots, head_dim], and a page is PAGE neighbouring slots.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends import state
from specfast.backends.base import Norm
from specfast.kernels.common import BASE, FIELDS, NODE, POSITION, REQ_INDEX, begin, launch, narrow, slots_of
from specfast.kernels.reductions import pairwise_sum

_HEADS = 16  # The heads that one program takes, whether of queries, keys or values.
UNSPECIALIZED = ["slots", "pages", "queries", "kv_heads"]  # No value of these needs a kernel of its own.


@triton.jit
def rope_store_heads(
    r: tl.tensor,  # Each head's row. This and the next two are [heads, 1], and this may be a scalar.
    head: tl.tensor,
    live: tl.tensor,
    qkv: tl.tensor,  # [rows, queries + 2 kv_heads, SIZE]
    rope: tl.tensor,  # [positions, SIZE], or None
    gains: tl.tensor,  # [2, SIZE], with NORMED_VALUES [3, SIZE], or None
    query_scales: tl.tensor,  # [positions], or None
    eps: tl.tensor,
    keys: tl.tensor,  # [kv_heads, slots, SIZE], as are the values
    values: tl.tensor,
    block_tables: tl.tensor,  # [requests, pages]
    rows: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    kv_heads: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    NORMED_VALUES: tl.constexpr,
) -> None:
    """Gives the same bits in any kernel. Other programs of that kernel may have stored `qkv`."""
    HALF: tl.constexpr = SIZE // 2
    row = rows + r * FIELDS
    position = tl.load(row + POSITION)
    slot = slots_of(
        block_tables + tl.load(row + REQ_INDEX) * pages, tl.load(row + BASE) + tl.load(row + NODE), True
    )
    kind = (head >= queries).to(tl.int32) + (head >= queries + kv_heads).to(tl.int32)  # query, key or value
    dims = tl.arange(0, SPAN)[None, :]
    inside = live & (dims < HALF)
    source = qkv + (r * (queries + 2 * kv_heads) + head) * SIZE + dims
    a = tl.load(source, inside, other=0, cache_modifier=".cg").to(tl.float32)
    b = tl.load(source + HALF, inside, other=0, cache_modifier=".cg").to(tl.float32)
    if gains is not None:
        normed = inside if NORMED_VALUES else inside & (kind < 2)
        scale = tl.rsqrt(pairwise_sum(a * a + b * b) / SIZE + eps)
        gain = gains + kind * SIZE + dims
        a = tl.where(normed, a * scale * tl.load(gain, normed), a)
        b = tl.where(normed, b * scale * tl.load(gain + HALF, normed), b)
    if rope is not None:
        angles = rope + position * SIZE + dims
        cos = tl.load(angles, dims < HALF)
        sin = tl.load(angles + HALF, dims < HALF)
        a, b = tl.where(kind < 2, a * cos - b * sin, a), tl.where(kind < 2, b * cos + a * sin, b)
    if query_scales is not None:
        factor = tl.where(kind == 0, tl.load(query_scales + position), 1)
        a *= factor
        b *= factor
    a = narrow(a, qkv.dtype.element_ty)
    b = narrow(b, qkv.dtype.element_ty)
    tl.debug_barrier()  # Every thread must have read before any writes.

    entry = ((head - queries - (kind - 1) * kv_heads).to(tl.int64) * slots + slot) * SIZE + dims
    tl.store(source, a, inside & (kind == 0))
    tl.store(source + HALF, b, inside & (kind == 0))
    tl.store(keys + entry, a, inside & (kind == 1))
    tl.store(keys + entry + HALF, b, inside & (kind == 1))
    tl.store(values + entry, a, inside & (kind == 2))
    tl.store(values + entry + HALF, b, inside & (kind == 2))


@triton.jit(do_not_specialize=UNSPECIALIZED, do_not_specialize_on_alignment=["count"])
def _rope_store(
    qkv: tl.tensor,
    count: tl.tensor,
    rope: tl.tensor,
    gains: tl.tensor,
    query_scales: tl.tensor,
    eps: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_tables: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    kv_heads: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    NORMED_VALUES: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0)
    if r < tl.load(count):
        head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
        rope_store_heads(
            r, head, head < queries + 2 * kv_heads, qkv, rope, gains, query_scales, eps, keys, values,
            block_tables, rows, slots, pages, queries, kv_heads, SIZE, SPAN, NORMED_VALUES,
        )  # fmt: skip


def arguments_of(
    qkv: Tensor,
    rope: Tensor | None,
    cache: state.KVCache,
    layer: int,
    batch: state.ForwardBatch,
    norm: Norm | None,
    query_scales: Tensor | None,
    queries_only: bool,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments of `rope_store_heads` from `rope` on, and its constants."""
    gains, eps = (norm.gain, norm.eps) if norm else (None, 0)
    kv_heads = 0 if queries_only else cache.keys.shape[1]
    queries = qkv.shape[1] // cache.head_dim - 2 * kv_heads
    arguments = (
        *(rope, gains, query_scales, float(eps), cache.keys[layer], cache.values[layer], cache.block_tables),
        *(batch.rows, cache.keys.shape[2] * state.PAGE, cache.block_tables.shape[1], queries, kv_heads),
    )
    return arguments, {
        "SIZE": cache.head_dim,
        "SPAN": triton.next_power_of_2(cache.head_dim // 2),
        "NORMED_VALUES": gains is not None and len(gains) == 3,
    }


def rope_store(
    qkv: Tensor,
    rope: Tensor | None,
    cache: state.KVCache,
    layer: int,
    batch: state.ForwardBatch,
    norm: Norm | None = None,
    query_scales: Tensor | None = None,
    queries_only: bool = False,
) -> None:
    arguments, constants = arguments_of(qkv, rope, cache, layer, batch, norm, query_scales, queries_only)
    grid = len(qkv), triton.cdiv(qkv.shape[1] // cache.head_dim, _HEADS)
    launch(_rope_store, grid, qkv, batch.count, *arguments, **constants, HEADS=_HEADS)
