"""Paged attention for prefill, plain decoding, trees and blocks, in one launch.

A program has a tile of neighbouring queries of one KV head. Several such *workers* share out the tile's
tasks, which `attend_plan` lists. With few rows, each split of the keys is a task, which gives one long
sequence enough programs. The workers store their results, and the last to end merges them. With many rows,
a worker takes whole rows, and *folds* their splits in registers, by the same formula.

The tiles of keys that all rows of a task see whole are its *body*, and need no mask. The others are *edges*.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends import state
from specfast.kernels import attend_softmax as softmax
from specfast.kernels import tiles
from specfast.kernels.attend_plan import FAR, Task, entries_of, extents_of, path_of, plan_tasks, task_of
from specfast.kernels.attend_softmax import LOG2_E, Partials, Softmax
from specfast.kernels.common import (
    FIELDS,
    INF,
    INTERPRETED,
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
from specfast.kernels.reductions import is_last
from specfast.kernels.tiles import AttentionTile

# These two decide a row's splits. They change its sums, so they are no part of the tile table.
_PROGRAMS = 128  # A long prefix is spread over about one program for each multiprocessor.
_SHORTEST_SPLIT = 256
_MOST_SCRATCH = 128 << 20  # The rows of a pass are folded if their parts would take more bytes.
_OTHER_SHARED = 8 << 10  # These bytes of shared memory are for neither queries, keys nor values.
_FEWEST_QUERIES = 16  # tl.dot takes no fewer.
_AT_ONCE = tl.constexpr(6)  # The registers hold so many parts while they are merged.


class _Source(NamedTuple):
    """Says where the keys and values of a task are."""

    key_pool: tl.tensor  # [slots, SIZE], as are the values
    value_pool: tl.tensor
    block_table: tl.tensor


@triton.jit
def _slots(source: _Source, entries: tl.tensor, mask: tl.tensor) -> tl.tensor:
    # Unsigned numbers in 32 bits take the fewest instructions and registers.
    return slots_of(source.block_table, entries.to(tl.uint32), mask).to(tl.uint32)


@triton.jit
def _load(
    pool: tl.tensor, slots: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, SPAN)[None, :]
    return tl.load(pool + dims + slots.to(tl.int64)[:, None] * SIZE, mask[:, None] & (dims < SIZE), other=0)


@triton.jit
def _made_finite(v: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns zeros for each value that is not finite, and a term for its key's scores: NaN there, else 0.

    A weight of zero would let a NaN through to the rows that must not see it. A score can be masked.
    """
    spoilt = tl.sum((v.to(tl.float32) if INTERPRETED else v) * 0, 1)  # The interpreter cannot add bfloat16.
    return tl.where(spoilt[:, None] == 0, v, tl.zeros_like(v)), spoilt


@triton.jit
def _fold(done: Softmax, current: Softmax, served: tl.tensor) -> tuple[Softmax, Softmax]:
    """Ends a part for the queries that the task serves, and starts the next."""
    sums = current.sums
    return softmax.merge(done, softmax.only(current, served)), softmax.empty(sums.shape[0], sums.shape[1])


