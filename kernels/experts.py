"""A mixture of experts: it routes the rows, lists each expert's, multiplies, and adds the results up.

Route r * TOP_K + i is row r's i-th expert, in the order of their ids. An expert with none reads no weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import Activation, Scoring, Weight
from specfast.kernels.common import INF, Scratch, begin, launch, narrow
from specfast.kernels.linear import routed_linear

_BLOCK = 1024


@triton.jit(do_not_specialize_on_alignment=["count"])
def _route(
    router: tl.tensor,  # [rows, EXPERTS]
    gains: tl.tensor,  # [EXPERTS], or None
    chosen: tl.tensor,  # [routes], as are the shares
    shares: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0)
    if r < tl.load(count):
        ids = tl.arange(0, SPAN)
        logits = tl.load(router + r * EXPERTS + ids, ids < EXPERTS, other=-INF)
        ranks = tl.where(logits == logits, logits, INF)
        left = ids < EXPERTS
        for _ in range(TOP_K):
            best = tl.max(tl.where(left, ranks, -INF))
            left &= ids != tl.min(tl.where(left & (ranks == best), ids, SPAN))
        taken = (ids < EXPERTS) & ~left
        if SCORING == "sigmoid":
            share = 1 / (1 + tl.exp(-logits))
        else:
            share = tl.exp(logits - tl.max(ranks))
            share /= tl.sum(share if SCORING == "all" else tl.where(taken, share, 0))
        if gains is not None:
            share *= tl.load(gains + ids, taken)
        at = r * TOP_K + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(chosen + at, ids, taken)
        tl.store(shares + at, share, taken)


@triton.jit(do_not_specialize_on_alignment=["count"])
def _list_routes(
    chosen: tl.tensor,
    routes: tl.tensor,  # [experts, room]
    counts: tl.tensor,
    count: tl.tensor,
    room: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    expert = tl.program_id(0)
    live = tl.load(count).to(tl.int32) * TOP_K
    found = 0
    for first in range(0, live, BLOCK):
        at = first + tl.arange(0, BLOCK)
        routed = tl.load(chosen + at, at < live, other=-1) == expert
        tl.store(routes + expert * room + found + tl.cumsum(routed.to(tl.int32), 0) - 1, at, routed)
        found += tl.sum(routed.to(tl.int32))
    tl.store(counts + expert, found)


@triton.jit(do_not_specialize_on_alignment=["count"])
def _combine(
    results: tl.tensor,  # [routes, WIDTH]
    shares: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if r < tl.load(count):
        total = tl.full([BLOCK], 0, tl.float32)
        for i in tl.static_range(TOP_K):
            result = tl.load(results + (r * TOP_K + i) * WIDTH + at, at < WIDTH).to(tl.float32)
            total += tl.load(shares + r * TOP_K + i) * result
        tl.store(out + r * WIDTH + at, narrow(total, out.dtype.element_ty), at < WIDTH)


def experts(
    scratch: Scratch,
    most_rows: int,
    x: Tensor,
    router: Tensor,
    top_k: int,
    scoring: Scoring,
    up: Weight,
    down: Weight,
    out: Tensor,
    count: Tensor,
    activation: Activation,
    gains: Tensor | None = None,
) -> None:
    (rows, width) = x.shape
    number = router.shape[1]

    def for_routes(name: str, *shape: int, dtype: torch.dtype) -> Tensor:
        return scratch.get(name, most_rows * top_k, *shape, dtype=dtype)[: rows * top_k]

    chosen = for_routes("chosen experts", dtype=torch.int32)
    shares = for_routes("shares", dtype=torch.float32)
    inner = for_routes("inner", down.columns, dtype=x.dtype)
    results = for_routes("results", width, dtype=torch.float32)
    routes, counts = (scratch.get("routes", number, room, dtype=torch.int32) for room in (most_rows, 1))
    span = max(triton.next_power_of_2(number), 2)
    launch(
        _route,
        (rows,),
        router,
        gains,
        chosen,
        shares,
        count,
        EXPERTS=number,
        TOP_K=top_k,
        SCORING=scoring,
        SPAN=span,
        num_warps=1,
    )
    launch(_list_routes, (number,), chosen, routes, counts, count, most_rows, TOP_K=top_k, BLOCK=_BLOCK)
    routed_linear(x, up, inner, routes, counts, rows, activation)
    routed_linear(inner, down, results, routes, counts, rows, "none")
    launch(
        _combine,
        (rows, triton.cdiv(width, _BLOCK)),
        results,
        shares,
        out,
        count,
        TOP_K=top_k,
        WIDTH=width,
        BLOCK=_BLOCK,
    )
