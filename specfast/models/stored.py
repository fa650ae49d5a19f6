"""Weights that are still on disk, and the reader that cuts one rank's weights out of a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from specfast.backends.base import Backend, Norm, Source, Weight
from specfast.backends.formats import FLOAT32, MAX_GROUP_SIZE, WeightFormat
from specfast.checkpoint.tensors import Layout, StackedTensor, StoredTensor

# A dataclass of weights is generic in its matrices and norms: first stored ones, and later packed ones.
M = TypeVar("M")
N = TypeVar("N")


@dataclass(eq=False)
class StoredMatrix:
    """A matrix that is still on disk, and the format that it will be packed in."""

    parts: Sequence[StackedTensor]
    format: WeightFormat
    bias: Sequence[Source] = ()  # There is one for each part, or none.
    dequantized: bool = False  # The checkpoint has quantised it, but its codes cannot be kept.
    rest: "StoredMatrix | None" = None  # This has further channels, which are stored in another way.
    share: float = 1  # The fraction of the matrix that a pass of one row reads.

    @classmethod
    def of(
        cls,
        parts: Sequence[StackedTensor],
        format: WeightFormat,
        bias: Sequence[StackedTensor] = (),
        exact: bool = False,
        experts: bool = False,
    ) -> "StoredMatrix":
        """Takes `format` for all that the checkpoint has not quantised, and keeps the codes of the rest.

        With `exact`, what is computed as it is read stays in float32, unless the format is a quantised one.
        The matrices of `experts` have one format, and their columns in order.
        """

        def without_codes(piece: StoredTensor) -> WeightFormat:
            if piece.held_as is None:
                return FLOAT32 if piece.quant_state else format
            if format.group_size:
                return format
            return FLOAT32 if exact else piece.held_as if piece.held_as.group_size else format

        pieces = [piece for part in parts for piece in part.parts]
        layouts = [piece.layout or Layout(without_codes(piece)) for piece in pieces]
        quantized = any(piece.quant_state for piece in pieces)
        alike = next((i for i, layout in enumerate(layouts) if not layout.matches(layouts[0])), len(pieces))
        if alike == len(pieces) and not (experts and layouts[0].order is not None):
            return cls(parts, layouts[0].format, bias, quantized and not layouts[0].format.imported)
        if len(parts) == 2 or experts:  # A gate and its up projection run as one, so they need one format.
            widest = max(map(without_codes, pieces), key=lambda candidate: candidate.bits)
            return cls(parts, widest, bias, quantized)

        def matrix_of(some: slice) -> StoredMatrix:
            biases = [StackedTensor(*part.parts[some]) for part in bias]
            return cls.of([StackedTensor(*pieces[some])], format, biases, exact)

        return replace(matrix_of(slice(alike)), rest=matrix_of(slice(alike, None)))

    @property
    def pieces(self) -> list["StoredMatrix"]:
        return [self, *(self.rest.pieces if self.rest else ())]

    def size(self, backend: Backend) -> int:
        channels, columns = self.parts[0].shape
        if self.format.imported and (order := self.parts[0].order) is not None:
            columns = len(order)
        part_bytes = backend.weight_bytes(channels, columns, self.format)
        return len(self.parts) * part_bytes + (self.rest.size(backend) if self.rest else 0)

    def pack(self, backend: Backend, importance: Tensor | None = None) -> Weight:
        bias = torch.stack([part[:] for part in self.bias]) if self.bias else None
        weight = backend.pack(self.parts, self.format, bias, importance)
        return replace(weight, rest=self.rest.pack(backend, importance)) if self.rest else weight


@dataclass(eq=False)
class StoredArray:
    """A small tensor that is still on disk. It is loaded in float32, reshaped and then adjusted."""

    source: Source
    shape: tuple[int, ...] = (-1,)
    adjust: Callable[[Tensor], Tensor] = lambda values: values

    def load(self, backend: Backend) -> Tensor:
        values = self.source[:].to(backend.device, torch.float32, copy=True)
        return self.adjust(values.view(self.shape)).contiguous()


@dataclass(eq=False)
class StoredNorm:
    gain: StoredArray
    eps: float
    bias: StoredArray | None = None

    def load(self, backend: Backend) -> Norm:
        return Norm(self.gain.load(backend), self.eps, self.bias.load(backend) if self.bias else None)


@dataclass(frozen=True)
class Rank:
    """One of `count` ranks that divide each layer among them. The default is a model on one rank."""

    index: int = 0
    count: int = 1

    def heads(self, total: int) -> range:
        return range(self.index * total // self.count, (self.index + 1) * total // self.count)

    def channels(self, total: int) -> range:
        """Returns the rank's channels, which are cut between quantisation groups if there are enough."""
        unit = MAX_GROUP_SIZE if total >= MAX_GROUP_SIZE * self.count else 1
        units = self.heads(total // unit)
        return range(units.start * unit, total if self.index + 1 == self.count else units.stop * unit)


@dataclass(frozen=True)
class WeightReader:
    """Fuses and slices a checkpoint's tensors into one rank's matrices, without reading their values."""

    tensors: Mapping[str, StoredTensor]
    format: WeightFormat
    rank: Rank = Rank()
    exact: bool = False  # This is as in `StoredMatrix.of`.
    prefix: str = ""  # This is put before every name.

    def under(self, name: str) -> "WeightReader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> StoredTensor:
        return self.tensors[self.prefix + name]

    def get(self, name: str) -> StoredTensor | None:
        return self.tensors.get(self.prefix + name)

    def matrix(self, tensor: StoredTensor, format: WeightFormat | None = None) -> StoredMatrix:
        return StoredMatrix.of([StackedTensor(tensor)], format or self.format, exact=self.exact)

    def column_parallel(self, *parts: Sequence[tuple[str, range]]) -> StoredMatrix:
        """Returns a matrix whose parts each stack the given output channels of the named projections."""

        def stacked(suffix: str) -> list[StackedTensor]:
            return [
                StackedTensor(*(self[f"{name}.{suffix}"].cut(0, rows) for name, rows in part))
                for part in parts
            ]

        first_name, _ = parts[0][0]
        bias = stacked("bias") if self.get(f"{first_name}.bias") else ()
        return StoredMatrix.of(stacked("weight"), self.format, bias, self.exact)

    def row_parallel(self, name: str, inputs: range) -> StoredMatrix:
        """Returns a projection's share for some of its inputs. Only rank 0 adds the bias."""
        bias = self.get(f"{name}.bias") if self.rank.index == 0 else None
        part = StackedTensor(self[f"{name}.weight"].cut(1, inputs))
        return StoredMatrix.of([part], self.format, [StackedTensor(bias)] if bias else (), self.exact)


def head_channels(heads: range, head_dim: int, offset: int = 0) -> range:
    """Returns the channels of some heads, where head 0 starts at channel `offset`."""
    return range(offset + heads.start * head_dim, offset + heads.stop * head_dim)
