"""How a matrix lies in memory.

It is cut into blocks of TILE channels by BLOCK columns, padded with zeros. The blocks of one tile
of channels follow each other, so that a program reads one unbroken range.

A kernel reads a block in slices of columns, and a weight's `values` are [tiles, blocks, parts, TILE, slice].
An unquantised block is one slice. In a quantised one, an int16 holds one column's code of each slice, so that
a 32-bit register holds neighbouring columns, which are unpacked as a pair. Its `scales` are int32 words,
[tiles, blocks, parts, words, TILE]. A channel's words hold each of the format's planes for the block,
starting on a new word.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from specfast.backends.base import QuantizedSource, Source, Weight
from specfast.backends.formats import WeightFormat
from specfast.backends.quantize import quantize

TILE = 64
BLOCK = 128
_FLOAT_BLOCK = 64  # An unquantised block is narrower, so that wide tiles can have several in flight.
_SLAB = 1 << 23  # This many numbers are read from a checkpoint at a time.


@dataclass(frozen=True)
class Layout:
    """What a kernel knows of a format when it is compiled."""

    block: int  # This and the next two count columns.
    slice: int
    group: int = 0
    bits: int = 0
    scheme: str = "none"
    scale: str = "none"  # The name of the scales' type
    scale_words: int = 0  # A channel has this many words for its scales in a block,
    words: int = 0  # and this many for all planes.
    tile: int = TILE


@cache
def layout_of(format: WeightFormat) -> Layout:
    if not format.group_size:
        return Layout(_FLOAT_BLOCK, _FLOAT_BLOCK)
    words = [-(-(BLOCK // span * kind.itemsize) // 4) for kind, span in format.planes]
    scale = str(format.dtype).removeprefix("torch.")
    columns = BLOCK * format.bits // 16
    return Layout(BLOCK, columns, format.group_size, format.bits, format.scheme, scale, words[0], sum(words))


def _held_as(format: WeightFormat, dtype: torch.dtype) -> torch.dtype:
    """Returns the type of a weight's `values`, given that of the activations.

    Tensor cores take two operands of one type, so only float32 activations leave the choice.
    """
    if format.group_size:
        return torch.int16
    return format.dtype if dtype == torch.float32 else dtype


def packed_bytes(channels: int, columns: int, format: WeightFormat, dtype: torch.dtype) -> int:
    layout = layout_of(format)
    row = layout.slice * _held_as(format, dtype).itemsize + 4 * layout.words
    return -(-channels // TILE) * -(-columns // layout.block) * TILE * row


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
    layout = layout_of(format)
    blocks = -(-channels // TILE), -(-columns // layout.block), len(parts)
    values = torch.empty(*blocks, TILE, layout.slice, dtype=_held_as(format, dtype), device=device)
    words = None
    if format.group_size:
        words = torch.empty(*blocks, layout.words, TILE, dtype=torch.int32, device=device)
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
    slices = codes.int().view(len(codes), -1, 16 // format.bits, layout_of(format).slice).unbind(2)
    data = reduce(torch.bitwise_or, (each << format.bits * index for index, each in enumerate(slices)))
    return data.to(torch.int16), torch.cat(words, dim=-1)
