"""Paged attention for prefill, plain decoding, trees and blocks.

A row's keys are numbered by position, ancestors included, and cut into tiles at fixed positions.

The *body* is the tiles that the row sees whole and that lie too far back to hold a draft. All rows
of a sequence find them in the same slots, so one read serves all its rows and the query heads of a
KV head. Tile t goes to split t % SPLITS, which gives one long sequence enough programs.

The *edges* are the other tiles: the last ones, and the one that a window cuts. Each row gathers them
for itself, and then merges the splits in. Which tile goes where depends on the row's position alone,
so it gets the same bits in a tree as in a prompt.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends import state
from specfast.kernels.common import (
    ANCESTORS,
    BASE,
    FIELDS,
    INF,
    NODES,
    POSITION,
    REQ_INDEX,
    dot,
    launch,
    narrow,
    shared_memory,
    slots_of,
)

_PROGRAMS = 128  # A sequence's body is spread over about one program for each multiprocessor.
_FAR = tl.constexpr(1 << 30)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a difference of two is a number


@triton.jit
def _extent(position: tl.tensor, WINDOW: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the first position that a row sees, and the range of the tiles of its body."""
    start = tl.maximum(position - (WINDOW - 1), 0)
    return start, (start + TILE - 1) // TILE, tl.maximum(position - (NODES - 1), 0) // TILE


