"""How a matrix lies in memory, and how a kernel reads it.

It is cut into blocks of TILE channels by BLOCK columns, padded with zeros. The blocks of one tile
of channels follow each other, so that a program reads one unbroken range.

A weight's `values` are [tiles, blocks, parts, TILE, BLOCK], with half as many bytes for 4-bit codes.
Its `scales` are int32 words, [tiles, blocks, parts, words, TILE]. A channel's words hold the scales
of the block's groups, and then a byte for each group's zero point.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import QuantizedSource, Source, Weight
from specfast.backends.formats import WeightFormat
from specfast.backends.quantize import quantize
from specfast.kernels.common import narrow

TILE, BLOCK = 64, 128
_TILE, _BLOCK = tl.constexpr(TILE), tl.constexpr(BLOCK)
_SLAB = 1 << 23  # This many numbers are read from a checkpoint at a time.


def format_constants(format: WeightFormat) -> dict[str, Any]:
    """Returns the compile-time constants with which a kernel passes a format on to `unpack`."""
    return {
        "BITS": format.bits,
        "GROUP": format.group_size or BLOCK,
        "ZERO_POINT": format.zero_point,
        "SCALE": getattr(tl, str(format.dtype).removeprefix("torch.")),
    }


def _held_as(format: WeightFormat, dtype: torch.dtype) -> torch.dtype:
    """Returns the type of a weight's `values`, given that of the activations.

    Tensor cores take two operands of one type, so only float32 activations leave the choice.
    """
    if format.group_size:
        return torch.uint8
    return format.dtype if dtype == torch.float32 else dtype


def _row(format: WeightFormat) -> int:
    """Returns the number of elements that hold one channel of a block."""
    return BLOCK * min(format.bits, 8) // 8


def _words(format: WeightFormat) -> int:
    """Returns the number of words that hold one channel's scales and zero points in a block."""
    groups = BLOCK // format.group_size if format.group_size else 0
    return groups * (format.dtype.itemsize + format.zero_point) // 4


def packed_bytes(channels: int, columns: int, format: WeightFormat, dtype: torch.dtype) -> int:
    row = _row(format) * _held_as(format, dtype).itemsize
    return -(-channels // TILE) * -(-columns // BLOCK) * TILE * (row + 4 * _words(format))


def pack(
    parts: Sequence[Source],
    format: WeightFormat,
    bias: Tensor | None,
    importance: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Weight:
    """Lays a matrix out in blocks, for activations of type `dtype`."""
    channels, columns = parts[0].shape
    blocks = -(-channels // TILE), -(-columns // BLOCK), len(parts)
    values = torch.empty(*blocks, TILE, _row(format), dtype=_held_as(format, dtype), device=device)
    words = None
    if format.group_size:
        words = torch.empty(*blocks, _words(format), TILE, dtype=torch.int32, device=device)
    if importance is not None:
        importance = F.pad(importance, (0, -columns % BLOCK), value=1)
    slab = _SLAB // (columns * TILE) + 1
    for index, part in enumerate(parts):
        for first in range(0, len(values), slab):
            taken = slice(first * TILE, (first + slab) * TILE)
            if words is None:
                rows = _padded(part[taken].to(device), BLOCK).to(format.dtype)
            else:
                rows, grids = _encode(*_codes(part, taken, format, importance, device), format)
                words[first : first + slab, :, index] = _blocks(grids, blocks[1]).mT
            values[first : first + slab, :, index] = _blocks(rows, blocks[1])
    bias = None if bias is None else bias.to(device, torch.float32).contiguous()
    table = cast(QuantizedSource, parts[0]).table.to(device) if format.table else None
    return Weight(format, channels, columns, len(parts) == 2, values, bias, words, table)


def _padded(rows: Tensor, width: int) -> Tensor:
    return F.pad(rows, (0, -rows.shape[1] % width, 0, -len(rows) % TILE))


def _blocks(rows: Tensor, blocks: int) -> Tensor:
    return rows.reshape(len(rows) // TILE, TILE, blocks, -1).transpose(1, 2)


def _codes(
    part: Source, rows: slice, format: WeightFormat, importance: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns some rows' codes, as [channels, groups, group size], and their scales and zero points."""
    if not format.table:
        return quantize(_padded(part[rows].to(device), BLOCK), format, importance)
    pairs, scales = (each.to(device) for each in cast(QuantizedSource, part).codes(rows))
    pairs, scales = _padded(pairs, BLOCK // 2), _padded(scales, BLOCK // format.group_size)
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(*scales.shape, -1)
    return codes, scales, torch.zeros_like(scales)


def _encode(codes: Tensor, scales: Tensor, zeros: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    """Returns each channel's bytes and words. Two neighbouring groups of 4-bit codes share their bytes."""
    codes = codes.nan_to_num()  # A NaN lives on in its group's scale.
    shape = len(codes), -1, BLOCK // format.group_size
    words = [scales.to(format.dtype).view(shape).view(torch.int32)]
    if format.zero_point:
        words.append((zeros * 16).nan_to_num().to(torch.uint8).view(shape).view(torch.int32))
    data = codes + 128 if format.bits == 8 else codes[:, 0::2] + 16 * codes[:, 1::2]
    return data.to(torch.uint8), torch.cat(words, dim=-1)


@triton.jit
def _above_2_to_23(small: tl.tensor) -> tl.tensor:
    """Returns 2²³ + a small integer, in float32. A real conversion has an eighth of the throughput."""
    return (small | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _scale(words: tl.tensor, group: tl.constexpr, SCALE: tl.constexpr) -> tl.tensor:
    """Loads one group's scale for each channel, as float32."""
    if tl.float32 == SCALE:
        scale = tl.load(words + group * _TILE).to(tl.float32, bitcast=True)
    else:
        half = tl.load(words + group // 2 * _TILE) >> (group % 2 * 16)
        if tl.bfloat16 == SCALE:
            scale = (half << 16).to(tl.float32, bitcast=True)
        else:
            scale = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return scale


@triton.jit
def unpack(
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
    group: tl.constexpr,
    dtype: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:
    """Returns one group of a block's columns, as [channels, GROUP]. The block's index is 64-bit."""
    ROW: tl.constexpr = _BLOCK // 2 if BITS == 4 else _BLOCK
    at = channels[:, None] * ROW + (group // 2 if BITS == 4 else group) * GROUP + tl.arange(0, GROUP)[None, :]
    stored = tl.load(values + block * (_TILE * ROW) + at)
    if words is None:
        w = stored.to(dtype)
    else:
        SCALE_WORDS: tl.constexpr = _BLOCK // GROUP // (1 if tl.float32 == SCALE else 2)
        own = words + block * ((SCALE_WORDS + (1 if ZERO_POINT else 0)) * _TILE) + channels
        codes = stored.to(tl.int32)
        scale = _scale(own, group, SCALE)
        if table is not None:
            # A load for each weight would be prefetched into shared memory, so the table is gathered from.
            entries = tl.broadcast_to(tl.load(table + tl.arange(0, 16))[None, :], codes.shape[0], 16)
            steps = tl.gather(entries, (codes >> (group % 2 * 4)) & 15, 1)
        elif ZERO_POINT:
            sixteenths = (codes << (4 - group % 2 * 4)) & 0xF0
            zero = (tl.load(own + SCALE_WORDS * _TILE) >> (8 * group)) & 0xFF
            steps = _above_2_to_23(sixteenths) - _above_2_to_23(zero)[:, None]
            scale *= 1 / 16
        else:
            steps = _above_2_to_23(codes) - (2.0**23 + 128)
        w = narrow(steps * scale[:, None], dtype)
    return w
