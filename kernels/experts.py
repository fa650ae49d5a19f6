"""A mixture of experts: it routes the rows, lists each expert's, multiplies, and adds the results up.

Route r * TOP_K + i is row r's i-th expert, in the order of their ids. Each expert's routes are cut into
tiles, and the matmuls have programs only for a list of those. An expert with no route reads no weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import Activation, Scoring, Weight
from specfast.kernels.common import INF, Scratch, begin, launch, narrow
from specfast.kernels.linear import (
    FEWEST_ROWS,
    constants_of,
    finish_tile,
    multiply_tile,
    tensors_of,
    tiling,
    within_tiles,
)
from specfast.kernels.reductions import is_last

_BLOCK = 1024
_MOST_TILE_ROWS = 64  # With more rows in a tile, their addresses would spill.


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


@triton.jit(do_not_specialize=["tile_rows"], do_not_specialize_on_alignment=["count"])
def _list_routes(
    chosen: tl.tensor,
    routes: tl.tensor,  # [experts, room]
    counts: tl.tensor,  # [experts]
    listed: tl.tensor,  # The number of tiles, and then each one's expert, first place in `routes`, and rows
    arrived: tl.tensor,
    count: tl.tensor,
    room: tl.tensor,
    tile_rows: tl.tensor,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program lists an expert's routes, and the last to end lists the tiles of all."""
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
    if is_last(arrived, tl.num_programs(0)):
        ids = tl.arange(0, SPAN)
        rows = tl.load(counts + ids, ids < tl.num_programs(0), other=0, cache_modifier=".cg")
        tiles = (rows + tile_rows - 1) // tile_rows
        starts = tl.cumsum(tiles, 0) - tiles
        tl.store(listed, tl.sum(tiles))
        for tile in range(tl.max(tiles)):
            entry = listed + 1 + 3 * (starts + tile)
            tl.store(entry, ids, tile < tiles)
            tl.store(entry + 1, ids * room + tile * tile_rows, tile < tiles)
            tl.store(entry + 2, rows - tile * tile_rows, tile < tiles)


@triton.jit(do_not_specialize=["sharing", "blocks"])
def _routed_linear(
    x: tl.tensor,  # [routes / sharing, columns]
    out: tl.tensor,  # [routes, width]
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    routes: tl.tensor,
    listed: tl.tensor,
    sharing: tl.tensor,
    columns: tl.tensor,
    blocks: tl.tensor,
    channels: tl.tensor,  # of all experts
    width: tl.tensor,  # The channels of one
    MATMUL: tl.constexpr,
) -> None:
    """Multiplies each route's row by its expert."""
    begin()
    entry = listed + 1 + 3 * tl.program_id(0)
    expert = tl.load(entry)  # Ahead of the branch, these loads are waited for together with its own.
    first = tl.load(entry + 1)
    live_rows = tl.load(entry + 2)
    if tl.program_id(0) < tl.load(listed):
        rows = tl.arange(0, MATMUL.rows)[None, :]
        live = rows < live_rows
        route = tl.load(routes + first + rows, live, other=0)
        own = tl.program_id(1) * MATMUL.channels + tl.arange(0, MATMUL.channels)
        channel = expert * width + own
        read = within_tiles(channel, (expert + 1) * width, MATMUL.layout.tile)
        inputs = x + route // sharing * columns
        y, up = multiply_tile(inputs, live, values, words, table, read, columns, 0, 1, blocks, MATMUL)
        y = finish_tile(y, up, factors, bias, channel, channels, MATMUL)
        at = out + route.to(tl.int64) * width + own[:, None]
        tl.store(at, narrow(y, out.dtype.element_ty), live & (own[:, None] < width))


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


def most_tiles(rows: int, top_k: int, experts: int, tile_rows: int) -> int:
    """Returns a bound on the tiles of any routing. Each expert leaves at most one tile unfilled."""
    routes = rows * top_k
    used = min(experts, routes)
    return min(used + (routes - used) // tile_rows, experts * triton.cdiv(rows, tile_rows))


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
    routes = scratch.get("routes", number, most_rows, dtype=torch.int32)
    counts = scratch.get("routes of each expert", number, dtype=torch.int32)
    listed = scratch.get(
        "tiles", 1 + 3 * most_tiles(most_rows, top_k, number, FEWEST_ROWS), dtype=torch.int32
    )
    # A tile has room for twice an expert's mean share of the rows.
    usual = triton.next_power_of_2(min(triton.cdiv(2 * rows * top_k, number), rows, _MOST_TILE_ROWS))
    tile_rows = min(tiling(x, weight, usual).rows for weight in (up, down))

    def routed_linear(x: Tensor, weight: Weight, out: Tensor, activation: Activation) -> None:
        tile = tiling(x, weight, usual)._replace(rows=tile_rows)
        launch(
            _routed_linear,
            (most_tiles(rows, top_k, number, tile_rows), triton.cdiv(out.shape[1], tile.channels)),
            *(x, out, *tensors_of(weight), routes, listed, len(out) // len(x)),
            *(weight.columns, weight.values.shape[1], weight.channels, out.shape[1]),
            **constants_of(weight, tile, activation),
        )

    constants = {"TOP_K": top_k, "SPAN": max(triton.next_power_of_2(number), 2)}
    launch(
        _route,
        (rows,),
        *(router, gains, chosen, shares, count),
        **constants,
        EXPERTS=number,
        SCORING=scoring,
        num_warps=1,
    )
    launch(
        _list_routes,
        (number,),
        *(chosen, routes, counts, listed, scratch.counters(1), count, most_rows, tile_rows),
        **constants,
        BLOCK=_BLOCK,
    )
    routed_linear(x, up, inner, activation)
    routed_linear(inner, down, results, "none")
    grid = rows, triton.cdiv(width, _BLOCK)
    launch(_combine, grid, results, shares, out, count, TOP_K=top_k, WIDTH=width, BLOCK=_BLOCK)
