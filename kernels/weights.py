"""How a matrix lies in memory, and how a kernel reads it.

It is cut into blocks of TILE channels by BLOCK columns, padded with zeros. The blocks of one tile
of channels follow each other, so that a program reads one unbroken range.

A weight's `values` are [tiles, blocks, parts, TILE, GROUP]. An unquantised block is one group. In a
quantised one, an element holds one column's code of each group, so that a 32-bit register holds
neighbouring columns, which are unpacked as a pair. Its `scales` are int32 words, [tiles, blocks, parts,
words, TILE]. A channel's words hold each of the format's planes for the block, starting on a new word.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, cast

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import QuantizedSource, Source, Weight
from specfast.backends.formats import WeightFormat
from specfast.backends.quantize import quantize
from specfast.kernels.common import INTERPRETED, narrow

TILE = 64
BLOCK = 128
_FLOAT_BLOCK = 64  # An unquantised block is narrower, so that wide tiles can have several in flight.
_SLAB = 1 << 23  # This many numbers are read from a checkpoint at a time.

# These turn two codes into two weights in bfloat16, with the values of the formula in `unpack`. Up to seven
# bits become the mantissa of 128, and the subtractions after that are exact. Ampere has only the fma.
_ONE = "0x3F803F80"
_MINUS_128 = "0xC300C300"
_MINUS_0 = "0x80008000"
PAIRED_INT4 = (
    f"{{ .reg .b32 w, one, offset, zero; mov.b32 one, {_ONE}; mov.b32 offset, {_MINUS_128};"
    f" mov.b32 zero, {_MINUS_0}; shr.b32 w, $1, SHIFT; lop3.b32 w, w, 0x000F000F, 0x43004300, 0xEA;"
    " fma.rn.bf16x2 w, w, one, offset; fma.rn.bf16x2 w, w, one, $3; fma.rn.bf16x2 $0, w, $2, zero; }"
)
PAIRED_INT8 = (
    f"{{ .reg .b32 w, one, offset, zero; mov.b32 one, {_ONE}; mov.b32 zero, {_MINUS_0};"
    " shr.b32 w, $1, SHIFT; lop3.b32 offset, w, 0x00800080, 0xC380C380, 0x6A;"
    " lop3.b32 w, w, 0x007F007F, 0x43004300, 0xEA; fma.rn.bf16x2 w, w, one, offset;"
    " fma.rn.bf16x2 $0, w, $2, zero; }"
)


@triton.constexpr_function
def _paired(bits: int, group: int) -> str:
    return (PAIRED_INT4 if bits == 4 else PAIRED_INT8).replace("SHIFT", str(bits * group))


def block_of(format: WeightFormat) -> int:
    return BLOCK if format.group_size else _FLOAT_BLOCK


def format_constants(format: WeightFormat) -> dict[str, Any]:
    """Returns the compile-time constants with which a kernel passes a format on to `unpack`."""
    return {
        "TILE": TILE,
        "BLOCK": block_of(format),
        "BITS": format.bits,
        "GROUP": format.group_size or _FLOAT_BLOCK,
        "SCHEME": format.scheme,
        "SCALE": str(format.dtype).removeprefix("torch."),
    }


def _held_as(format: WeightFormat, dtype: torch.dtype) -> torch.dtype:
    """Returns the type of a weight's `values`, given that of the activations.

    Tensor cores take two operands of one type, so only float32 activations leave the choice.
    """
    if format.group_size:
        return {8: torch.uint8, 16: torch.int16, 32: torch.int32}[BLOCK // format.group_size * format.bits]
    return format.dtype if dtype == torch.float32 else dtype


def _row(format: WeightFormat) -> int:
    """Returns the number of elements that hold one channel of a block."""
    return format.group_size or _FLOAT_BLOCK


def _words(format: WeightFormat) -> int:
    """Returns the number of words that hold one channel's planes in a block."""
    return sum(-(-(BLOCK // span * kind.itemsize) // 4) for kind, span in format.planes)


def packed_bytes(channels: int, columns: int, format: WeightFormat, dtype: torch.dtype) -> int:
    row = _row(format) * _held_as(format, dtype).itemsize
    return -(-channels // TILE) * -(-columns // block_of(format)) * TILE * (row + 4 * _words(format))


def pack(
    parts: Sequence[Source],
    format: WeightFormat,
    bias: Tensor | None = None,
    importance: Tensor | None = None,
    *,
    dtype: torch.dtype,
    device: torch.device,
    fill: bool = True,
) -> Weight:
    """Lays a matrix out in blocks, for activations of type `dtype`. Without `fill`, no row of it is read."""
    (channels, columns) = parts[0].shape
    source = cast(QuantizedSource, parts[0])
    table, order = (
        tensor if tensor is None else tensor.to(device)
        for tensor in ((source.table, source.order) if format.imported else (None, None))
    )
    columns = columns if order is None else len(order)
    blocks = -(-channels // TILE), -(-columns // block_of(format)), len(parts)
    values = torch.empty(*blocks, TILE, _row(format), dtype=_held_as(format, dtype), device=device)
    words = None
    if format.group_size:
        words = torch.empty(*blocks, _words(format), TILE, dtype=torch.int32, device=device)
    if importance is not None:
        importance = F.pad(importance, (0, -columns % BLOCK), value=1)
    slab = _SLAB // (columns * TILE) + 1
    for index, part in enumerate(parts if fill else ()):
        for first in range(0, len(values), slab):
            taken = slice(first * TILE, (first + slab) * TILE)
            if words is None:
                rows = _padded(part[taken].to(device), _FLOAT_BLOCK).to(format.dtype)
            else:
                rows, grids = _encode(*_codes(part, taken, format, importance, device), format)
                words[first : first + slab, :, index] = _blocks(grids, blocks[1]).mT
            values[first : first + slab, :, index] = _blocks(rows, blocks[1])
    bias = None if bias is None else bias.to(device, torch.float32).contiguous()
    factors = None
    if format.factored:
        factors = torch.stack([cast(Tensor, cast(QuantizedSource, part).factors) for part in parts])
        factors = factors.to(device, torch.float32)
    return Weight(
        format, channels, columns, len(parts) == 2, values, bias, words, table, order, factors=factors
    )


def _padded(rows: Tensor, width: int) -> Tensor:
    return F.pad(rows, (0, -rows.shape[1] % width, 0, -len(rows) % TILE))


def _blocks(rows: Tensor, blocks: int) -> Tensor:
    return rows.reshape(len(rows) // TILE, TILE, blocks, -1).transpose(1, 2)


def _held(plane: Tensor) -> Tensor:
    """Views FP8 as bytes, which every op of PyTorch takes."""
    return plane.view(torch.uint8) if plane.dtype == torch.float8_e4m3fn else plane


def _codes(
    part: Source, rows: slice, format: WeightFormat, importance: Tensor | None, device: torch.device
) -> tuple[Tensor, list[Tensor]]:
    """Returns some rows' codes and planes, padded to whole blocks."""
    if format.imported:
        codes, planes = cast(QuantizedSource, part).codes(rows)
        pairs = zip(planes, format.planes, strict=True)
        return _padded(codes.to(device), BLOCK), [
            _padded(_held(plane).to(device), BLOCK // span) for plane, (_, span) in pairs
        ]
    codes, scales, zeros = quantize(_padded(part[rows].to(device), BLOCK), format, importance)
    padded_planes = [
        scales.to(format.dtype),
        (zeros * 16).nan_to_num().to(torch.uint8),
    ]  # A NaN lives on in its group's scale.
    return codes.nan_to_num() + (128 if format.bits == 8 else 0), padded_planes[: len(format.planes)]


def _encode(codes: Tensor, planes: list[Tensor], format: WeightFormat) -> tuple[Tensor, Tensor]:
    """Returns each channel's elements and words."""
    words = []
    for plane, (kind, span) in zip(planes, format.planes, strict=True):
        entries = plane.reshape(len(codes), -1, BLOCK // span)
        words.append(
            F.pad(entries, (0, -entries.shape[2] % (4 // kind.itemsize))).contiguous().view(torch.int32)
        )
    groups = codes.int().view(len(codes), -1, BLOCK // format.group_size, format.group_size).unbind(2)
    data = reduce(torch.bitwise_or, (each << format.bits * index for index, each in enumerate(groups)))
    return data.to(_held_as(format, torch.float32)), torch.cat(words, dim=-1)


@triton.jit
def _above_2_to_23(small: tl.tensor) -> tl.tensor:
    """Returns 2²³ + a small integer, in float32. A real conversion has an eighth of the throughput."""
    return (small | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _e4m3(codes: tl.tensor) -> tl.tensor:
    """Returns FP8 codes' values over 256, which their bits make as float16. Ampere has no FP8 type."""
    return ((codes + (codes & 0x80)) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _scale(words: tl.tensor, group: tl.constexpr, TILE: tl.constexpr, SCALE: tl.constexpr) -> tl.tensor:
    """Loads one group's scale for each channel, as float32."""
    if SCALE == "float32":
        scale = tl.load(words + group * TILE).to(tl.float32, bitcast=True)
    elif SCALE == "uint8":
        exponent = (tl.load(words + group // 4 * TILE) >> (group % 4 * 8)) & 0xFF
        scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif SCALE == "float8_e4m3fn":
        scale = _e4m3((tl.load(words + group // 4 * TILE) >> (group % 4 * 8)) & 0xFF) * 256
    else:
        half = tl.load(words + group // 2 * TILE) >> (group % 2 * 16)
        if SCALE == "bfloat16":
            scale = (half << 16).to(tl.float32, bitcast=True)
        else:
            scale = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return scale


@triton.jit
def _byte(word: tl.tensor, group: tl.constexpr) -> tl.tensor:
    """Loads one group's byte for each channel, as float32."""
    return _above_2_to_23((tl.load(word) >> (8 * group)) & 0xFF) - 2.0**23


@triton.jit
def unpack(
    values: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    blocks: tl.tensor,
    within: tl.tensor,
    group: tl.constexpr,
    dtype: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCHEME: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:
    """Returns one group of columns, as [channels, GROUP]. A channel has a 64-bit block and a place."""
    stored = tl.load(values + (blocks * TILE + within)[:, None] * GROUP + tl.arange(0, GROUP)[None, :])
    if words is None:
        w = stored.to(dtype)
    else:
        SCALE_WORDS: tl.constexpr = (
            1
            if SCHEME == "nested"
            else BLOCK // GROUP // (1 if SCALE == "float32" else 4 if SCHEME == "float4" else 2)
        )
        MORE: tl.constexpr = (
            3
            if SCHEME == "nested"
            else SCALE_WORDS
            if SCHEME == "offset"
            else 1
            if SCHEME == "zero_point"
            else 0
        )
        scale_words = words + blocks * ((SCALE_WORDS + MORE) * TILE) + within
        second = scale_words + SCALE_WORDS * TILE
        if SCHEME == "nested":
            scale = (_scale(scale_words, group // 2, TILE, SCALE) * _byte(scale_words + 2 * TILE, group))[
                :, None
            ]
            offset = (_scale(second, group // 2, TILE, SCALE) * _byte(scale_words + 3 * TILE, group))[:, None]
        else:
            scale = _scale(scale_words, group, TILE, SCALE)[:, None]
        if SCHEME == "offset":
            offset = _scale(second, group, TILE, SCALE)[:, None]
        if SCHEME == "zero_point":
            zero = _byte(second, group)[:, None] * (2.0**BITS / 256)
        codes = (stored.to(tl.int32) >> (group * BITS)) & ((1 << BITS) - 1)
        if SCHEME == "table":
            # A load for each weight would be prefetched into shared memory, so the table is gathered from.
            entries = tl.broadcast_to(tl.load(table + tl.arange(0, 16))[None, :], codes.shape[0], 16)
            w = narrow(tl.gather(entries, codes, 1) * scale, dtype)
        elif SCHEME == "float8":
            w = narrow(_e4m3(codes) * (scale * 256), dtype)
        elif SCHEME == "float4":  # Its bits make the float16 of its value over 2¹⁴.
            half = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True)
            w = narrow(half.to(tl.float32) * 2.0**14 * scale, dtype)
        elif SCHEME == "offset" or SCHEME == "nested":
            w = narrow(tl.fma(_above_2_to_23(codes) - 2.0**23, scale, -offset), dtype)
        elif INTERPRETED or dtype != tl.bfloat16 or SCALE != "bfloat16":
            middle = zero if SCHEME == "zero_point" else 2.0 ** (BITS - 1)
            w = narrow((_above_2_to_23(codes) - 2.0**23 - middle) * scale, dtype)
        elif SCHEME == "zero_point":
            pair = [stored, scale.to(dtype), (-zero).to(dtype)]
            w = tl.inline_asm_elementwise(_paired(BITS, group), "=r,r,r,r", pair, tl.bfloat16, True, 2)
        else:
            w = tl.inline_asm_elementwise(
                _paired(BITS, group), "=r,r,r", [stored, scale.to(dtype)], tl.bfloat16, True, 2
            )
    return w
