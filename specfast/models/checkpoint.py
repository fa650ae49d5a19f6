"""The tensors in a checkpoint's files, which are read a part at a time."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specfast.backends.base import TABLE_GROUP, Format
from specfast.errors import ModelError, one_line
from specfast.models.files import ModelFiles

if TYPE_CHECKING:
    from specfast.models.four_bit import Coding

_FORMATS: dict[str, Format] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.uint8: "U8"}

Index = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor on disk, or a rectangle of one."""

    read: Callable[[Index], Tensor]
    dtype: str  # as safetensors names it
    spans: tuple[range, ...]  # in the order of `shape`
    transposed: bool = False
    coding: "Coding | None" = None  # for one that is stored in 4 bits

    @classmethod
    def whole(cls, read: Callable[[Index], Tensor], dtype: str, shape: Sequence[int]) -> "Stored":
        return cls(read, dtype, tuple(map(range, shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    def cut(self, dimension: int, part: range | slice) -> "Stored":
        spans = list(self.spans)
        spans[dimension] = spans[dimension][part.start : part.stop]
        return replace(self, spans=tuple(spans))

    def transpose(self) -> "Stored":
        return replace(self, spans=self.spans[::-1], transposed=not self.transposed)

    def _index(self, rows: slice) -> Index:
        index = tuple(slice(span.start, span.stop) for span in self.cut(0, rows).spans)
        return index[::-1] if self.transposed else index

    def __getitem__(self, rows: slice) -> Tensor:
        values = self.read(self._index(rows))
        return (values.T if self.transposed else values).contiguous()

    @property
    def keeps_codes(self) -> bool:
        """It is in 4 bits, and its scales fall where table4 has them."""
        if self.coding is None:
            return False
        edges = self.coding.columns, self.coding.block, self.spans[1].start, self.spans[1].stop
        return all(edge % TABLE_GROUP == 0 for edge in edges)

    def codes(self, rows: slice) -> tuple[Tensor, Tensor]:
        assert self.coding
        return self.coding.codes(self._index(rows))


class Stacked:
    """Stored tensors, one below the other."""

    def __init__(self, *parts: Stored) -> None:
        self.parts = parts
        self.shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])

    def _pieces(self, rows: slice) -> Iterator[tuple[Stored, slice]]:
        start, stop, _ = rows.indices(self.shape[0])
        for part in self.parts:
            if start < part.shape[0] and stop > 0:
                yield part, slice(max(start, 0), stop)
            start, stop = start - part.shape[0], stop - part.shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        return _joined([part[some] for part, some in self._pieces(rows)])

    @property
    def table(self) -> Tensor:
        assert self.parts[0].coding
        return self.parts[0].coding.table

    def codes(self, rows: slice) -> tuple[Tensor, Tensor]:
        codes, scales = zip(*(part.codes(some) for part, some in self._pieces(rows)), strict=True)
        return _joined(codes), _joined(scales)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    # Not torch.cat: its threads go on spinning afterwards, on the cores that packing needs.
    dtype = reduce(torch.promote_types, (piece.dtype for piece in pieces))
    joined = np.concatenate([piece.to(dtype).view(torch.uint8).numpy() for piece in pieces])
    return torch.from_numpy(joined).view(dtype)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is truncated or damaged; get it again ({one_line(error)})") from error


def _safetensors(path: Path) -> dict[str, Stored]:
    def read(name: str, index: Index) -> Tensor:
        """Maps the file afresh, so what was read does not stay resident."""
        with _opened(path) as file:
            values: Tensor = file.get_slice(name)[index]
        return values

    with _opened(path) as file:
        views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return {n: Stored.whole(partial(read, n), v.get_dtype(), v.get_shape()) for n, v in views.items()}


def _pickled(path: Path) -> dict[str, Stored]:
    """A file from before PyTorch 1.6 cannot be mapped, and is read whole."""
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        places = {name: (t.data_ptr(), t.shape, t.stride(), t.dtype) for name, t in tensors.items()}
    except Exception as error:  # unpickling can raise anything
        # Not the error's own words: they advise switching the protection off.
        raise ModelError(
            f"{path} is truncated or damaged, or holds more than tensors ({type(error).__name__})"
        ) from error
    stored = {  # a tied head is the embedding under a second name
        places[name]: Stored.whole(t.detach().__getitem__, _NAMES.get(t.dtype, str(t.dtype)), t.shape)
        for name, t in tensors.items()
    }
    return {name: stored[place] for name, place in places.items()}


def read_file(path: Path) -> dict[str, Stored]:
    return _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)


def read_headers(files: ModelFiles) -> dict[str, Stored]:
    return {name: tensor for path in files.weights() for name, tensor in read_file(path).items()}


def check_tensors(model: str, tensors: Mapping[str, Stored], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """The checkpoint must hold these tensors and no others: one left over means other maths."""
    for name, shape in shapes.items():
        if name not in tensors:
            raise ModelError(f"{model} lacks the tensor {name}; the checkpoint is incomplete")
        tensor = tensors[name]
        if tensor.shape != shape:
            found, wanted = (list(each[:: -1 if tensor.transposed else 1]) for each in (tensor.shape, shape))
            raise ModelError(f"{model}: {name} has the shape {found}, but config.json implies {wanted}")
        if tensor.dtype not in _FORMATS:
            raise ModelError(f"{model}: {name} is stored as {tensor.dtype}, not as F32, F16 or BF16")
    for name in tensors:
        if name not in shapes:
            raise ModelError(f"{model} has a tensor that its config.json does not account for: {name}")


def stored_format(tensors: Mapping[str, Stored]) -> Format:
    """The narrowest format that holds every unquantised matrix without loss."""
    formats = {_FORMATS[t.dtype] for t in tensors.values() if len(t.shape) == 2 and not t.coding}
    return formats.pop() if len(formats) == 1 else "float32"
