"""Paged attention for prefill, plain decoding, trees and blocks.

A row's keys are numbered by position, ancestors included, and cut into tiles at fixed positions.

The *body* is the tiles that the row sees whole and that lie too far back to hold a draft. All rows
of a sequence find them in the same slots, so one read serves all its rows and the query heads of a
KV head. Tile t goes to split t % SPLITS, which gives one long sequence enough programs.

The *edges* are the other tiles: the last ones, and the one that a window cuts. Each row gathers them
for itself. The splits are merged in their order, and then the edges. With many rows, one program takes
all splits of its queries and merges them in registers, by the same formula. Which tile goes where
depends on the row's position alone, so it gets the same bits in a tree as in a prompt.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends import state
from specfast.kernels import tiles
from specfast.kernels.common import (
    ANCESTORS,
    BASE,
    FIELDS,
    INF,
    NODES,
    POSITION,
    REQ_INDEX,
    Scratch,
    architecture,
    begin,
    dot,
    launch,
    narrow,
    shared_memory,
    slots_of,
)

_PROGRAMS = 128  # A sequence's body is spread over about one program for each multiprocessor.
_FEW_SEQUENCES = 8  # Each split has a program for every so many request slots.
_LOG2_E = tl.constexpr(math.log2(math.e))
_FAR = tl.constexpr(1 << 30)
_NO_RUN = tl.constexpr(1 << 62)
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
def _merge(
    peak: tl.tensor, total: tl.tensor, sums: tl.tensor, other: tl.tensor, weight: tl.tensor, more: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Joins two online softmaxes. One that has seen no key leaves the other's bits as they are."""
    higher = tl.maximum(peak, other)
    fade = tl.exp2(peak - higher)
    share = tl.exp2(other - higher)
    return higher, total * fade + weight * share, sums * fade[:, None] + more * share[:, None]


@triton.jit
def _load(
    partial_sums: tl.tensor, partial_norms: tl.tensor, at: tl.tensor, mask: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Loads online softmaxes. One that is masked has seen no key."""
    sums = tl.load(partial_sums + at[:, None] * SPAN + tl.arange(0, SPAN)[None, :], mask[:, None], other=0)
    return (
        tl.load(partial_norms + at * 2, mask, other=_NO_PEAK),
        tl.load(partial_norms + at * 2 + 1, mask, other=0),
        sums,
    )


@triton.jit
def _store(
    partial_sums: tl.tensor,
    partial_norms: tl.tensor,
    at: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    mask: tl.tensor,
) -> None:
    SPAN: tl.constexpr = sums.shape[1]
    tl.store(partial_sums + at[:, None] * SPAN + tl.arange(0, SPAN)[None, :], sums, mask[:, None])
    tl.store(partial_norms + at * 2, peak, mask)
    tl.store(partial_norms + at * 2 + 1, total, mask)


@triton.jit
def _runs(
    rows: tl.tensor,
    count: tl.tensor,
    split: tl.tensor,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    QUERIES: tl.constexpr,
    SEQUENCES: tl.constexpr,
) -> tl.tensor:
    """Returns for each of the program's queries a key of its request slot and its tiles in the split."""
    r = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)) // GROUP
    live = r < tl.load(count)
    req_index = tl.load(rows + r * FIELDS + REQ_INDEX, live, other=0)
    _, start, end = _extent(tl.load(rows + r * FIELDS + POSITION, live, other=0).to(tl.int32), WINDOW, TILE)
    start += (split + SPLITS - start % SPLITS) % SPLITS
    live &= (start < end) & (req_index.to(tl.int32) % SEQUENCES == tl.program_id(2) % SEQUENCES)
    end += (split + SPLITS - end % SPLITS) % SPLITS
    return tl.where(live, (req_index << 48) + (start.to(tl.int64) << 24) + end, _NO_RUN)


