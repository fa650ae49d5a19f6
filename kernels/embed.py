"""Looks up each row's token, or its position, in a packed matrix."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.state import Step
from specfast.kernels.common import FIELDS, LANE, NODE, NODES, POSITION, TOKEN, launch
from specfast.kernels.weights import BLOCK, TILE, Packed, unpack


@triton.jit
def _embed(
    out: tl.tensor,  # [rows, columns]
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    drafts: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    BY_POSITION: tl.constexpr,
) -> None:
    r = tl.program_id(0)
    if r < tl.load(count):
        row = rows + r * FIELDS
        node = tl.load(row + NODE)
        token = tl.where(node > 0, tl.load(drafts + tl.load(row + LANE) * NODES + node), tl.load(row + TOKEN))
        if BY_POSITION:
            token = tl.load(row + POSITION)
        known = token < tokens
        token = tl.where(known, token, 0)
        block = token // TILE * tl.num_programs(1) + tl.program_id(1)
        for group in tl.static_range(BLOCK // GROUP):
            w = unpack(
                values,
                words,
                table,
                block,
                token % TILE + tl.arange(0, 1),
                group,
                GROUP,
                out.dtype.element_ty,
            )
            at = tl.program_id(1) * BLOCK + group * GROUP + tl.arange(0, GROUP)[None, :]
            tl.store(out + r * columns + at, tl.where(known, w, tl.zeros_like(w)), at < columns)


def embed(weight: Packed, step: Step, out: Tensor, by_position: bool = False) -> None:
    launch(
        _embed,
        (len(out), weight.values.shape[1]),
        *(out, weight.values, weight.words, weight.table, step.count, step.rows, step.drafts),
        *(weight.channels, weight.columns),
        TILE=TILE,
        BLOCK=BLOCK,
        GROUP=weight.group,
        BY_POSITION=by_position,
        num_warps=1,
    )
