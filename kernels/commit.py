"""Moves the cache entries of the accepted path to their positions, with a program for each KV head."""

import triton
import triton.language as tl

from specfast.backends import state
from specfast.kernels.common import BASE, FIELDS, NODE, OFF_PATH, POSITION, REQ_INDEX, begin, launch, slots_of


@triton.jit(do_not_specialize=["pages"])
def _commit(
    keys: tl.tensor,  # [layers and heads, slots, SIZE], as are the values
    values: tl.tensor,
    table: tl.tensor,  # [requests, pages]
    outputs: tl.tensor,
    rows: tl.tensor,
    chosen: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    begin()
    live = tl.load(outputs).to(tl.int32)
    head = tl.program_id(0).to(tl.int64) * slots
    dims = tl.arange(0, SPAN)[None, :]
    # Entries move towards the root and parents go first, so none is overwritten before it is read.
    for first in range(0, live, ROWS):
        r = first + tl.arange(0, ROWS)[:, None]
        row = rows + r * FIELDS
        entry = tl.load(row + BASE, r < live, other=0) + tl.load(row + NODE, r < live, other=0)
        position = tl.load(row + POSITION, r < live, other=0)
        moves = (entry != position) & (tl.load(chosen + r, r < live, other=OFF_PATH) != OFF_PATH)
        block_table = table + tl.load(row + REQ_INDEX, moves, other=0) * pages
        source = (head + slots_of(block_table, entry, moves)) * SIZE + dims
        target = (head + slots_of(block_table, position, moves)) * SIZE + dims
        inside = moves & (dims < SIZE)
        key = tl.load(keys + source, inside)
        value = tl.load(values + source, inside)
        tl.debug_barrier()
        tl.store(keys + target, key, inside)
        tl.store(values + target, value, inside)


def commit(cache: state.KVCache, batch: state.ForwardBatch) -> None:
    layers, heads, pages, _ = cache.keys.shape
    launch(
        _commit,
        (layers * heads,),
        *(cache.keys, cache.values, cache.block_tables, batch.outputs, batch.rows, batch.chosen),
        *(pages * state.PAGE, cache.block_tables.shape[1]),
        SIZE=cache.head_dim,
        SPAN=triton.next_power_of_2(cache.head_dim),
        ROWS=16 if cache.head_dim <= 256 else 8,
        num_stages=1,
    )
