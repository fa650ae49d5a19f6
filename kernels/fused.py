"""Matmuls whose last programs also do the op that follows, which saves its launch.

That op is the same code as in its own kernel, and gives the same bits. The program that finds all of its
inputs stored does it, so no program waits for another.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from specfast.kernels import rope_store
from specfast.kernels.add_norm import add_norm_row
from specfast.kernels.common import Scratch
from specfast.kernels.linear import FEWEST_ROWS, SEGMENT_COUNTERS, UNSPECIALIZED, Linear, linear_tile
from specfast.kernels.reductions import is_last
from specfast.kernels.rope_store import rope_store_heads

MOST_NORM_ROWS = FEWEST_ROWS  # The norm has one counter, so its rows must fit one tile of any size.
MOST_NORM_WIDTH = 8192  # A wider row would outgrow the registers of four warps.
_PAIRS_IN_A_THREAD = 16  # A thread rotates this many at once.


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "rows"], do_not_specialize_on_alignment=["count"])
def _linear_add_norm(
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
    stored: tl.tensor,  # Counts the tiles, which all have the same rows.
    residual: tl.tensor,
    delta: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    norm_bias: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    MATMUL: tl.constexpr,
    TERMS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    live_rows = linear_tile(
        x, out, values, words, table, factors, bias, count, sums, arrived,
        columns, channels, segments, blocks, first_channel, width, MATMUL,
    )  # fmt: skip
    if live_rows > 0:  # noqa: SIM102 - Triton evaluates both sides of an `and`.
        if is_last(stored, tl.num_programs(1)):
            for r in tl.range(live_rows, num_stages=1):
                add_norm_row(
                    r, residual, delta, scale, gain, norm_bias, normed, eps, rows, width, TERMS, SPAN
                )


@triton.jit(
    do_not_specialize=[*UNSPECIALIZED, *rope_store.UNSPECIALIZED], do_not_specialize_on_alignment=["count"]
)
def _linear_rope_store(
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
    stored: tl.tensor,  # Counts each group's tiles, in the place of its first.
    rope: tl.tensor,
    gains: tl.tensor,
    query_scales: tl.tensor,
    eps: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    block_tables: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    kv_heads: tl.tensor,
    MATMUL: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    NORMED_VALUES: tl.constexpr,
    GROUP: tl.constexpr,  # This many channels are whole tiles and whole heads.
    AT_ONCE: tl.constexpr,
) -> None:
    live_rows = linear_tile(
        x, out, values, words, table, factors, bias, count, sums, arrived,
        columns, channels, segments, blocks, first_channel, width, MATMUL,
    )  # fmt: skip
    if live_rows > 0:
        TILES: tl.constexpr = GROUP // MATMUL.channels
        HEADS: tl.constexpr = GROUP // SIZE
        group = tl.program_id(1) // TILES
        tiles = tl.minimum(tl.num_programs(1) - group * TILES, TILES)
        last = True
        if TILES == 1:  # The program has stored the whole group itself.
            tl.debug_barrier()
        else:
            last = is_last(stored + tl.program_id(0) * tl.num_programs(1) + group * TILES, tiles)
        if last:
            for first in tl.range(0, live_rows * HEADS, AT_ONCE, num_stages=1):
                index = first + tl.arange(0, AT_ONCE)[:, None]
                r = tl.program_id(0) * MATMUL.rows + tl.minimum(index // HEADS, live_rows - 1)
                head = group * HEADS + index % HEADS
                live = (index < live_rows * HEADS) & (head < queries + 2 * kv_heads)
                rope_store_heads(
                    r, head, live, out, rope, gains, query_scales, eps, cached_keys, cached_values,
                    block_tables, rows, slots, pages, queries, kv_heads, SIZE, SPAN, NORMED_VALUES,
                )  # fmt: skip


def _counters(scratch: Scratch, count: int) -> Tensor:
    """Returns counters that are apart from those of the segments, which the same launch uses."""
    return scratch.counters(SEGMENT_COUNTERS + count)[SEGMENT_COUNTERS:]


def linear_add_norm(
    scratch: Scratch, linear: Linear, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    """Takes the result of `add_norm.arguments_of`."""
    linear.run(scratch, _linear_add_norm, _counters(scratch, 1), *arguments, **constants)


def linear_rope_store(
    scratch: Scratch, most_rows: int, linear: Linear, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    """Takes the result of `rope_store.arguments_of`."""
    tile = linear.tile
    group = math.lcm(constants["SIZE"], tile.channels)
    heads = triton.next_power_of_2(tile.rows * group // constants["SIZE"])
    at_once = min(tile.warps * 32 * _PAIRS_IN_A_THREAD // constants["SPAN"], heads)
    stored = _counters(scratch, triton.cdiv(most_rows, FEWEST_ROWS) * len(linear.weight.values))
    linear.run(scratch, _linear_rope_store, stored, *arguments, **constants, GROUP=group, AT_ONCE=at_once)
