"""Looks up each row's token, or its position, in a packed matrix."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import Weight
from specfast.backends.state import ForwardBatch
from specfast.kernels.common import FIELDS, NODE, NODES, POSITION, REQ_INDEX, TOKEN, begin, launch, narrow
from specfast.kernels.weights import format_constants, unpack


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
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCHEME: tl.constexpr,
    SCALE: tl.constexpr,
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
        block = token // TILE * tl.num_programs(1) + tl.program_id(1)
        channel = tl.arange(0, 1)
        for group in tl.static_range(BLOCK // GROUP):
            w = unpack(
                values,
                words,
                table,
                block + channel,
                token % TILE + channel,
                group,
                out.dtype.element_ty if factors is None else tl.float32,
                TILE,
                BLOCK,
                BITS,
                GROUP,
                SCHEME,
                SCALE,
            )
            if factors is not None:
                w = narrow(w * tl.load(factors + token), out.dtype.element_ty)
            at = tl.program_id(1) * BLOCK + group * GROUP + tl.arange(0, GROUP)[None, :]
            tl.store(out + r * columns + at, tl.where(known, w, tl.zeros_like(w)), at < columns)


def embed(weight: Weight, batch: ForwardBatch, out: Tensor, by_position: bool = False) -> None:
    launch(
        _embed,
        (len(out), weight.values.shape[1]),
        *(out, weight.values, weight.scales, weight.table, weight.factors),
        *(batch.count, batch.rows, batch.drafts),
        *(weight.channels, weight.columns),
        **format_constants(weight.format),
        BY_POSITION=by_position,
        num_warps=1,
    )