@triton.jit
def _absorb(
    scores: tl.tensor, v: tl.tensor, peak: tl.tensor, total: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Adds one tile to an online softmax, in base 2."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - higher[:, None])
    fade = tl.exp2(peak - higher)
    return higher, total * fade + tl.sum(weights, 1), dot(narrow(weights, v.dtype), v, sums * fade[:, None])


@triton.jit
def _attend_body(
    qkv: tl.tensor,  # [rows, KV_HEADS * (GROUP + 2), SIZE]
    keys: tl.tensor,  # [KV_HEADS, slots, SIZE], as are the values
    values: tl.tensor,
    table: tl.tensor,  # [requests, pages]
    count: tl.tensor,
    rows: tl.tensor,
    partial_sums: tl.tensor,  # [rows, KV_HEADS * GROUP, SPLITS, SPAN]
    partial_norms: tl.tensor,  # the same, with a peak and a total for SPAN
    slots: tl.tensor,
    pages: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    r = query // GROUP
    head = kv_head * GROUP + query % GROUP
    live = r < tl.load(count)
    req_indices = tl.load(rows + r * FIELDS + REQ_INDEX, live, other=0).to(tl.int32)
    _, begin, end = _extent(tl.load(rows + r * FIELDS + POSITION, live, other=0).to(tl.int32), WINDOW, TILE)
    begin += (split + SPLITS - begin % SPLITS) % SPLITS
    live &= begin < end
    end += (split + SPLITS - end % SPLITS) % SPLITS

    dims = tl.arange(0, SPAN)[None, :]
    source = qkv + (r * (KV_HEADS * (GROUP + 2)) + head)[:, None] * SIZE + dims
    q = tl.load(source, live[:, None] & (dims < SIZE), other=0)
    partial = (r * (KV_HEADS * GROUP) + head).to(tl.int64) * SPLITS + split
    # Nothing is masked, since a weight of zero would let a NaN through. Queries that start at the same
    # tile of the same sequence run together, and each is stored before a tile comes that it does not see.
    req_index = tl.min(tl.where(live, req_indices, _FAR))
    while req_index < _FAR:
        first = tl.min(tl.where(live & (req_indices == req_index), begin, _FAR))
        running = live & (req_indices == req_index) & (begin == first)
        peak = tl.full([QUERIES], _NO_PEAK, tl.float32)
        total = tl.full([QUERIES], 0, tl.float32)
        sums = tl.full([QUERIES, SPAN], 0, tl.float32)
        stop = tl.min(tl.where(running, end, _FAR))
        while stop < _FAR:
            for tile in range(first, stop, SPLITS):
                slot = slots_of(table + req_index * pages, tile * TILE + tl.arange(0, TILE), True)
                at = (kv_head.to(tl.int64) * slots + slot)[:, None] * SIZE + dims
                k = tl.load(keys + at, dims < SIZE, other=0)
                v = tl.load(values + at, dims < SIZE, other=0)
                peak, total, sums = _absorb(dot(q, tl.trans(k), None) * SCALE, v, peak, total, sums)
            done = running & (end == stop)
            tl.store(partial_sums + partial[:, None] * SPAN + dims, sums, done[:, None])
            tl.store(partial_norms + partial * 2, peak, done)
            tl.store(partial_norms + partial * 2 + 1, total, done)
            first = stop
            stop = tl.min(tl.where(running & (end > first), end, _FAR))
        live &= ~running
        req_index = tl.min(tl.where(live, req_indices, _FAR))


@triton.jit
def _attend_edges(
    out: tl.tensor,  # [rows, KV_HEADS * GROUP, SIZE]
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    partial_sums: tl.tensor,
    partial_norms: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    r = tl.program_id(0)
    if r < tl.load(count):
        kv_head = tl.program_id(1)
        member = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)
        live = member < GROUP
        head = kv_head * GROUP + member
        dims = tl.arange(0, SPAN)[None, :]
        inside = live[:, None] & (dims < SIZE)
        q = tl.load(qkv + (r * (KV_HEADS * (GROUP + 2)) + head)[:, None] * SIZE + dims, inside, other=0)

        row = rows + r * FIELDS
        own = table + tl.load(row + REQ_INDEX) * pages
        base = tl.load(row + BASE).to(tl.int32)
        ancestors = ((tl.load(row + ANCESTORS) >> tl.arange(0, NODES)) & 1).to(tl.int32)
        counted = tl.cumsum(ancestors, 0)
        length = base + tl.sum(ancestors)
        start, begin, end = _extent(tl.load(row + POSITION).to(tl.int32), WINDOW, TILE)

        peak = tl.full([QUERIES], _NO_PEAK, tl.float32)
        total = tl.full([QUERIES], 0, tl.float32)
        sums = tl.full([QUERIES, SPAN], 0, tl.float32)
        skipped = tl.maximum(end - begin, 0)
        for edge in range(start // TILE, (length + TILE - 1) // TILE - skipped):
            positions = tl.where(edge < begin, edge, edge + skipped) * TILE + tl.arange(0, TILE)
            seen = (start <= positions) & (positions < length)
            node = tl.sum((counted[None, :] <= (positions - base)[:, None]).to(tl.int32), 1)
            slot = slots_of(own, tl.minimum(positions, base) + node, seen)
            at = (kv_head.to(tl.int64) * slots + slot)[:, None] * SIZE + dims
            k = tl.load(keys + at, seen[:, None] & (dims < SIZE), other=0)
            v = tl.load(values + at, seen[:, None] & (dims < SIZE), other=0)
            scores = tl.where(seen[None, :], dot(q, tl.trans(k), None) * SCALE, -INF)
            peak, total, sums = _absorb(scores, v, peak, total, sums)

        query = (r * (KV_HEADS * GROUP) + head).to(tl.int64)
        for tile in tl.range(begin, tl.minimum(end, begin + SPLITS), num_stages=3):
            partial = query * SPLITS + tile % SPLITS
            other = tl.load(partial_norms + partial * 2, live, other=0)
            higher = tl.maximum(peak, other)
            fade = tl.exp2(peak - higher)
            weight = tl.exp2(other - higher)
            total = total * fade + tl.load(partial_norms + partial * 2 + 1, live, other=0) * weight
            more = tl.load(partial_sums + partial[:, None] * SPAN + dims, live[:, None], other=0)
            sums = sums * fade[:, None] + more * weight[:, None]
            peak = higher
        tl.store(out + query[:, None] * SIZE + dims, narrow(sums / total[:, None], q.dtype), inside)


def attend(
    qkv: Tensor,
    cache: state.KVCache,
    layer: int,
    batch: state.ForwardBatch,
    out: Tensor,
    window: int | None = None,
    scale: float | None = None,
) -> None:
    _, kv_heads, pool, _ = cache.keys.shape
    size, heads, pages = cache.head_dim, out.shape[1] // cache.head_dim, cache.block_tables.shape[1]
    group, span = heads // kv_heads, max(triton.next_power_of_2(size), 16)
    tile = min(max((16 << 10) // (span * qkv.element_size()), 16), 64)
    splits = min(max(_PROGRAMS // kv_heads, 4), 64)
    sums, norms = (
        torch.empty(len(out), heads, splits, width, dtype=torch.float32, device=out.device)
        for width in (span, 2)
    )
    tensors = (
        qkv,
        cache.keys[layer],
        cache.values[layer],
        cache.block_tables,
        batch.count,
        batch.rows,
        sums,
        norms,
    )
    arguments = *tensors, pool * state.PAGE, pages
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "SIZE": size, "SPAN": span}
    rule = {
        "SCALE": math.log2(math.e) * (scale or size**-0.5),
        "WINDOW": min(window or _FAR.value, _FAR.value),
    }
    constants = {**shape, **rule, "TILE": tile, "SPLITS": splits, "num_warps": 4 if span <= 128 else 8}

    queries = 16 if qkv.dtype == torch.float32 else 64
    used = min(splits, triton.cdiv(pages * state.PAGE, tile))  # no sequence has more tiles
    # Looking pages up takes half of the stages, so five keep two or three tiles in flight.
    stages = 5 if shared_memory(out.device) >= (96 << 10 if span <= 128 else 160 << 10) else 2
    grid = triton.cdiv(len(out) * group, queries), kv_heads, used
    launch(_attend_body, grid, *arguments, **constants, QUERIES=queries, num_stages=stages)
    grid = len(out), kv_heads, triton.cdiv(group, 16)
    launch(_attend_edges, grid, out, *arguments, **constants, QUERIES=16, num_stages=1)
