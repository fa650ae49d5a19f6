"""Lays a checkpoint's own codes out in the blocks that csrc/ops.h describes."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from specfast._native import BLOCK, TILE, block_bytes
from specfast.backends.base import QuantizedSource, Weight
from specfast.backends.formats import WeightFormat


def held_format(format: WeightFormat) -> WeightFormat:
    """Widens a checkpoint's bfloat16 scales, since the kernels read only float16 and float32 ones."""
    if format.imported and format.dtype == torch.bfloat16:
        return replace(format, dtype=torch.float32)
    return format


def import_rows(weight: Weight, part: int, source: QuantizedSource, rows: slice) -> None:
    """Fills the blocks of some channels in one of the weight's parts. `rows` are whole tiles."""
    format = weight.format
    codes, planes = source.codes(rows)
    planes = [plane.to(kind) for plane, (kind, _) in zip(planes, format.planes, strict=True)]
    shape = -(-weight.channels // TILE), 2 if weight.gated else 1, -1, block_bytes(format)
    out = weight.values.numpy().reshape(shape)[rows.start // TILE : rows.stop // TILE, part]
    tiles, blocks, _ = out.shape

    def whole(matrix: Tensor, span: int) -> np.ndarray:
        missing = tiles * TILE - len(matrix), blocks * BLOCK // span - matrix.shape[1]
        return (
            np.pad(matrix.numpy(), [(0, each) for each in missing])
            if any(missing)
            else matrix.contiguous().numpy()
        )

    if format.scheme == "float4":
        planes = [plane.view(torch.uint8) for plane in planes]  # NumPy has no E4M3.
    words = whole(codes, 1)
    if format.scheme == "float8":
        halves = words.reshape(len(words), blocks, 2, -1)
        words = halves[:, :, 0] | halves[:, :, 1].astype(np.uint16) << 8
    elif format.bits == 4:
        words = words.view(np.uint32)[:, ::2] | words.view(np.uint32)[:, 1::2] << 4
    else:
        words = words.view(np.uint32)
    sections = [words] + [whole(plane, span) for plane, (_, span) in zip(planes, format.planes, strict=True)]
    start = 0
    for section in sections:
        turned = section.reshape(tiles, TILE, blocks, -1).transpose(0, 2, 3, 1)
        stop = start + turned[0, 0].nbytes
        out[:, :, start:stop].view(section.dtype).reshape(turned.shape)[:] = turned
        start = stop
