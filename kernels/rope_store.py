"""Norms and rotates a batch's queries and keys, and puts its keys and values in the cache.

A head's part of the cache is [slots, head_dim], and a page is PAGE neighbouring slots.
"""

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends import state
from specfast.backends.base import Norm
from specfast.kernels.common import BASE, FIELDS, NODE, POSITION, REQ_INDEX, begin, launch, narrow, slots_of

_HEADS = 16  # The heads that one program takes, whether of queries, keys or values.


@triton.jit
def _rope_store(
    qkv: tl.tensor,  # [rows, QUERIES + 2 KV_HEADS, SIZE]
    rope: tl.tensor,  # [positions, SIZE], or None
    gains: tl.tensor,  # [2, SIZE], with NORMED_VALUES [3, SIZE], or None
    query_scales: tl.tensor,  # [positions], or None
    eps: tl.tensor,
    keys: tl.tensor,  # [KV_HEADS, slots, SIZE], as are the values
    values: tl.tensor,
    table: tl.tensor,  # [requests, pages]
    count: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    HEADS: tl.constexpr,
    NORMED_VALUES: tl.constexpr,
) -> None:
    begin()
    if tl.program_id(0) < tl.load(count):
        HALF: tl.constexpr = SIZE // 2
        row = rows + tl.program_id(0) * FIELDS
        head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
        dims = tl.arange(0, SPAN)[None, :]
        inside = (head < QUERIES + 2 * KV_HEADS) & (dims < HALF)
        source = qkv + (tl.program_id(0) * (QUERIES + 2 * KV_HEADS) + head) * SIZE + dims
        a = tl.load(source, inside, other=0)
        b = tl.load(source + HALF, inside, other=0)
        wide_a = a.to(tl.float32)
        wide_b = b.to(tl.float32)
        if gains is not None:
            scale = tl.rsqrt(tl.sum(wide_a * wide_a + wide_b * wide_b, 1) / SIZE + eps)[:, None]
            gain = gains + tl.where(head < QUERIES, 0, SIZE) + dims
            if NORMED_VALUES:
                gain += tl.where(head < QUERIES + KV_HEADS, 0, SIZE)
            wide_a = wide_a * scale * tl.load(gain, inside)
            wide_b = wide_b * scale * tl.load(gain + HALF, inside)
            if NORMED_VALUES:
                a = narrow(wide_a, a.dtype)
                b = narrow(wide_b, a.dtype)
        if rope is not None:
            angles = rope + tl.load(row + POSITION) * SIZE + dims
            cos = tl.load(angles, dims < HALF)
            sin = tl.load(angles + HALF, dims < HALF)
            wide_a, wide_b = wide_a * cos - wide_b * sin, wide_b * cos + wide_a * sin
        if query_scales is not None:
            factor = tl.where(head < QUERIES, tl.load(query_scales + tl.load(row + POSITION)), 1)
            wide_a *= factor
            wide_b *= factor
        turned_a = narrow(wide_a, a.dtype)
        turned_b = narrow(wide_b, a.dtype)
        tl.debug_barrier()

        slot = slots_of(
            table + tl.load(row + REQ_INDEX) * pages, tl.load(row + BASE) + tl.load(row + NODE), True
        )
        is_query = inside & (head < QUERIES)
        is_key = inside & (head >= QUERIES) & (head < QUERIES + KV_HEADS)
        is_value = inside & (head >= QUERIES + KV_HEADS)
        entry = ((tl.maximum(head - QUERIES, 0) % max(KV_HEADS, 1)).to(tl.int64) * slots + slot) * SIZE + dims
        tl.store(source, turned_a, is_query)
        tl.store(source + HALF, turned_b, is_query)
        tl.store(keys + entry, turned_a, is_key)
        tl.store(keys + entry + HALF, turned_b, is_key)
        tl.store(values + entry, a, is_value)
        tl.store(values + entry + HALF, b, is_value)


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
    gains, eps = (norm.gain, norm.eps) if norm else (None, 0)
    heads = qkv.shape[1] // cache.head_dim
    kv_heads = 0 if queries_only else cache.keys.shape[1]
    pages = cache.keys.shape[2]
    launch(
        _rope_store,
        (len(qkv), triton.cdiv(heads, _HEADS)),
        *(
            qkv,
            rope,
            gains,
            query_scales,
            float(eps),
            cache.keys[layer],
            cache.values[layer],
            cache.block_tables,
            batch.count,
            batch.rows,
        ),
        *(pages * state.PAGE, cache.block_tables.shape[1]),
        QUERIES=heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        SIZE=cache.head_dim,
        SPAN=triton.next_power_of_2(cache.head_dim // 2),
        HEADS=_HEADS,
        NORMED_VALUES=gains is not None and len(gains) == 3,
    )