@triton.jit
def _attend_body(
    qkv: tl.tensor,  # [rows, WIDTH, SIZE], the queries first
    keys: tl.tensor,  # [KV_HEADS, slots, SIZE], as are the values
    values: tl.tensor,
    table: tl.tensor,  # [requests, pages]
    count: tl.tensor,
    rows: tl.tensor,
    partial_sums: tl.tensor,  # [rows, KV_HEADS * GROUP, SPLITS or with FOLD 1, SPAN]
    partial_norms: tl.tensor,  # the same, with a peak and a total for SPAN
    slots: tl.tensor,
    pages: tl.tensor,
    WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    FOLD: tl.constexpr,
    QUERIES: tl.constexpr,
    SEQUENCES: tl.constexpr,
) -> None:
    begin()
    kv_head = tl.program_id(1)
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    r = query // GROUP
    head = kv_head * GROUP + query % GROUP
    owned = r < tl.load(count)
    owned &= (
        tl.load(rows + r * FIELDS + REQ_INDEX, owned, other=0) % SEQUENCES == tl.program_id(2) % SEQUENCES
    )
    if tl.max(owned.to(tl.int32)) > 0:
        dims = tl.arange(0, SPAN)[None, :]
        source = qkv + (r * WIDTH + head)[:, None] * SIZE + dims
        q = tl.load(source, owned[:, None] & (dims < SIZE), other=0)
        partial = r * (KV_HEADS * GROUP) + head
        all_peak = tl.full([QUERIES], _NO_PEAK, tl.float32)
        all_total = tl.full([QUERIES], 0, tl.float32)
        all_sums = tl.full([QUERIES, SPAN], 0, tl.float32)
        for turn in range(SPLITS if FOLD else 1):
            # Nothing is masked, since a weight of zero would let a NaN through. Instead, only those queries
            # run together that see the same tiles of the same sequence.
            split = turn + tl.program_id(2) // SEQUENCES
            run = tl.min(_runs(rows, count, split, GROUP, WINDOW, TILE, SPLITS, QUERIES, SEQUENCES))
            while run < _NO_RUN:
                peak = tl.full([QUERIES], _NO_PEAK, tl.float32)
                total = tl.full([QUERIES], 0, tl.float32)
                sums = tl.full([QUERIES, SPAN], 0, tl.float32)
                block_table = table + (run >> 48) * pages
                for tile in range(
                    ((run >> 24) & 0xFFFFFF).to(tl.int32), (run & 0xFFFFFF).to(tl.int32), SPLITS
                ):
                    slot = slots_of(block_table, tile * TILE + tl.arange(0, TILE), True)
                    at = (kv_head.to(tl.int64) * slots + slot)[:, None] * SIZE + dims
                    k = tl.load(keys + at, dims < SIZE, other=0)
                    v = tl.load(values + at, dims < SIZE, other=0)
                    peak, total, sums = _absorb(dot(q, tl.trans(k), None) * SCALE, v, peak, total, sums)
                # The keys are found again, since keeping them would take registers from the loop above.
                runs = _runs(rows, count, split, GROUP, WINDOW, TILE, SPLITS, QUERIES, SEQUENCES)
                running = runs == run
                if FOLD:
                    higher, weight, more = _merge(all_peak, all_total, all_sums, peak, total, sums)
                    all_peak = tl.where(running, higher, all_peak)
                    all_total = tl.where(running, weight, all_total)
                    all_sums = tl.where(running[:, None], more, all_sums)
                else:
                    _store(partial_sums, partial_norms, partial * SPLITS + split, peak, total, sums, running)
                run = tl.min(tl.where(runs > run, runs, _NO_RUN))
        if FOLD:
            _store(partial_sums, partial_norms, partial, all_peak, all_total, all_sums, owned)


