"""Computes out = activation(x Wᵀ + bias), or activation(gate) * up.

A program adds its channels' terms block by block, in the order of the columns. It computes the
transpose, W xᵀ: the weights fill the tall side of the tensor cores' instruction, which is therefore of
the same kind for one row as for prefill.

A weight with too few channels to fill the GPU has its columns cut into segments, by its shape alone.
Each segment's sum starts from zero, and the sums are added in their order. So it makes no difference
whether one program takes the segments in turn, or each has its own and the last to end adds them up.

A weight's shape is no constant of the kernel, so that the matrices of all models share a few compilations.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import Activation, Weight
from specfast.kernels import tiles
from specfast.kernels.activations import activate
from specfast.kernels.common import (
    INTERPRETED,
    Scratch,
    architecture,
    begin,
    dot,
    launch,
    narrow,
    shared_memory,
)
from specfast.kernels.reductions import is_last
from specfast.kernels.tiles import LinearTile
from specfast.kernels.unpack import unpack
from specfast.kernels.weights import TILE, Layout, layout_of

FEWEST_ROWS = 16  # tl.dot takes no fewer.
# These three decide a weight's segments. They change its sums, so they are no part of the tile table.
_PROGRAMS = tl.constexpr(256)
_MOST_SEGMENTS = tl.constexpr(8)
_FEWEST_BLOCKS = 4
_MOST_SPLIT_ROWS = 256  # The scratch for the segments' sums has room for this many rows.
SEGMENT_COUNTERS = _PROGRAMS.value * _MOST_SPLIT_ROWS // FEWEST_ROWS
_LINE_BYTES = tl.constexpr(128)
_PREFETCHED_LINES = tl.constexpr(256)  # For a wave of programs these are 8 MB, or 3 µs of an H100's memory.

UNSPECIALIZED = ["segments", "blocks"]  # No value of these arguments needs a kernel of its own.


@dataclass(frozen=True)
class Matmul:
    """What a matmul's kernel is compiled for."""

    layout: Layout
    rows: int  # A program has this many rows and channels.
    channels: int
    parts: int
    activation: Activation
    ragged: bool  # The columns end within a block.
    in_turn: bool = False  # A program takes several segments.
    prefetch: bool = False


