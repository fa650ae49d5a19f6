"""Weights that are still on disk, and the reader that cuts one rank's weights out of a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from specfast.backends.base import Backend, Norm, Source, Weight
from specfast.backends.formats import BFLOAT16, FLOAT32, INT8, MAX_GROUP_SIZE, WeightFormat
from specfast.checkpoint.tensors import Layout, StackedTensor, StoredTensor

# A dataclass of weights is generic in its matrices and norms: first stored ones, and later packed ones.
M = TypeVar("M")
N = TypeVar("N")

Shapes = dict[str, tuple[int, ...]]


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
        # It moves last, since arithmetic on a dry run's meta device would import PyTorch's compiler.
        values = self.source[:].to(torch.float32, copy=True)
        return self.adjust(values.view(self.shape)).contiguous().to(backend.device)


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


class Projection(NamedTuple):
    """A checkpoint's linear layer. The weight is [channels, columns]."""

    weight: StoredTensor
    bias: StoredTensor | None


@dataclass(frozen=True)
class WeightReader:
    """Fuses and slices a checkpoint's tensors into one rank's matrices, without reading their values."""

    tensors: Mapping[str, StoredTensor]
    format: WeightFormat
    rank: Rank = Rank()
    exact: bool = False  # This is as in `StoredMatrix.of`.
    prefix: str = ""  # This is put before every name.
    asked: Shapes | None = None  # With this, the reader lists what it is asked for, and gives placeholders.

    def under(self, name: str) -> "WeightReader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        """Returns a whole tensor. A checkpoint is refused unless it has the tensor in this shape."""
        if self.asked is None:
            return self.tensors[self.prefix + name]
        self.asked[self.prefix + name] = shape
        return placeholder(shape)

    def projection(self, name: str, channels: int, columns: int, bias: bool = False) -> Projection:
        weight = self.tensor(f"{name}.weight", channels, columns)
        return Projection(weight, self.tensor(f"{name}.bias", channels) if bias else None)

    def matrix(self, tensor: StoredTensor, format: WeightFormat | None = None) -> StoredMatrix:
        return StoredMatrix.of([StackedTensor(tensor)], format or self.format, exact=self.exact)

    def column_parallel(self, *parts: Sequence[tuple[Projection, range]]) -> StoredMatrix:
        """Returns a matrix whose parts each stack the given output channels of some projections."""
        weights = [StackedTensor(*(weight.cut(0, rows) for (weight, _), rows in part)) for part in parts]
        biases = [[bias.cut(0, rows) for (_, bias), rows in part if bias] for part in parts]
        stacked_biases = [StackedTensor(*pieces) for pieces in biases if pieces]
        return StoredMatrix.of(weights, self.format, stacked_biases, self.exact)

    def row_parallel(self, projection: Projection, inputs: range) -> StoredMatrix:
        """Returns a projection's share for some of its inputs. Only rank 0 adds the bias."""
        bias = [StackedTensor(projection.bias)] if projection.bias and self.rank.index == 0 else []
        part = StackedTensor(projection.weight.cut(1, inputs))
        return StoredMatrix.of([part], self.format, bias, self.exact)


def shapes_read_by(read: Callable[[WeightReader], object]) -> Shapes:
    """Returns the tensors that a function asks its reader for, which are those that a checkpoint needs."""
    shapes = Shapes()
    read(WeightReader({}, BFLOAT16, asked=shapes))
    return shapes


class _NoCodes(NamedTuple):
    """The `QuantState` of a placeholder."""

    format: WeightFormat

    def layout(self, columns: range) -> Layout:
        return Layout(self.format)

    def codes(self, rows: slice, columns: slice) -> NoReturn:
        raise TypeError("a placeholder has no codes")


def placeholder(shape: Sequence[int], quantized: WeightFormat | None = None) -> StoredTensor:
    """Returns a tensor with no file behind it, for sizing a model before it is downloaded."""
    tensor = StoredTensor.whole(
        lambda index: torch.empty([part.stop - part.start for part in index]), "BF16", shape
    )
    return replace(tensor, quant_state=_NoCodes(quantized), held_as=INT8) if quantized else tensor


def head_channels(heads: range, head_dim: int, offset: int = 0) -> range:
    """Returns the channels of some heads, where head 0 starts at channel `offset`."""
    return range(offset + heads.start * head_dim, offset + heads.stop * head_dim)
