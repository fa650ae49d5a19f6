"""Computes out = activation(x Wᵀ + bias), or activation(gate) * up.

A program adds its channels' terms block by block, in the order of the columns. It computes the
transpose, W xᵀ: the weights fill the tall side of the tensor cores' instruction, which is therefore of
the same kind for one row as for prefill.

A weight with too few channels to fill the GPU has its columns cut into segments, by its shape alone.
Each segment's sum starts from zero, and the sums are added in their order. So it makes no difference
whether one program takes the segments in turn, or each has its own and the last to end adds them up.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import Activation, Weight
from specfast.kernels import tiles
from specfast.kernels.activations import activate
from specfast.kernels.common import Scratch, architecture, begin, dot, launch, narrow, shared_memory
from specfast.kernels.tiles import LinearTile
from specfast.kernels.weights import TILE, block_of, format_constants, unpack

_FEWEST_ROWS = 16  # tl.dot takes no fewer.
# These three decide a weight's segments. They change its sums, so they are no part of the tile table.
_PROGRAMS = 256
_MOST_SEGMENTS = 8
_FEWEST_BLOCKS = 4
_MOST_SPLIT_ROWS = 256  # The scratch for the segments' sums has room for this many rows.
_MOST_ROUTED_ROWS = 64  # With more rows in a tile, their addresses would spill.


@triton.jit(do_not_specialize_on_alignment=["count"])
def _linear(
    x: tl.tensor,  # [rows, COLUMNS]
    out: tl.tensor,  # [rows, width]
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,  # [tiles of the output, SEGMENTS, CHANNELS, ROWS], if each segment has a program
    arrived: tl.tensor,  # [tiles of the output]
    routes: tl.tensor,  # [experts, room]: each expert's rows of `out`. `count` then has their numbers.
    room: tl.tensor,
    channels: tl.tensor,
    first_channel: tl.tensor,  # of `out`
    width: tl.tensor,
    SHARING: tl.constexpr,  # This many routes read the same row of x.
    COLUMNS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCHEME: tl.constexpr,
    SCALE: tl.constexpr,
    PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    begin()
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    expert = 0 if routes is None else tl.program_id(2)
    live = tl.load(count + expert).to(tl.int32)
    if tl.program_id(0) * ROWS < live:
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
        channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
        first = ((expert * channels + tl.minimum(channel, channels - 1)) // TILE).to(tl.int64) * BLOCKS
        places = rows if routes is None else tl.load(routes + expert * room + rows, rows < live, other=0)
        y = tl.full([CHANNELS, ROWS], 0, tl.float32)
        up = tl.full([CHANNELS, ROWS], 0, tl.float32)
        # What the compiler would hoist out of this loop takes registers that the tiles need.
        for turn in tl.range(SEGMENTS if sums is None else 1, disable_licm=True):
            term = tl.full([CHANNELS, ROWS], 0, tl.float32)
            for step in range(BLOCKS // SEGMENTS):
                index = (tl.program_id(2) - expert + turn) * (BLOCKS // SEGMENTS) + step
                for group in tl.static_range(BLOCK // GROUP):
                    at = index * BLOCK + group * GROUP + tl.arange(0, GROUP)[:, None]
                    inside = rows < live if COLUMNS % BLOCK == 0 else (rows < live) & (at < COLUMNS)
                    inputs = tl.load(x + places // SHARING * COLUMNS + at, inside, other=0)
                    for part in tl.static_range(PARTS):
                        block = (first + index) * PARTS + part
                        w = unpack(
                            values,
                            words,
                            table,
                            block,
                            (expert * channels + channel) % TILE,
                            group,
                            inputs.dtype,
                            TILE,
                            BLOCK,
                            BITS,
                            GROUP,
                            SCHEME,
                            SCALE,
                        )
                        if part == 0:
                            term = dot(w, inputs, term)
                        else:
                            up = dot(w, inputs, up)
            y = term if SEGMENTS == 1 or sums is not None else y + term

        last = True
        if sums is not None:
            tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
            partial_sums = (
                sums + (tile * SEGMENTS * CHANNELS + tl.arange(0, CHANNELS)[:, None]) * ROWS + rows % ROWS
            )
            tl.store(partial_sums + tl.program_id(2) * (CHANNELS * ROWS), y, rows < live)
            tl.debug_barrier()
            last = tl.atomic_add(arrived + tile, 1, sem="acq_rel", scope="gpu") == SEGMENTS - 1
            tl.debug_barrier()
            if last:
                tl.store(arrived + tile, 0)
                y = tl.full([CHANNELS, ROWS], 0, tl.float32)
                # Only as many segments are loaded at once as the registers hold.
                for segment in tl.range(SEGMENTS, loop_unroll_factor=min(SEGMENTS, 256 // ROWS)):
                    y += tl.load(
                        partial_sums + segment * (CHANNELS * ROWS), rows < live, other=0, cache_modifier=".cg"
                    )
        if last:
            own = expert * channels + channel[:, None]
            y = _adjusted(y, factors, bias, own, channel[:, None] < channels)
            if PARTS == 2:
                own += channels if routes is None else channels * tl.num_programs(2)
                up = _adjusted(up, factors, bias, own, channel[:, None] < channels)
            y = activate(y, up, PARTS == 2, ACTIVATION)
            stored = (rows < live) & (channel[:, None] < channels)
            tl.store(
                out + places.to(tl.int64) * width + first_channel + channel[:, None],
                narrow(y, out.dtype.element_ty),
                stored,
            )


@triton.jit
def _adjusted(
    y: tl.tensor, factors: tl.tensor, bias: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if factors is not None:
        y *= tl.load(factors + at, inside)
    if bias is not None:
        y += tl.load(bias + at, inside)
    return y


@triton.jit(do_not_specialize_on_alignment=["count"])
def _reorder(
    x: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if r < tl.load(count):
        source = tl.load(order + at, at < columns, other=-1)
        tl.store(out + r * columns + at, tl.load(x + r * width + source, source >= 0, other=0), at < columns)


def reordered(scratch: Scratch, x: Tensor, order: Tensor, count: Tensor, most_rows: int) -> Tensor:
    """Returns the inputs in a weight's order of columns. A gather in the matmul could not be prefetched."""
    room = scratch.get("reordered", most_rows * triton.next_power_of_2(len(order)), dtype=x.dtype)
    out = room[: len(x) * len(order)].view(len(x), -1)
    launch(
        _reorder,
        (len(x), triton.cdiv(len(order), 1024)),
        x,
        out,
        order,
        count,
        x.shape[1],
        len(order),
        BLOCK=1024,
    )
    return out


