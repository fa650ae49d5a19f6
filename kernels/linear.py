"""Computes out = activation(x Wᵀ + bias), or activation(gate) * up.

A program owns TILE channels and adds their terms block by block, in the order of the columns. It
computes the transpose, W xᵀ: the weights fill the tall side of the tensor cores' instruction, which
is therefore of the same kind for one row as for prefill.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import Activation, Weight
from specfast.kernels.common import dot, launch, narrow, shared_memory
from specfast.kernels.weights import BLOCK, TILE, format_constants, unpack

_FEWEST_ROWS = 16  # tl.dot takes no fewer.
_DECODING_BYTES = 108 << 10  # With this many bytes in flight, an H100's multiprocessor holds two programs.
_MOST_STAGES = 6


@triton.jit
def _linear(
    x: tl.tensor,  # [rows, columns]
    out: tl.tensor,  # [rows, channels]
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    SCALE: tl.constexpr,
    PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    live = tl.load(count).to(tl.int32)
    if tl.program_id(0) * ROWS < live:
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
        within = tl.arange(0, TILE)
        blocks = (columns + BLOCK - 1) // BLOCK
        y = tl.full([TILE, ROWS], 0, tl.float32)
        up = tl.full([TILE, ROWS], 0, tl.float32)
        for index in range(blocks):
            block = (tl.program_id(1).to(tl.int64) * blocks + index) * PARTS
            for group in tl.static_range(BLOCK // GROUP):
                at = index * BLOCK + group * GROUP + tl.arange(0, GROUP)[:, None]
                inputs = tl.load(x + rows * columns + at, (rows < live) & (at < columns), other=0)
                w = unpack(
                    values, words, table, block, within, group, inputs.dtype, BITS, GROUP, ZERO_POINT, SCALE
                )
                y = dot(w, inputs, y)
                if PARTS == 2:
                    w = unpack(
                        values,
                        words,
                        table,
                        block + 1,
                        within,
                        group,
                        inputs.dtype,
                        BITS,
                        GROUP,
                        ZERO_POINT,
                        SCALE,
                    )
                    up = dot(w, inputs, up)

        channel = tl.program_id(1) * TILE + within[:, None]
        if bias is not None:
            y += tl.load(bias + channel, channel < channels)
            if PARTS == 2:
                up += tl.load(bias + channels + channel, channel < channels)
        if ACTIVATION == "silu":
            y = y / (1 + tl.exp(-y))
        elif ACTIVATION == "gelu":
            y = y / (1 + tl.exp(-y * (1.59576912 + 0.0713548163 * y * y)))
        elif ACTIVATION == "relu":
            y = tl.where(y < 0, 0, y)  # keeps a NaN
        if PARTS == 2:
            y *= up
        y = narrow(y, out.dtype.element_ty)
        tl.store(out + rows.to(tl.int64) * channels + channel, y, (rows < live) & (channel < channels))


def _tiling(x: Tensor, weight: Weight, rows: int) -> tuple[int, int]:
    """Returns the rows of a program, and the blocks that it has in flight. Neither changes a sum."""
    room, parts = shared_memory(x.device), weight.values.shape[2]
    large = room > 200 << 10  # Hopper and later, whose tensor cores read shared memory themselves
    unpacked = weight.values.dtype != x.dtype
    # With more, Blackwell's tensor memory would overflow, or the look-ups would spill.
    most = 128 if large and not (unpacked and parts == 2) and weight.table is None else 64
    tile = (
        _FEWEST_ROWS
        if x.dtype == torch.float32
        else min(max(triton.next_power_of_2(rows), _FEWEST_ROWS), most)
    )
    if unpacked:  # they may pass through shared memory a second time
        room -= parts * TILE * (weight.format.group_size or BLOCK) * x.element_size()
    budget = min(room, _DECODING_BYTES) if tile == _FEWEST_ROWS else room
    buffers = budget // (weight.values[0, 0].nbytes + tile * BLOCK * x.element_size())
    return tile, min(max(buffers + (not large), 1), _MOST_STAGES)  # before Hopper, one stage needs no buffer


def linear(x: Tensor, weight: Weight, out: Tensor, count: Tensor, activation: Activation = "none") -> None:
    tile, stages = _tiling(x, weight, len(out))
    launch(
        _linear,
        (triton.cdiv(len(out), tile), len(weight.values)),  # programs that share weights run together
        *(x, out, weight.values, weight.scales, weight.table, weight.bias, count),
        *(weight.channels, weight.columns),
        ROWS=tile,
        TILE=TILE,
        BLOCK=BLOCK,
        **format_constants(weight.format),
        PARTS=weight.values.shape[2],
        ACTIVATION=activation,
        num_warps=4,
        num_stages=stages,
    )
