"""Presents a matrix of codes whose columns share scales in groups of any size, in any order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specfast.backends.formats import E2M1, FLOAT8, INT8, MXFP4, NVFP4, Scheme, WeightFormat
from specfast.checkpoint.tensors import Index, Layout, StoredTensor
from specfast.errors import ModelError

Rows = Callable[[slice], Tensor]


def bytes_of(data: Tensor) -> Tensor:
    """Splits the last dimension into bytes. `contiguous` would leave a transposed column's strides."""
    return data.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def nibbles(data: Tensor) -> Tensor:
    """Splits the last dimension's bytes into their halves, the low one first."""
    pairs = (data if data.dtype == torch.uint8 else bytes_of(data)).numpy().astype(np.uint16, order="C")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return torch.from_numpy(pairs.view(np.uint8))


@lru_cache(maxsize=64)  # A model with experts has tens of thousands of matrices, in a few shapes.
def even_groups(length: int, size: int) -> np.ndarray:
    """Returns the group of each of `length` columns, where `size` neighbours make one."""
    return np.arange(length, dtype=np.int32) // size


def float8_codes(stored: Tensor, name: str) -> Tensor:
    """Returns the bytes of FP8 weights. The kernels would read those for NaN as 480."""
    codes = stored.view(torch.uint8)
    if (codes.numpy() & 0x7F).max() == 0x7F:
        raise ModelError(f"{name} holds a NaN; the checkpoint is damaged")
    return codes


class _Arrangement(NamedTuple):
    order: Tensor | None  # This is as in `Layout`.
    sources: Tensor  # Each of the format's groups has the number of the file's group that it is part of.


@lru_cache(maxsize=64)
def _arranged(group_of_each_column: bytes, size: int) -> _Arrangement:
    """Sorts the columns by their groups, and pads each group to a multiple of `size`.

    The groups are int32. They come as bytes, so that matrices with equal groups share the result.
    """
    groups = np.frombuffer(group_of_each_column, np.int32)
    numbers, counts = np.unique(groups, return_counts=True)
    padding = -counts % size
    room = counts + padding
    places = np.arange(len(groups)) + np.repeat(padding.cumsum() - padding, counts)
    order = np.full(room.sum(), -1, np.int32)
    order[places] = groups.argsort(kind="stable")
    in_order = np.array_equal(order[: len(groups)], np.arange(len(groups)))
    sources = torch.from_numpy(np.repeat(numbers, room // size)).long()
    return _Arrangement(None if in_order else torch.from_numpy(order), sources)


@dataclass(frozen=True, eq=False)
class GroupedState:
    bits: int
    scheme: Scheme
    groups: np.ndarray  # Each column has the number of its group.
    read_codes: Rows  # It gives a byte for each weight.
    read_scales: Rows  # This and the next give a number for each group.
    read_zeros: Rows | None = None
    read_factors: Rows | None = None  # Floats of 4 bits are NVFP4 with this, and MXFP4 without.
    scale_dtype: torch.dtype = torch.float32  # Integer codes keep their scales in the type of the file.
    _plans: dict[range, tuple[Layout, Tensor]] = field(default_factory=dict)

    def tensor(self, channels: int) -> StoredTensor:
        return StoredTensor.whole(
            self.values, "F32", (channels, len(self.groups)), quant_state=self, held_as=INT8
        )

    def values(self, index: Index) -> Tensor:
        rows, columns = index
        codes = self.read_codes(rows)[:, columns]
        groups = torch.from_numpy(self.groups[columns]).long()
        if self.scheme == "float4":
            return torch.tensor(E2M1)[codes.long()] * self._float4_scales(rows)[:, groups]
        if self.scheme == "float8":
            centred = codes.contiguous().view(torch.float8_e4m3fn).float()
        else:
            centred = codes.float() - (
                self.read_zeros(rows)[:, groups] if self.read_zeros else 2 ** (self.bits - 1)
            )
        return centred * self.read_scales(rows).float()[:, groups]

    def _float4_scales(self, rows: slice) -> Tensor:
        scales = self.read_scales(rows).float()
        return scales * self.read_factors(rows)[:, None] if self.read_factors else 2 ** (scales - 127)

    def _format(self, groups: bytes) -> WeightFormat:
        if self.scheme == "float4":
            return NVFP4 if self.read_factors else MXFP4
        if self.scheme == "float8":
            return FLOAT8
        wide, narrow = (size * len(_arranged(groups, size).sources) for size in (64, 32))
        size = 64 if wide - narrow < 64 else 32
        return WeightFormat(self.bits, self.scale_dtype, size, self.scheme, imported=True)

    def _plan(self, columns: range) -> tuple[Layout, Tensor]:
        """Returns the columns' layout, and the file's group behind each of the format's."""
        if columns not in self._plans:
            groups = self.groups[columns.start : columns.stop].astype(np.int32).tobytes()
            format = self._format(groups)
            order, sources = _arranged(groups, format.group_size)
            self._plans[columns] = Layout(format, None, order, self.read_factors), sources
        return self._plans[columns]

    def layout(self, columns: range) -> Layout:
        return self._plan(columns)[0]

    def codes(self, rows: slice, columns: slice) -> tuple[Tensor, list[Tensor]]:
        layout, groups = self._plan(range(columns.start, columns.stop))
        codes = self.read_codes(rows)[:, columns]
        if layout.order is not None:
            codes = torch.from_numpy(codes.numpy().take(layout.order.numpy(), axis=1))
        planes = [self.read_scales(rows).to(layout.format.dtype)]
        if self.read_zeros:
            planes.append(self.read_zeros(rows) << (8 - self.bits))
        return codes, [_columns(plane, groups) for plane in planes]


def _columns(plane: Tensor, chosen: Tensor) -> Tensor:
    """Picks columns with NumPy, which starts no threads but has neither bfloat16 nor FP8."""
    numbers = plane.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[plane.itemsize])
    return torch.from_numpy(numbers.numpy().take(chosen.numpy(), axis=1)).view(plane.dtype)