@triton.jit
def _attend_edges(
    out: tl.tensor,  # [rows, KV_HEADS * GROUP, SIZE]
    sinks: tl.tensor,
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
    WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    FOLD: tl.constexpr,
    QUERIES: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0)
    if r < tl.load(count):
        kv_head = tl.program_id(1)
        member = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)
        live = member < GROUP
        head = kv_head * GROUP + member
        dims = tl.arange(0, SPAN)[None, :]
        inside = live[:, None] & (dims < SIZE)
        q = tl.load(qkv + (r * WIDTH + head)[:, None] * SIZE + dims, inside, other=0)

        row = rows + r * FIELDS
        block_table = table + tl.load(row + REQ_INDEX) * pages
        base = tl.load(row + BASE).to(tl.int32)
        ancestors = ((tl.load(row + ANCESTORS) >> tl.arange(0, NODES)) & 1).to(tl.int32)
        counted = tl.cumsum(ancestors, 0)
        length = base + tl.sum(ancestors)
        start, opening, closing = _extent(tl.load(row + POSITION).to(tl.int32), WINDOW, TILE)

        peak = tl.full([QUERIES], _NO_PEAK, tl.float32)
        total = tl.full([QUERIES], 0, tl.float32)
        sums = tl.full([QUERIES, SPAN], 0, tl.float32)
        skipped = tl.maximum(closing - opening, 0)
        for edge in range(start // TILE, (length + TILE - 1) // TILE - skipped):
            positions = tl.where(edge < opening, edge, edge + skipped) * TILE + tl.arange(0, TILE)
            seen = (start <= positions) & (positions < length)
            node = tl.sum((counted[None, :] <= (positions - base)[:, None]).to(tl.int32), 1)
            slot = slots_of(block_table, tl.minimum(positions, base) + node, seen)
            at = (kv_head.to(tl.int64) * slots + slot)[:, None] * SIZE + dims
            k = tl.load(keys + at, seen[:, None] & (dims < SIZE), other=0)
            v = tl.load(values + at, seen[:, None] & (dims < SIZE), other=0)
            scores = tl.where(seen[None, :], dot(q, tl.trans(k), None) * SCALE, -INF)
            peak, total, sums = _absorb(scores, v, peak, total, sums)

        # The tensor cores' padding is dropped, so that the loads of many splits fit the registers at once.
        peak = tl.sum(tl.reshape(tl.where(live, peak, 0.0), QUERIES // MEMBERS, MEMBERS), 0)
        total = tl.sum(tl.reshape(tl.where(live, total, 0.0), QUERIES // MEMBERS, MEMBERS), 0)
        sums = tl.sum(tl.reshape(tl.where(live[:, None], sums, 0.0), QUERIES // MEMBERS, MEMBERS, SPAN), 0)
        own_member = tl.program_id(2) * QUERIES + tl.arange(0, MEMBERS)
        query = (r * (KV_HEADS * GROUP) + kv_head * GROUP + own_member).to(tl.int64)
        all_peak = tl.full([MEMBERS], _NO_PEAK, tl.float32)
        all_total = tl.full([MEMBERS], 0, tl.float32)
        all_sums = tl.full([MEMBERS, SPAN], 0, tl.float32)
        PARTIALS: tl.constexpr = 1 if FOLD else SPLITS
        # A short text leaves the later splits empty. As many are loaded at once as the registers hold.
        AT_ONCE: tl.constexpr = 8 if SPAN <= 256 else 2
        for split in tl.range(tl.minimum((closing + 7) // 8 * 8, PARTIALS), loop_unroll_factor=AT_ONCE):
            filled = (0 if FOLD else (split + SPLITS - opening % SPLITS) % SPLITS) < skipped
            wanted = own_member < tl.where(filled, GROUP, 0)
            partial = query * PARTIALS + split
            other, weight, more = _load(partial_sums, partial_norms, partial, wanted, SPAN)
            all_peak, all_total, all_sums = _merge(all_peak, all_total, all_sums, other, weight, more)
        peak, total, sums = _merge(all_peak, all_total, all_sums, peak, total, sums)
        if sinks is not None:
            sink = tl.load(sinks + kv_head * GROUP + own_member, own_member < GROUP, other=0) * _LOG2_E
            total += tl.exp2(sink - peak)
        stored = (own_member < GROUP)[:, None] & (dims < SIZE)
        tl.store(out + query[:, None] * SIZE + dims, narrow(sums / total[:, None], q.dtype), stored)


def attend(
    scratch: Scratch,
    qkv: Tensor,
    cache: state.KVCache,
    layer: int,
    batch: state.ForwardBatch,
    out: Tensor,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    _, kv_heads, pool, _ = cache.keys.shape
    size = cache.head_dim
    heads = out.shape[1] // cache.head_dim
    pages = cache.block_tables.shape[1]
    group = heads // kv_heads
    span = max(triton.next_power_of_2(size), 16)
    tile = min(max((16 << 10) // (span * qkv.element_size()), 16), 64)
    splits = min(max(_PROGRAMS // kv_heads, 4), 64)
    key = tiles.attention_key(len(out))
    fold, sequences = tiles.ATTENTION[key]
    partials = max(min(key, batch.max_rows), len(out)) * heads * (1 if fold else splits)
    sums = scratch.get("partial sums", partials, span)
    norms = scratch.get("partial norms", partials, 2)
    tensors = qkv, cache.keys[layer], cache.values[layer], cache.block_tables, batch.count, batch.rows
    arguments = *tensors, sums, norms, pool * state.PAGE, pages
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "SIZE": size, "SPAN": span, "TILE": tile, "SPLITS": splits}
    rule = {
        "SCALE": _LOG2_E.value * (scale or size**-0.5),
        "WINDOW": min(window or _FAR.value, _FAR.value),
    }
    constants = {**shape, **rule, "FOLD": fold, "num_warps": 4 if span <= 128 else 8}
    constants["WIDTH"] = qkv.shape[1] // size
    if architecture(out.device):  # The assembler would spill to make room for more programs.
        constants["maxnreg"] = 255
    # Only Hopper has the registers for a head of 128 in four warps. The warps decide the order of a sum.
    body = constants | {"num_warps": 4 if span <= (128 if architecture(out.device) == 90 else 64) else 8}

    queries = (
        16 if qkv.dtype == torch.float32 or span > 256 else 64 if span <= 128 else 32
    )  # More would spill.
    used = 1 if fold else min(splits, triton.cdiv(pages * state.PAGE, tile))  # no sequence has more tiles
    # A program that finds no sequence of its own still takes its turn, so a small batch gets fewer.
    sequences = max(min(sequences, len(out), batch.max_batch // (1 if fold else _FEW_SEQUENCES)), 1)
    # Looking pages up takes half of the stages, so five keep two or three tiles in flight.
    stages = 5 if shared_memory(out.device) >= (96 << 10 if span <= 128 else 160 << 10) else 2
    grid = triton.cdiv(len(out) * group, queries), kv_heads, used * sequences
    launch(_attend_body, grid, *arguments, **body, QUERIES=queries, SEQUENCES=sequences, num_stages=stages)
    grid = (len(out), kv_heads, triton.cdiv(group, 16))
    members = min(max(triton.next_power_of_2(group), 2), 16)
    launch(
        _attend_edges, grid, out, sinks, *arguments, **constants, QUERIES=16, MEMBERS=members, num_stages=1
    )
