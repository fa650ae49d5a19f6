"""How a matrix lies in memory, and how a kernel reads it.

It is cut into blocks of TILE channels by BLOCK columns, padded with zeros. The blocks of one tile
of channels follow each other, so that a program reads one unbroken range.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import FLOATS, TABLE_GROUP, Coded, Format, Source
from specfast.backends.quantize import GROUPS, quantize
from specfast.kernels.common import narrow

TILE, BLOCK = 64, 128
_TILE, _BLOCK = tl.constexpr(TILE), tl.constexpr(BLOCK)
_SLAB = 1 << 23  # numbers read from a checkpoint at a time
# For each channel of a block: pairs of bfloat16 scales, then four zero points; or two float32 scales.
_WORDS = {"int8": 1, "int4": 3, "table4": 2}


@dataclass(frozen=True)
class Packed:
    format: Format
    channels: int
    columns: int
    values: Tensor  # [tiles, blocks, parts, TILE, BLOCK]; half as many bytes in 4 bits
    words: Tensor | None  # int32 [tiles, blocks, parts, words, TILE]
    bias: Tensor | None  # float32 [parts, channels]
    table: Tensor | None

    @property
    def group(self) -> int:
        """The columns that `unpack` gives at a time."""
        return {**GROUPS, "table4": TABLE_GROUP}.get(self.format, BLOCK)


def _held_as(format: Format, dtype: torch.dtype) -> torch.dtype:
    """Tensor cores take two operands of one type, so only float32 activations leave the choice."""
    if format in FLOATS:
        return FLOATS[format] if dtype == torch.float32 else dtype
    return torch.uint8


def _row(format: Format) -> int:
    """The elements that hold one channel of a block."""
    return BLOCK // 2 if format in ("int4", "table4") else BLOCK


def packed_bytes(channels: int, columns: int, format: Format, dtype: torch.dtype) -> int:
    row = _row(format) * _held_as(format, dtype).itemsize
    return -(-channels // TILE) * -(-columns // BLOCK) * TILE * (row + 4 * _WORDS.get(format, 0))


def pack(
    parts: Sequence[Source],
    format: Format,
    bias: Tensor | None,
    importance: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Packed:
    """`dtype` is that of the activations."""
    channels, columns = parts[0].shape
    blocks = -(-channels // TILE), -(-columns // BLOCK), len(parts)
    values = torch.empty(*blocks, TILE, _row(format), dtype=_held_as(format, dtype), device=device)
    words = None
    if format in _WORDS:
        words = torch.empty(*blocks, _WORDS[format], TILE, dtype=torch.int32, device=device)
    if importance is not None:
        importance = F.pad(importance, (0, -columns % BLOCK), value=1)
    slab = _SLAB // (columns * TILE) + 1
    for index, part in enumerate(parts):
        for first in range(0, len(values), slab):
            taken = slice(first * TILE, (first + slab) * TILE)
            if format == "table4":
                rows, grids = _regroup(*(each.to(device) for each in cast(Coded, part).codes(taken)))
            elif format in GROUPS:
                rows, grids = _encode(_padded(part[taken].to(device), BLOCK), format, importance)
            else:
                rows = _padded(part[taken].to(device), BLOCK).to(FLOATS[format])
            if words is not None:
                words[first : first + slab, :, index] = _blocks(grids, blocks[1]).mT
            values[first : first + slab, :, index] = _blocks(rows, blocks[1])
    bias = None if bias is None else bias.to(device, torch.float32).contiguous()
    table = cast(Coded, parts[0]).table.to(device) if format == "table4" else None
    return Packed(format, channels, columns, values, words, bias, table)


def _padded(rows: Tensor, width: int) -> Tensor:
    return F.pad(rows, (0, -rows.shape[1] % width, 0, -len(rows) % TILE))


def _blocks(rows: Tensor, blocks: int) -> Tensor:
    return rows.reshape(len(rows) // TILE, TILE, blocks, -1).transpose(1, 2)


def _encode(rows: Tensor, format: Format, importance: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each channel's bytes and words. An int4 byte has a code from each of two neighbouring groups."""
    codes, scale, zero = quantize(rows, format, importance)
    codes = codes.nan_to_num()  # a NaN lives on in its group's scale
    scales = scale.bfloat16().view(len(rows), -1, BLOCK // GROUPS[format]).view(torch.int32)
    if format == "int8":
        return (codes + 128).to(torch.uint8), scales
    zeros = (zero * 16).nan_to_num().to(torch.uint8).view(len(rows), -1, 4).view(torch.int32)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), torch.cat([scales, zeros], dim=-1)


def _regroup(pairs: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The same for table4."""
    pairs = _padded(pairs, BLOCK // 2)
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(len(pairs), -1, TABLE_GROUP)
    return codes[:, 0::2] + 16 * codes[:, 1::2], _padded(scales, BLOCK // TABLE_GROUP).view(torch.int32)


@triton.jit
def _above_2_to_23(small: tl.tensor) -> tl.tensor:
    """2²³ + a small integer, in float32. A real conversion has an eighth of the throughput."""
    return (small | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def unpack(
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
    group: tl.constexpr,
    GROUP: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[channels, GROUP]: one group of the columns of a block, whose index is 64-bit."""
    columns = tl.arange(0, GROUP)[None, :]
    if words is None:
        at = channels[:, None] * _BLOCK + group * GROUP + columns
        w = tl.load(values + block * (_TILE * _BLOCK) + at).to(dtype)
    elif table is not None:
        pairs = tl.load(values + block * (_TILE * _BLOCK // 2) + channels[:, None] * (_BLOCK // 2) + columns)
        scale = tl.load(words + (block * 2 + group) * _TILE + channels).to(tl.float32, bitcast=True)
        # Not a load for each weight, which the compiler would prefetch into shared memory.
        entries = tl.broadcast_to(tl.load(table + tl.arange(0, 16))[None, :], pairs.shape[0], 16)
        w = narrow(tl.gather(entries, (pairs.to(tl.int32) >> (4 * group)) & 15, 1) * scale[:, None], dtype)
    else:
        if GROUP == 64:
            grids = words + block * _TILE + channels
            at = channels[:, None] * _BLOCK + group * GROUP + columns
            codes = tl.load(values + block * (_TILE * _BLOCK) + at).to(tl.int32)
            steps = _above_2_to_23(codes) - (2.0**23 + 128)
        else:
            grids = words + block * (3 * _TILE) + channels
            at = channels[:, None] * (_BLOCK // 2) + group // 2 * GROUP + columns
            pairs = tl.load(values + block * (_TILE * _BLOCK // 2) + at).to(tl.int32)
            sixteenths = (pairs << (4 - group % 2 * 4)) & 0xF0
            zero = (tl.load(grids + 2 * _TILE) >> (8 * group)) & 0xFF
            steps = _above_2_to_23(sixteenths) - _above_2_to_23(zero)[:, None]
        scale = (tl.load(grids + group // 2 * _TILE) >> (group % 2 * 16) << 16).to(tl.float32, bitcast=True)
        w = narrow(steps * (scale * (1.0 if GROUP == 64 else 1 / 16))[:, None], dtype)
    return w