@triton.jit
def multiply_tile(
    x: tl.tensor,  # [1, rows]: where each row of the inputs starts
    live: tl.tensor,  # [1, rows]
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    channel: tl.tensor,  # [channels], all within the weight's tiles
    columns: tl.tensor,
    first_segment: tl.tensor,
    segments: tl.tensor,
    blocks: tl.tensor,  # of one segment
    MATMUL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the sums of each part of the weight, as [channels, rows], over one segment or all in turn."""
    LAYOUT: tl.constexpr = MATMUL.layout
    PARTS: tl.constexpr = MATMUL.parts
    SLICES: tl.constexpr = LAYOUT.block // LAYOUT.slice
    # If the loops could be empty, the assembler would wait for each instruction of Hopper's tensor cores.
    tl.assume(blocks > 0)
    tl.assume(segments > 0)
    first_block = (channel // LAYOUT.tile).to(tl.int64) * (segments * blocks * PARTS)
    within = channel % LAYOUT.tile
    y = tl.full([MATMUL.channels, MATMUL.rows], 0, tl.float32)
    up = tl.full([MATMUL.channels, MATMUL.rows], 0, tl.float32)
    # What the compiler would hoist out of this loop takes registers that the tiles need.
    for turn in tl.range(segments if MATMUL.in_turn else 1, disable_licm=True):
        term = tl.full([MATMUL.channels, MATMUL.rows], 0, tl.float32)
        for step in range(blocks):
            block = (first_segment + turn) * blocks + step
            for index in tl.static_range(SLICES):
                at = block * LAYOUT.block + index * LAYOUT.slice + tl.arange(0, LAYOUT.slice)[:, None]
                inputs = tl.load(x + at, live & (at < columns) if MATMUL.ragged else live, other=0)
                for part in tl.static_range(PARTS):
                    stored = block * PARTS + part
                    w = unpack(values, words, table, first_block, within, stored, index, inputs.dtype, LAYOUT)
                    if part == 0:
                        term = dot(w, inputs, term)
                    else:
                        up = dot(w, inputs, up)
        y = y + term if MATMUL.in_turn else term
    return y, up


@triton.jit
def _adjusted(y: tl.tensor, factors: tl.tensor, bias: tl.tensor, at: tl.tensor) -> tl.tensor:
    if factors is not None:
        y *= tl.load(factors + at)[:, None]
    if bias is not None:
        y += tl.load(bias + at)[:, None]
    return y


@triton.jit
def finish_tile(
    y: tl.tensor,
    up: tl.tensor,
    factors: tl.tensor,  # [parts, channels], as is the bias
    bias: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    MATMUL: tl.constexpr,
) -> tl.tensor:
    """Turns the sums into results, in float32."""
    channel = tl.minimum(channel, channels - 1)
    y = _adjusted(y, factors, bias, channel)
    if MATMUL.parts == 2:
        up = _adjusted(up, factors, bias, channels + channel)
    ACTIVATION: tl.constexpr = MATMUL.activation
    return activate(y, up, MATMUL.parts == 2, ACTIVATION)


@triton.jit
def within_tiles(channel: tl.tensor, channels: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Moves a channel beyond the weight's last tile into that tile. Neighbours stay neighbours."""
    return tl.minimum(channel, channels - 1) // TILE * TILE + channel % TILE


@triton.jit
def _prefetch(
    values: tl.tensor, channels: tl.tensor, segments: tl.tensor, blocks: tl.tensor, MATMUL: tl.constexpr
) -> None:
    """Fetches a program's first weights into L2. That cannot be stale, so the kernel before may still run."""
    LAYOUT: tl.constexpr = MATMUL.layout
    TILES: tl.constexpr = MATMUL.channels // LAYOUT.tile
    LINE: tl.constexpr = _LINE_BYTES * 8 // values.dtype.element_ty.primitive_bitwidth
    BLOCK: tl.constexpr = MATMUL.parts * LAYOUT.tile * LAYOUT.slice
    if tl.program_id(0) == 0 and tl.program_id(1) * tl.num_programs(2) < _PROGRAMS:
        lines = tl.arange(0, _PREFETCHED_LINES)
        tile = tl.minimum(tl.program_id(1) * TILES + lines % TILES, (channels - 1) // LAYOUT.tile)
        start = (tile.to(tl.int64) * segments + tl.program_id(2)) * blocks * BLOCK
        addresses = values + start + tl.minimum(lines // TILES * LINE, blocks * BLOCK - LINE)
        if INTERPRETED:  # It has no prefetch, and can check a load's addresses.
            tl.load(addresses)
        else:
            ptx: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
            tl.inline_asm_elementwise(ptx, "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def linear_tile(
    x: tl.tensor,  # [rows, columns]
    out: tl.tensor,  # [rows, width]
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,  # [tiles of the output, segments, channels, rows], if each segment has a program
    arrived: tl.tensor,  # [tiles of the output]
    columns: tl.tensor,
    channels: tl.tensor,
    segments: tl.tensor,
    blocks: tl.tensor,
    first_channel: tl.tensor,  # of `out`
    width: tl.tensor,
    MATMUL: tl.constexpr,
) -> tl.tensor:
    """Does a program's share of a matmul, from its start. Returns how many rows of a tile it has stored."""
    ROWS: tl.constexpr = MATMUL.rows
    CHANNELS: tl.constexpr = MATMUL.channels
    if MATMUL.prefetch:
        _prefetch(values, channels, segments, blocks, MATMUL)
    begin()
    live_rows = tl.load(count).to(tl.int32)
    stores = tl.program_id(0) * ROWS < live_rows
    if stores:
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
        live = rows < live_rows
        channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
        read = within_tiles(channel, channels, MATMUL.layout.tile)
        y, up = multiply_tile(
            x + rows * columns,
            live,
            values,
            words,
            table,
            read,
            columns,
            tl.program_id(2),
            segments,
            blocks,
            MATMUL,
        )
        if sums is not None:
            tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
            own = sums + (tile * segments * CHANNELS + tl.arange(0, CHANNELS)[:, None]) * ROWS + rows % ROWS
            tl.store(own + tl.program_id(2) * (CHANNELS * ROWS), y, live)
            stores = is_last(arrived + tile, segments)
            if stores:
                y = tl.full([CHANNELS, ROWS], 0, tl.float32)
                # Only as many segments are loaded at once as the registers hold.
                AT_ONCE: tl.constexpr = min(_MOST_SEGMENTS, 256 // ROWS)
                for first in range(0, segments, AT_ONCE):
                    for later in tl.static_range(AT_ONCE):
                        present = rows < tl.where(first + later < segments, live_rows, 0)
                        terms = own + (first + later) * (CHANNELS * ROWS)
                        y += tl.load(terms, present, other=0, cache_modifier=".cg")
        if stores:
            y = finish_tile(y, up, factors, bias, channel, channels, MATMUL)
            at = out + rows.to(tl.int64) * width + first_channel + channel[:, None]
            tl.store(at, narrow(y, out.dtype.element_ty), live & (channel[:, None] < channels))
    return tl.where(stores, tl.minimum(live_rows - tl.program_id(0) * ROWS, ROWS), 0)


@triton.jit(do_not_specialize=UNSPECIALIZED, do_not_specialize_on_alignment=["count"])
def _linear(
    x: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,
    arrived: tl.tensor,
    columns: tl.tensor,
    channels: tl.tensor,
    segments: tl.tensor,
    blocks: tl.tensor,
    first_channel: tl.tensor,
    width: tl.tensor,
    MATMUL: tl.constexpr,
) -> None:
    linear_tile(
        x, out, values, words, table, factors, bias, count, sums, arrived,
        columns, channels, segments, blocks, first_channel, width, MATMUL,
    )  # fmt: skip


def segments_of(weight: Weight) -> int:
    """Returns the segments of a weight's columns. A gated one has no registers to spare for a second sum."""
    if weight.gated:
        return 1
    channel_tiles, blocks = weight.values.shape[:2]
    most = min(_PROGRAMS.value // channel_tiles, _MOST_SEGMENTS.value, blocks // _FEWEST_BLOCKS)
    return max((count for count in range(1, most + 1) if blocks % count == 0), default=1)


def tiling(x: Tensor, weight: Weight, rows: int) -> LinearTile:
    """Returns the table's tile, shrunk to what this chip, dtype and format have room for."""
    room = shared_memory(x.device)
    parts = weight.values.shape[2]
    block = layout_of(weight.format).block
    tile = tiles.LINEAR[tiles.linear_key(bool(weight.format.group_size), weight.gated, rows)]
    large = room > 200 << 10  # Hopper and later, whose tensor cores read shared memory themselves
    if x.dtype == torch.float32:
        tile = tile._replace(rows=FEWEST_ROWS, channels=TILE, warps=4)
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


def tensors_of(weight: Weight) -> tuple[Tensor | None, ...]:
    return weight.values, weight.scales, weight.table, weight.factors, weight.bias


def constants_of(weight: Weight, tile: LinearTile, activation: Activation, **more: bool) -> dict[str, Any]:
    """Returns a launch's constants. `more` are further fields of `Matmul`."""
    layout = layout_of(weight.format)
    ragged = weight.columns % layout.block != 0
    # Without a limit, the assembler spills or recomputes to fit more programs than shared memory holds.
    # Only the small tiles of eight warps before Hopper gain by its choice.
    chip = architecture(weight.values.device)
    all_registers = chip >= 90 or (chip > 0 and tile.warps <= 4)
    return {
        "MATMUL": Matmul(
            layout, tile.rows, tile.channels, weight.values.shape[2], activation, ragged, **more
        ),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        **({"maxnreg": 255} if all_registers else {}),
    }


@dataclass(frozen=True)
class Linear:
    """One call of the matmul."""

    x: Tensor
    weight: Weight
    out: Tensor
    first_channel: int
    count: Tensor
    activation: Activation

    @property
    def tile(self) -> LinearTile:
        return tiling(self.x, self.weight, len(self.out))

    def run(self, scratch: Scratch, kernel: Any = _linear, *arguments: Any, **constants: Any) -> None:
        """Launches the plain kernel, or one that takes further arguments after those of `linear_tile`."""
        weight = self.weight
        tile = self.tile
        segments = segments_of(weight)
        split = tile.split_k and segments > 1
        partials: tuple[Tensor | None, ...] = None, None
        if split:
            sums = scratch.get("segments", 2 * _PROGRAMS.value * TILE * _MOST_SPLIT_ROWS)
            partials = sums, scratch.counters(SEGMENT_COUNTERS)
        prefetch = tiles.DEPENDENT_LAUNCH and architecture(self.x.device) >= 90
        # The programs that share weights are neighbours, so they run together.
        grid = triton.cdiv(len(self.out), tile.rows), triton.cdiv(weight.channels, tile.channels)
        launch(
            kernel,
            (*grid, segments if split else 1),
            *(self.x, self.out, *tensors_of(weight), self.count, *partials),
            *(weight.columns, weight.channels, segments, weight.values.shape[1] // segments),
            *(self.first_channel, self.out.shape[1], *arguments),
            **constants_of(
                weight, tile, self.activation, in_turn=segments > 1 and not split, prefetch=prefetch
            ),
            **constants,
        )