def segments_of(weight: Weight) -> int:
    """Returns the segments of a weight's columns. A gated one has no registers to spare for a second sum."""
    channel_tiles, blocks = weight.values.shape[:2]
    most = 1 if weight.gated else min(_PROGRAMS // channel_tiles, _MOST_SEGMENTS, blocks // _FEWEST_BLOCKS)
    return max((count for count in range(1, most + 1) if blocks % count == 0), default=1)


def _tiling(x: Tensor, weight: Weight, rows: int) -> LinearTile:
    """Returns the table's tile, shrunk to what this chip, dtype and format have room for."""
    room = shared_memory(x.device)
    parts = weight.values.shape[2]
    block = block_of(weight.format)
    tile = tiles.LINEAR[tiles.linear_key(bool(weight.format.group_size), weight.gated, rows)]
    large = room > 200 << 10  # Hopper and later, whose tensor cores read shared memory themselves
    if x.dtype == torch.float32:
        tile = tile._replace(rows=_FEWEST_ROWS, channels=TILE, warps=4)
    elif not large or weight.table is not None:  # With more, the operands or the look-ups would spill.
        tile = tile._replace(rows=min(tile.rows, 64), channels=TILE, warps=4 if rows <= 64 else 8)
    if weight.values.dtype != x.dtype:  # Unpacked weights may pass through shared memory a second time.
        room -= parts * tile.channels * block * x.element_size()
    stage = _block_bytes(weight) * tile.channels // TILE + tile.rows * block * x.element_size()
    unbuffered = 0 if large else 1  # Before Hopper, one stage needs no buffer.
    stages = min(max(room // stage + unbuffered, 1), tile.stages)
    return tile._replace(stages=stages, split_k=tile.split_k and rows <= _MOST_SPLIT_ROWS)


def _block_bytes(weight: Weight) -> int:
    return sum(each[0, 0].nbytes for each in (weight.values, weight.scales) if each is not None)


def _constants(x: Tensor, weight: Weight, tile: LinearTile, activation: Activation) -> dict[str, Any]:
    return {
        "COLUMNS": weight.columns,
        "ROWS": tile.rows,
        "CHANNELS": tile.channels,
        **format_constants(weight.format),
        "PARTS": weight.values.shape[2],
        "ACTIVATION": activation,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        # For Blackwell, the assembler would spill to make room for more programs than shared memory holds.
        **({"maxnreg": 255} if architecture(x.device) >= 100 else {}),
    }


def linear(
    scratch: Scratch,
    x: Tensor,
    weight: Weight,
    out: Tensor,
    first_channel: int,
    count: Tensor,
    activation: Activation,
) -> None:
    tile = _tiling(x, weight, len(out))
    segments = segments_of(weight)
    partials: tuple[Tensor | None, ...] = None, None
    if tile.split_k and segments > 1:
        sums = scratch.get("segments", 2 * _PROGRAMS * TILE * _MOST_SPLIT_ROWS)
        partials = sums, scratch.counters(_PROGRAMS * _MOST_SPLIT_ROWS // _FEWEST_ROWS)
    # The programs that share weights are neighbours, so they run together.
    grid = triton.cdiv(len(out), tile.rows), triton.cdiv(weight.channels, tile.channels)
    launch(
        _linear,
        (*grid, segments if tile.split_k else 1),
        *(x, out, weight.values, weight.scales, weight.table, weight.factors, weight.bias, count),
        *(*partials, None, 0),
        *(weight.channels, first_channel, out.shape[1]),
        SHARING=1,
        SEGMENTS=segments,
        **_constants(x, weight, tile, activation),
    )


def routed_linear(
    x: Tensor, weight: Weight, out: Tensor, routes: Tensor, counts: Tensor, rows: int, activation: Activation
) -> None:
    """Multiplies by each route's own expert. It has at most `rows` routes, each a row of `out`."""
    usual = triton.next_power_of_2(min(triton.cdiv(2 * len(out), len(routes)), rows, _MOST_ROUTED_ROWS))
    tile = _tiling(x, weight, usual)
    channels = out.shape[1]
    launch(
        _linear,
        (triton.cdiv(rows, tile.rows), triton.cdiv(channels, tile.channels), len(routes)),
        *(
            x,
            out,
            weight.values,
            weight.scales,
            weight.table,
            weight.factors,
            weight.bias,
            counts,
            None,
            None,
            routes,
            routes.shape[1],
        ),
        *(channels, 0, channels),
        SHARING=len(out) // len(x),
        SEGMENTS=1,
        **_constants(x, weight, tile, activation),
    )
