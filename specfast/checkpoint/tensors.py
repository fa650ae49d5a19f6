"""Presents a checkpoint's tensors as views, which are read a part at a time."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from specfast.backends.formats import BFLOAT16, FLOAT16, FLOAT32, WeightFormat
from specfast.errors import ModelError, one_line

FORMATS = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
_OTHER_MODALITIES = re.compile(r"(model\.(language_model\.)*)?(vision_tower|multi_modal_projector|visual)\.")
# Some releases of transformers 5 save "language_model" several times in a row.
TEXT_MODEL = re.compile(r"^(language_model\.model|model(\.language_model)+)\.")

Index = tuple[slice, ...]
Entry = TypeVar("Entry")


@dataclass(frozen=True, eq=False)
class Layout:
    """Says how some columns of a matrix are held. The table and the order are as in `QuantizedSource`."""

    format: WeightFormat
    table: Tensor | None = None
    order: Tensor | None = None
    factors: Callable[[slice], Tensor] | None = None  # This gives those of some rows, in a factored format.

    def matches(self, other: "Layout") -> bool:
        pairs = (self.table, other.table), (self.order, other.order)
        return self.format == other.format and all(
            a is b or (a is not None and b is not None and a.equal(b)) for a, b in pairs
        )


class QuantState(Protocol):
    """Gives the codes of a matrix that the checkpoint has already quantised."""

    def layout(self, columns: range) -> Layout | None:
        """Returns how these columns keep their codes, or None if no format can hold them."""

    def codes(self, rows: slice, columns: slice) -> tuple[Tensor, Sequence[Tensor]]:
        """Returns a rectangle's codes and planes, as `QuantizedSource.codes` does. Rows may have a step."""


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor on disk, or a rectangle of one."""

    read: Callable[[Index], Tensor]
    dtype: str  # This is the name that safetensors has for it.
    spans: tuple[range, ...]  # There is one for each dimension of `shape`.
    transposed: bool = False
    quant_state: QuantState | None = None
    # A tensor that is computed as it is read, and keeps no codes, loses next to nothing in this format.
    held_as: WeightFormat | None = None
    # A stack whose matrices are quantised or computed gives them here. The argument is that of `unstack`.
    matrices: Callable[[bool], list["StoredTensor"]] | None = None

    @classmethod
    def whole(
        cls, read: Callable[[Index], Tensor], dtype: str, shape: Sequence[int], **fields: Any
    ) -> "StoredTensor":
        return cls(read, dtype, tuple(map(range, shape)), **fields)

    @classmethod
    def stack_of(cls, matrices: list["StoredTensor"]) -> "StoredTensor":
        """Stacks matrices that are known to be [channels, columns], so `unstack` never turns them."""
        return cls.stack((len(matrices), *matrices[0].shape), lambda _: matrices)

    @classmethod
    def stack(cls, shape: Sequence[int], matrices: Callable[[bool], list["StoredTensor"]]) -> "StoredTensor":
        """Returns a stack whose `unstack` is the function `matrices`."""

        def read(index: Index) -> Tensor:
            return torch.stack([matrix.read(index[1:]) for matrix in matrices(False)[index[0]]])

        return cls.whole(read, "F32", shape, matrices=matrices)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    def cut(self, dimension: int, part: range | slice) -> "StoredTensor":
        """The part may have a step. A quantised matrix keeps its codes unless its columns have one."""
        spans = list(self.spans)
        spans[dimension] = spans[dimension][part.start : part.stop : part.step]
        return replace(self, spans=tuple(spans))

    def unstack(self, transposed: bool = False) -> list["StoredTensor"]:
        """Returns the entries along the first dimension of a whole tensor.

        With `transposed`, the file has matrices of [columns, channels], and they are turned. A stack of
        4-bit floats is exempt, since its scales have already told which way it lies.
        """
        if self.matrices:
            return self.matrices(transposed)

        def read(entry: int, index: Index) -> Tensor:
            return self.read((slice(entry, entry + 1), *index))[0]

        entries = [replace(self, read=partial(read, entry), spans=self.spans[1:]) for entry in self.spans[0]]
        return [entry.transpose() for entry in entries] if transposed else entries

    def mapped(self, change: Callable[[Tensor], Tensor], shape: Sequence[int] = ()) -> "StoredTensor":
        """Returns a small tensor whose values are `change` of these, by default in the same shape."""
        shape = shape or self.shape
        return StoredTensor.whole(lambda index: change(self[:]).reshape(shape)[index], self.dtype, shape)

    def transpose(self) -> "StoredTensor":
        return replace(self, spans=self.spans[::-1], transposed=not self.transposed)

    def _index(self, rows: slice) -> Index:
        """Returns where these rows are in the file."""
        spans = self.spans[0][rows], *self.spans[1:]
        index = tuple(slice(span.start, span[-1] + 1 if span else span.start, span.step) for span in spans)
        return index[::-1] if self.transposed else index

    def __getitem__(self, rows: slice) -> Tensor:
        index = self._index(rows)
        rectangle = self.read(tuple(slice(part.start, part.stop) for part in index))
        values = rectangle[tuple(slice(None, None, part.step) for part in index)]
        return (values.T if self.transposed else values).contiguous()

    @property
    def layout(self) -> Layout | None:
        if not self.quant_state or self.spans[1].step != 1:
            return None
        return self.quant_state.layout(self.spans[1])

    @property
    def factors(self) -> Tensor | None:
        if not (layout := self.layout) or not layout.factors:
            return None
        return layout.factors(self._index(slice(None))[0])

    def codes(self, rows: slice) -> tuple[Tensor, Sequence[Tensor]]:
        assert self.quant_state
        return self.quant_state.codes(*self._index(rows))


class StackedTensor:
    """Presents several stored tensors as one, joined along their rows."""

    def __init__(self, *parts: StoredTensor) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(len(part.spans[0]) for part in parts)]
        self.shape = (self._starts[-1], *parts[0].shape[1:])

    def _pieces(self, rows: slice) -> Iterator[tuple[StoredTensor, slice]]:
        start, stop, _ = rows.indices(self.shape[0])
        for index in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
            first = self._starts[index]
            if self._starts[index + 1] > first:
                yield self.parts[index], slice(max(start - first, 0), stop - first)

    def __getitem__(self, rows: slice) -> Tensor:
        return _joined([part[some] for part, some in self._pieces(rows)])

    @property
    def table(self) -> Tensor | None:
        return layout.table if (layout := self.parts[0].layout) else None

    @property
    def order(self) -> Tensor | None:
        return layout.order if (layout := self.parts[0].layout) else None

    @property
    def factors(self) -> Tensor | None:
        if self.parts[0].factors is None:
            return None
        return _joined([cast(Tensor, part.factors) for part in self.parts]).contiguous()

    def codes(self, rows: slice) -> tuple[Tensor, Sequence[Tensor]]:
        codes, planes = zip(*(part.codes(some) for part, some in self._pieces(rows)), strict=True)
        return _joined(codes), [_joined(each) for each in zip(*planes, strict=True)]


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    if not pieces[0].is_cpu:
        return torch.cat(list(pieces))
    # The threads of torch.cat would go on spinning afterwards, on the cores that packing needs.
    dtype = reduce(torch.promote_types, (piece.dtype for piece in pieces))
    joined = np.concatenate([piece.to(dtype).contiguous().view(torch.uint8).numpy() for piece in pieces])
    return torch.from_numpy(joined).view(dtype)


def damaged(path: Path | str, cause: BaseException | str) -> ModelError:
    why = cause if isinstance(cause, str) else one_line(cause)
    return ModelError(f"{path} is truncated or damaged; get it again ({why})")


def text_model(tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns a multimodal checkpoint's text model, under the names that it would have alone."""
    names = (name for name in tensors if not _OTHER_MODALITIES.match(name))
    return {TEXT_MODEL.sub("model.", name).removeprefix("language_model."): tensors[name] for name in names}


def check_tensors(
    model: str, tensors: Mapping[str, StoredTensor], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Checks that the checkpoint has exactly these tensors. One left over would mean other maths."""
    for name, shape in shapes.items():
        if (tensor := tensors.get(name)) is None:
            raise ModelError(f"{model} lacks the tensor {name}; the checkpoint is incomplete")
        if tensor.shape != shape:
            found, wanted = (list(each[:: -1 if tensor.transposed else 1]) for each in (tensor.shape, shape))
            raise ModelError(f"{model}: {name} has the shape {found}, but its config implies {wanted}")
        if tensor.dtype not in FORMATS:
            raise ModelError(f"{model}: {name} is stored as {tensor.dtype}, not as F32, F16 or BF16")
    for name in tensors:
        if name not in shapes:
            raise ModelError(f"{model} has a tensor that its config does not account for: {name}")


def stored_format(tensors: Mapping[str, StoredTensor]) -> WeightFormat:
    """Returns the narrowest format that holds every unquantised matrix without loss."""
    plain = (t for t in tensors.values() if not t.quant_state and not (t.held_as and t.held_as.group_size))
    formats = {FORMATS[t.dtype] for t in plain if len(t.shape) == 2}
    return formats.pop() if len(formats) == 1 else FLOAT32
