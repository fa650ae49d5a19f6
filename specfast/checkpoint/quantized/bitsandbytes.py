"""Reads matrices that bitsandbytes has stored in 4 bits, as nf4 or fp4.

The codes run over the flattened matrix, two to a byte. A weight is its code's entry in a table,
times its block's scale. The scales may in turn be bytes, with a table and scales of their own.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from specfast.backends.formats import TABLE4
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.quantized.grouped import nibbles
from specfast.checkpoint.tensors import Index, Layout, StoredTensor
from specfast.errors import ModelError, one_line
from specfast.settings import is_integer

_STATE = ".quant_state.bitsandbytes__"
_SIZES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}  # the codes' bytes may be labelled as any of these


def _nested(
    table: StoredTensor, scales: StoredTensor, block: int, offset: float, codes: Tensor, places: Tensor
) -> Tensor:
    """Decodes the scales at these places, where each `block` of them is bytes with a scale of its own."""
    return table[:][codes.long()] * scales[:][places // block] + offset


@dataclass(frozen=True)
class _QuantState:
    """Holds the tensors that together make one 4-bit matrix."""

    pairs: StoredTensor
    table: Tensor
    scales: StoredTensor
    block: int
    columns: int
    nesting: Callable[[Tensor, Tensor], Tensor] | None  # This decodes the scales, if they are bytes.

    def _bytes(self, start: int, stop: int) -> Tensor:
        size = _SIZES[self.pairs.dtype]
        found = self.pairs[start // size : -(-stop // size)].flatten().view(torch.uint8)
        return found[start % size :][: stop - start]

    def _scales_at(self, places: Tensor) -> Tensor:
        """Returns the scale at each of these ascending places in the flattened matrix."""
        blocks = places // self.block
        first = int(blocks[0])
        last = int(blocks[-1])
        scales = self.scales[first : last + 1][blocks - first]
        return self.nesting(scales, blocks) if self.nesting else scales

    def layout(self, columns: range) -> Layout | None:
        edges = self.columns, self.block, columns.start, columns.stop
        return None if any(edge % TABLE4.group_size for edge in edges) else Layout(TABLE4, self.table)

    def codes(self, rows: slice, columns: slice) -> tuple[Tensor, list[Tensor]]:
        width = self.columns
        pairs = self._bytes(rows.start * width // 2, rows.stop * width // 2).view(-1, width // 2)
        pairs = pairs[:: rows.step]
        starts = torch.arange(rows.start, rows.stop, rows.step or 1)[:, None] * width
        places = starts + torch.arange(columns.start, columns.stop, TABLE4.group_size)
        scales = self._scales_at(places.flatten()).view(places.shape)
        return nibbles((pairs >> 4) | (pairs << 4))[:, columns], [scales]

    def values(self, index: Index) -> Tensor:
        rows, columns = index
        start = rows.start * self.columns
        stop = rows.stop * self.columns
        pairs = self._bytes(start // 2, -(-stop // 2))
        codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten()[start % 2 :][: stop - start]
        values = self.table[codes.long()] * self._scales_at(torch.arange(start, stop))
        return values.view(-1, self.columns)[:, columns]


def merge_quant_states(model: str, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Returns the tensors with each 4-bit matrix and its companion tensors merged into one."""
    tensors = dict(tensors)
    for key in [key for key in tensors if _STATE in key]:
        name = key.partition(_STATE)[0]
        tensors[name] = _gather(model, name, _state(model, key, tensors.pop(key)), tensors)
    return tensors


def _state(model: str, key: str, stored: StoredTensor) -> Fields:
    try:
        return Fields(dict(json.loads(stored[:].numpy().tobytes())), f"{model}: {key}")
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"{model}: {key} is damaged ({one_line(error)})") from error


def _gather(model: str, name: str, state: Fields, tensors: dict[str, StoredTensor]) -> StoredTensor:
    def take(suffix: str, dtype: str | None, size: int) -> StoredTensor:
        """Removes a companion tensor and checks its size, which without a dtype counts bytes."""
        if name + suffix not in tensors:
            raise ModelError(f"{model} lacks the tensor {name + suffix}; the checkpoint is incomplete")
        found = tensors.pop(name + suffix)
        if dtype:
            fits = (found.dtype, found.shape) == (dtype, (size,))
        else:
            fits = found.shape[1:] == (1,) and found.shape[0] * _SIZES.get(found.dtype, 0) == size
        if not fits:
            kind = f"{found.dtype} {list(found.shape)}"
            raise ModelError(f"{model}: {name + suffix} is {kind}, which does not fit its quant_state")
        return found

    shape = state.get("shape")
    block = state.size("blocksize")
    nesting = None
    if not isinstance(shape, list) or len(shape) != 2 or not all(is_integer(n) and n > 0 for n in shape):
        raise state.refuse(f"its shape must be that of a matrix, not {shape!r}")
    if state.get("quant_type") not in ("nf4", "fp4"):
        raise state.refuse(f"the quant_type {state.get('quant_type')!r} is not supported, only nf4 and fp4")
    blocks = -(-math.prod(shape) // block)
    if state.get("nested_blocksize") is not None:
        outer = state.size("nested_blocksize")
        table = take(".nested_quant_map", "F32", 256)
        scales = take(".nested_absmax", "F32", -(-blocks // outer))
        nesting = partial(_nested, table, scales, outer, state.number("nested_offset", least=0))
    quant_state = _QuantState(
        take("", None, -(-math.prod(shape) // 2)),
        take(".quant_map", "F32", 16)[:].clone(),
        take(".absmax", "U8" if nesting else "F32", blocks),
        block,
        shape[1],
        nesting,
    )
    return StoredTensor.whole(quant_state.values, "F32", shape, quant_state=quant_state)