@triton.jit
def _run_task(
    q: tl.tensor,
    own_row: tl.tensor,  # of each query
    done: Softmax,
    source: _Source,
    task: Task,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    FOLD: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[Softmax, Softmax]:
    """Returns `done` with the splits that were folded on the way, and the softmax of the task's last part."""
    SPAN: tl.constexpr = q.shape[1]
    current = softmax.empty(q.shape[0], SPAN)
    served = tl.gather(task.stop, own_row, 0) > 0
    column = tl.arange(0, TILE)
    first_tile = tl.min(task.start) // TILE
    # The edges before the body and after it use the same code. Only a window puts any before it.
    for after in tl.range((first_tile >= task.body_start).to(tl.int32), 2, disable_licm=True):
        if (after == 1) & (task.body_start < task.body_stop):
            # One loop runs through all splits, so that its loads stay ahead.
            for tile in tl.range(task.body_start, task.body_stop, num_stages=STAGES):
                if FOLD and tile % task.stride == 0:
                    done, current = _fold(done, current, served)
                whole = tl.full([TILE], 1, tl.int1)
                slots = _slots(source, tile * TILE + column, whole)
                scores = dot(q, tl.trans(_load(source.key_pool, slots, whole, SIZE, SPAN)), None) * scale
                current = softmax.absorb(current, scores, _load(source.value_pool, slots, whole, SIZE, SPAN))

        lowest = tl.min(task.start)
        highest = tl.max(task.stop)
        edges_start = tl.where(after == 1, task.body_stop, lowest // TILE)
        edges_stop = tl.where(after == 1, tl.cdiv(highest, TILE), task.body_start)
        if edges_start < edges_stop:
            base, nodes = path_of(task.row)
            start = tl.gather(task.start, own_row, 0)[:, None]
            stop = tl.gather(task.stop, own_row, 0)[:, None]
            for tile in tl.range(edges_start, edges_stop, disable_licm=True):
                if FOLD and tile % task.stride == 0:
                    done, current = _fold(done, current, served)
                first = tile * TILE
                wanted = (lowest - first <= column) & (column < highest - first)
                slots = _slots(source, entries_of(first + column, base, nodes), wanted)
                k = _load(source.key_pool, slots, wanted, SIZE, SPAN)
                v, spoilt = _made_finite(_load(source.value_pool, slots, wanted, SIZE, SPAN))
                scores = dot(q, tl.trans(k), None) * scale + spoilt[None, :]
                seen = (start - first <= column[None, :]) & (column[None, :] < stop - first)
                current = softmax.absorb(current, tl.where(seen, scores, -INF), v)
    return done, current


@triton.jit
def _head_of(query: tl.tensor, heads: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Returns the place of each of a KV head's queries in a tensor whose rows have that many heads."""
    return query // GROUP * heads + tl.program_id(1) * GROUP + query % GROUP


@triton.jit
def _finish(
    out: tl.tensor,
    sinks: tl.tensor,
    query: tl.tensor,
    done: Softmax,
    mask: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    total = done.total
    sums = done.sums
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + _head_of(query, 0, GROUP)) * LOG2_E - done.peak)
    dims = tl.arange(0, sums.shape[1])[None, :]
    at = _head_of(query, tl.num_programs(1) * GROUP, GROUP)[:, None] * SIZE + dims
    tl.store(out + at, narrow(sums / total[:, None], out.dtype.element_ty), mask[:, None] & (dims < SIZE))


@triton.jit
def _merge_parts(partials: Partials, first: tl.tensor, parts: tl.tensor, SPAN: tl.constexpr) -> Softmax:
    """Merges for each query its number of `parts`, which lie in the scratch from its `first` on."""
    merged: Softmax = softmax.empty(first.shape[0], SPAN)
    for loaded in range(0, tl.max(parts), _AT_ONCE):
        for each in tl.static_range(_AT_ONCE):
            later = softmax.load(partials, first + loaded + each, loaded + each < parts, SPAN)
            merged = softmax.merge(merged, later)
    return merged


@triton.jit(do_not_specialize=["slots", "pages", "width", "window"], do_not_specialize_on_alignment=["count"])
def _attend(
    out: tl.tensor,  # [rows, KV heads * GROUP, SIZE]
    qkv: tl.tensor,  # [rows, width, SIZE], the queries first
    keys: tl.tensor,  # [KV heads, slots, SIZE], as are the values
    values: tl.tensor,
    table: tl.tensor,  # [requests, pages]
    count: tl.tensor,
    rows: tl.tensor,
    sinks: tl.tensor,
    partial_sums: tl.tensor,  # [rows, KV heads * GROUP, SPLITS + 2, SPAN]. With FOLD, these three are None.
    partial_norms: tl.tensor,  # the same, with a peak and a total for SPAN
    arrived: tl.tensor,  # [tiles of queries, KV heads]
    slots: tl.tensor,
    pages: tl.tensor,
    width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    SHORTEST: tl.constexpr,
    SPLITS: tl.constexpr,
    FOLD: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,  # A tile's queries belong to at most this many rows.
    MERGED: tl.constexpr,  # The last worker merges this many queries at a time.
    STAGES: tl.constexpr,
) -> None:
    begin()
    pool = tl.program_id(1).to(tl.int64) * slots * SIZE
    keys += pool
    values += pool
    workers = tl.num_programs(0)
    heads = tl.num_programs(1) * GROUP
    first_query = tl.program_id(2) * QUERIES
    end_query = tl.minimum(first_query + QUERIES, tl.load(count).to(tl.int32) * GROUP)
    first_row = first_query // GROUP
    rows += first_row * FIELDS
    index = tl.arange(0, ROWS)
    tile_rows = rows + index * FIELDS
    live = (first_row + index) * GROUP < end_query
    plan = plan_tasks(tile_rows, live, extents_of(tile_rows, live, window, TILE, SHORTEST, SPLITS), FOLD)
    first_task = 0 if FOLD else tl.program_id(0)
    if first_task < plan.tasks:
        query = first_query + tl.arange(0, QUERIES)
        own_row = query // GROUP - first_row
        # Padding repeats the last query. With a mask, these offsets would stay in registers for the output.
        dims = tl.arange(0, SPAN)[None, :]
        place = _head_of(tl.minimum(query, end_query - 1), width, GROUP)
        q = tl.load(qkv + place[:, None] * SIZE + dims, dims < SIZE, other=0)
        done = softmax.empty(QUERIES, SPAN)
        for number in tl.range(first_task, plan.tasks, 1 if FOLD else workers, disable_licm=True):
            # The extents are found again, since keeping them would take registers from the task.
            extents = extents_of(tile_rows, plan.tail_task >= 0, window, TILE, SHORTEST, SPLITS)
            task = task_of(number, rows, plan, extents, TILE, FOLD)
            source = _Source(keys, values, table + tl.load(task.row + REQ_INDEX) * pages)
            done, current = _run_task(q, own_row, done, source, task, scale, SIZE, TILE, FOLD, STAGES)
            served = tl.gather(task.stop, own_row, 0) > 0
            if FOLD:
                done, current = _fold(done, current, served)
            else:
                at = _head_of(query, heads, GROUP) * (SPLITS + 2) + tl.gather(task.part, own_row, 0)
                softmax.store(Partials(partial_sums, partial_norms), at, current, served)

        if FOLD:
            _finish(out, sinks, query, done, tl.gather(plan.tail_task, own_row, 0) >= 0, GROUP, SIZE)
        else:
            arrived += tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
            if is_last(arrived, tl.minimum(plan.tasks, workers)):
                splits = extents_of(tile_rows, plan.tail_task >= 0, window, TILE, SHORTEST, SPLITS).splits
                for first in range(first_query, end_query, MERGED):
                    some = first + tl.arange(0, MERGED)
                    parts = tl.where(some < end_query, tl.gather(splits, some // GROUP - first_row, 0) + 1, 0)
                    first_part = _head_of(some, heads, GROUP) * (SPLITS + 2)
                    merged = _merge_parts(Partials(partial_sums, partial_norms), first_part, parts, SPAN)
                    _finish(out, sinks, some, merged, some < end_query, GROUP, SIZE)


def _fitted(tile: AttentionTile, qkv: Tensor, span: int, group: int) -> dict[str, Any]:
    """Returns the constants for the table's tile, changed to what this chip, dtype and head have room for.

    The tile of keys and the kind of the tensor cores' instruction decide bits, so the table changes neither.
    """
    chip = architecture(qkv.device)
    head_bytes = span * qkv.element_size()
    keys = min(max((16 << 10) // head_bytes, 16), 64)
    tensor_cores = qkv.dtype != torch.float32 and not 0 < chip < 80
    if span > 256 or not tensor_cores:  # Even on Hopper, 32 queries of 512 dimensions would spill.
        queries, warps = _FEWEST_QUERIES, 4 if span <= 128 else 8
    elif span > 128:
        queries, warps = 32, 8
    elif 100 <= chip < 120:  # With more queries or fewer warps, Blackwell would spill.
        queries, warps = 64, 8
    else:
        queries = max(tile.queries, 64)  # With fewer, Hopper would take another instruction.
        warps = queries // 16
        # Elsewhere the operands need registers too, which leaves room for the plan of 32 rows.
        if span > 64 and chip != 90:
            queries = min(queries // 2, 32 * group)
    buffers = (shared_memory(qkv.device) - queries * head_bytes - _OTHER_SHARED) // (2 * keys * head_bytes)
    straddles = queries % group != 0 and group % queries != 0
    return {
        "TILE": keys,
        "QUERIES": queries,
        "ROWS": max(triton.next_power_of_2(triton.cdiv(queries, group) + straddles), 2),
        "MERGED": min(queries, 512 * warps // span),
        "STAGES": min(tile.stages, 2 * max(buffers, 0) + 1),
        "num_warps": warps,
        "num_stages": 1,
        # The assembler would spill to make room for more programs than shared memory holds.
        **({"maxnreg": 255} if chip else {}),
    }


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
    pages = cache.block_tables.shape[1]
    size = cache.head_dim
    span = max(triton.next_power_of_2(size), 16)
    heads = out.shape[1] // size
    group = heads // kv_heads
    splits = min(max(_PROGRAMS // kv_heads, 4), 64)
    row_parts = heads * (splits + 2)  # A window may add a split, and the tail is a part too.

    key = tiles.attention_key(len(out))
    room = min(_MOST_SCRATCH // (row_parts * span * 4), key, batch.max_rows)
    tile = tiles.ATTENTION[key if len(out) <= room else max(tiles.ATTENTION)]
    fold = tile.fold or len(out) > room
    partials: tuple[Tensor | None, ...] = None, None, None
    if not fold:
        partials = (
            scratch.get("partial sums", room * row_parts, span),
            scratch.get("partial norms", room * row_parts, 2),
            scratch.counters(triton.cdiv(room * group, _FEWEST_QUERIES) * kv_heads),
        )

    constants = _fitted(tile, qkv, span, group)
    query_tiles = triton.cdiv(len(out) * group, constants["QUERIES"])
    # A worker that finds no task still takes its turn, so there are no more than there can be tasks.
    rows = min(constants["ROWS"], len(out))
    runs = min(rows, batch.max_batch)
    most_tasks = runs if fold else runs * min(splits, triton.cdiv(pages * state.PAGE, _SHORTEST_SPLIT)) + rows
    workers = min(triton.cdiv(tile.programs, query_tiles * kv_heads), most_tasks)
    launch(
        _attend,
        (workers, kv_heads, query_tiles),
        *(out, qkv, cache.keys[layer], cache.values[layer], cache.block_tables, batch.count, batch.rows),
        *(sinks, *partials, pool * state.PAGE, pages, qkv.shape[1] // size),
        *(min(window or FAR.value, FAR.value), LOG2_E.value * (scale or size**-0.5)),
        GROUP=group,
        SIZE=size,
        SPAN=span,
        SHORTEST=_SHORTEST_SPLIT,
        SPLITS=splits,
        FOLD=fold,
        **constants,
    )
