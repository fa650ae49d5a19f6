"""Moves rows of hidden states into and out of a paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.state import ForwardBatch, HiddenCache
from specfast.kernels.common import (
    ANCESTORS,
    BASE,
    FIELDS,
    NODE,
    NODES,
    OFF_PATH,
    POSITION,
    REQ_INDEX,
    begin,
    launch,
    slots_of,
)

_VERIFIED, _DRAFTED, _LOAD = map(tl.constexpr, range(3))
_BLOCK = 2048  # A program moves this many columns of one row.


@triton.jit(do_not_specialize=["pages"], do_not_specialize_on_alignment=["count"])
def _move_hidden(
    x: tl.tensor,  # [rows, width]
    states: tl.tensor,
    block_tables: tl.tensor,
    pages: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    chosen: tl.tensor,
    width: tl.tensor,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0)
    if r < tl.load(outputs if MODE == _DRAFTED else count):
        row = rows + r * FIELDS
        moves = r >= 0
        if MODE == _VERIFIED:
            entry = tl.load(row + POSITION)
            moves = tl.load(chosen + r, r < tl.load(outputs), other=0) != OFF_PATH
        elif MODE == _DRAFTED:
            entry = tl.load(row + BASE) + 1 + tl.load(row + NODE)
        else:
            nodes = tl.arange(0, NODES)
            above = (((tl.load(row + ANCESTORS) >> nodes) & 1) == 1) & (nodes < tl.load(row + NODE))
            entry = tl.load(row + BASE) + tl.max(tl.where(above, nodes + 1, 0))
        if moves:
            slot = slots_of(block_tables + tl.load(row + REQ_INDEX) * pages, entry, moves)
            columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
            in_row = x + r * width + columns
            cached = states + slot * width + columns
            inside = columns < width
            if MODE == _LOAD:
                tl.store(in_row, tl.load(cached, inside), inside)
            else:
                tl.store(cached, tl.load(in_row, inside), inside)


def _move(x: Tensor, cache: HiddenCache, batch: ForwardBatch, mode: tl.constexpr) -> None:
    tables = cache.block_tables
    (rows, width) = x.shape
    arguments = x, cache.states, tables, tables.shape[1], batch.count, batch.outputs, batch.rows, batch.chosen
    launch(_move_hidden, (rows, triton.cdiv(width, _BLOCK)), *arguments, width, MODE=mode.value, BLOCK=_BLOCK)


def store_hidden(x: Tensor, cache: HiddenCache, batch: ForwardBatch, drafted: bool) -> None:
    _move(x, cache, batch, _DRAFTED if drafted else _VERIFIED)


def load_hidden(cache: HiddenCache, batch: ForwardBatch, out: Tensor) -> None:
    _move(out, cache, batch, _LOAD)
