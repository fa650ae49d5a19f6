"""Copies a batch, with each row in the place of its tree's root."""

import triton
import triton.language as tl

from specfast.backends.state import ForwardBatch
from specfast.kernels.common import ANCESTORS, BASE, FIELDS, NODE, POSITION, begin, launch

_BLOCK = 1024


@triton.jit
def _as_roots(table: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Each table has the counts of rows and of outputs, and then the rows."""
    begin()
    if tl.program_id(0) == 0:
        tl.store(out + tl.arange(0, 2), tl.load(table + tl.arange(0, 2)))
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < tl.load(table) * FIELDS
    field = at % FIELDS
    value = tl.load(table + 2 + tl.where(field == POSITION, at - POSITION + BASE, at), live)
    value = tl.where(field == NODE, 0, value)
    value = tl.where(field == ANCESTORS, 1, value)
    tl.store(out + 2 + at, value, live)


def as_roots(batch: ForwardBatch, out: ForwardBatch) -> None:
    launch(_as_roots, (triton.cdiv(out.rows.numel(), _BLOCK),), batch.table, out.table, BLOCK=_BLOCK)
