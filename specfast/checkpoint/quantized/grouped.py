"""Presents a matrix of codes whose columns share scales in groups of any size, in any order."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from specfast.backends.formats import FLOAT8, INT8, Scheme, WeightFormat
from specfast.checkpoint.tensors import Index, Layout, StoredTensor

Rows = Callable[[slice], Tensor]


def bytes_of(data: Tensor) -> Tensor:
    """Splits the last dimension into bytes. `contiguous` would leave a transposed column's strides."""
    return data.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def nibbles(data: Tensor) -> Tensor:
    """Splits the last dimension's bytes into their halves, the low one first."""
    pairs = bytes_of(data).numpy().astype(np.uint16)
    return torch.from_numpy(((pairs | pairs << 4) & 0x0F0F).view(np.uint8))


@dataclass(frozen=True, eq=False)
class GroupedState:
    bits: int
    scheme: Scheme
    half: bool  # The scales are float16.
    groups: np.ndarray  # Each column has the number of its group.
    read_codes: Rows  # It gives a byte for each weight.
    read_scales: Rows  # This and the next give a number for each group.
    read_zeros: Rows | None = None
    _plans: dict[range, tuple[Layout, Tensor]] = field(default_factory=dict)

    def tensor(self, channels: int) -> StoredTensor:
        return StoredTensor.whole(
            self.values, "F32", (channels, len(self.groups)), quant_state=self, held_as=INT8
        )

    def values(self, index: Index) -> Tensor:
        rows, columns = index
        codes = self.read_codes(rows)[:, columns]
        groups = torch.from_numpy(self.groups[columns]).long()
        if self.scheme == "float8":
            centred = codes.contiguous().view(torch.float8_e4m3fn).float()
        else:
            centred = codes.float() - (
                self.read_zeros(rows)[:, groups] if self.read_zeros else 2 ** (self.bits - 1)
            )
        return centred * self.read_scales(rows).float()[:, groups]

    def _plan(self, columns: range) -> tuple[Layout, Tensor]:
        """Returns the columns' layout, and the file's group behind each of the format's.

        The columns are sorted by their groups, and each of those is padded to whole groups of the format.
        """
        if columns not in self._plans:
            groups = self.groups[columns.start : columns.stop]
            numbers, counts = np.unique(groups, return_counts=True)
            padded = {size: -(-counts // size) * size for size in (32, 64)}
            wide_wastes_little = padded[64].sum() - padded[32].sum() < 64
            size = 64 if wide_wastes_little or self.scheme == "float8" else 32
            room = padded[size]
            order = np.full(room.sum(), -1, np.int32)
            shifts = (room - counts).cumsum() - (room - counts)
            order[np.repeat(shifts, counts) + np.arange(len(groups))] = groups.argsort(kind="stable")
            in_order = np.array_equal(order[: len(groups)], np.arange(len(groups)))
            format = WeightFormat(
                self.bits, torch.float16 if self.half else torch.float32, size, self.scheme, imported=True
            )
            layout = Layout(
                FLOAT8 if self.scheme == "float8" else format,
                order=None if in_order else torch.from_numpy(order),
            )
            self._plans[columns] = layout, torch.from_numpy(np.repeat(numbers, room // size)).long()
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
        return codes, [torch.from_numpy(plane.numpy().take(groups.numpy(), axis=1)) for plane in planes]
