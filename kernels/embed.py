"""Looks up each row's token, or its position, in a packed matrix."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import Weight
from specfast.backends.state import ForwardBatch
from specfast.kernels.common import FIELDS, NODE, NODES, POSITION, REQ_INDEX, TOKEN, begin, launch, narrow
from specfast.kernels.unpack import unpack
from specfast.kernels.weights import layout_of


@triton.jit
def _embed(
    out: tl.tensor,  # [rows, columns]
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    drafts: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    LAYOUT: tl.constexpr,
    BY_POSITION: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0)
    if r < tl.load(count):
        row = rows + r * FIELDS
        node = tl.load(row + NODE)
        token = tl.where(
            node > 0, tl.load(drafts + tl.load(row + REQ_INDEX) * NODES + node), tl.load(row + TOKEN)
        )
        if BY_POSITION:
            token = tl.load(row + POSITION)
        known = token < tokens
        token = tl.where(known, token, 0)
        channel = token + tl.arange(0, 1)
        block = channel // LAYOUT.tile * tl.num_programs(1) + tl.program_id(1)
        within = channel % LAYOUT.tile
        dtype: tl.constexpr = out.dtype.element_ty
        for index in tl.static_range(LAYOUT.block // LAYOUT.slice):
            if factors is None:
                w = unpack(values, words, table, block, within, 0, index, dtype, LAYOUT)
            else:
                w = unpack(values, words, table, block, within, 0, index, tl.float32, LAYOUT)
                w = narrow(w * tl.load(factors + token), dtype)
            at = tl.program_id(1) * LAYOUT.block + index * LAYOUT.slice + tl.arange(0, LAYOUT.slice)[None, :]
            tl.store(out + r * columns + at, tl.where(known, w, tl.zeros_like(w)), at < columns)


def embed(weight: Weight, batch: ForwardBatch, out: Tensor, by_position: bool = False) -> None:
    launch(
        _embed,
        (len(out), weight.values.shape[1]),
        *(out, weight.values, weight.scales, weight.table, weight.factors),
        *(batch.count, batch.rows, batch.drafts),
        *(weight.channels, weight.columns),
        LAYOUT=layout_of(weight.format),
        BY_POSITION=by_position,
        num_warps=1,
    )
