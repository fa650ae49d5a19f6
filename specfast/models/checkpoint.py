"""Tensors in safetensors files, read a few rows at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specfast.backends.base import Format
from specfast.errors import ModelError, one_line
from specfast.models.files import ModelFiles

_FORMATS: dict[str, Format] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is truncated or damaged; get it again ({one_line(error)})") from error


@dataclass(frozen=True)
class Stored:
    """A tensor on disk. Each read maps the file afresh, so what was read does not stay resident."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        with _opened(self.path) as file:
            values: Tensor = file.get_slice(self.name)[start:stop]
        return values

    def first_rows(self, count: int) -> "Stored":
        return replace(self, shape=(min(count, self.shape[0]), *self.shape[1:]))


@dataclass(frozen=True)
class Columns:
    """Part number `index` of a stored matrix, cut into parts of `width` columns."""

    whole: Stored
    index: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.shape[0], self.width

    def __getitem__(self, rows: slice) -> Tensor:
        return self.whole[rows].narrow(1, self.index * self.width, self.width)


class Stacked:
    """Stored tensors, one below the other."""

    def __init__(self, parts: Sequence[Stored]) -> None:
        self._parts = parts
        self.shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        pieces = []
        for part in self._parts:
            if start < part.shape[0] and stop > 0:
                pieces.append(part[max(start, 0) : stop])
            start, stop = start - part.shape[0], stop - part.shape[0]
        if len(pieces) == 1:
            return pieces[0]
        # Not torch.cat: its threads go on spinning afterwards, on the cores that packing needs.
        dtype = reduce(torch.promote_types, (piece.dtype for piece in pieces))
        joined = np.concatenate([piece.to(dtype).view(torch.uint8).numpy() for piece in pieces])
        return torch.from_numpy(joined).view(dtype)


def read_headers(files: ModelFiles) -> dict[str, Stored]:
    tensors = {}
    for path in files.weights():
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                view = file.get_slice(name)
                tensors[name] = Stored(path, name, tuple(view.get_shape()), view.get_dtype())
    return tensors


def check_tensors(model: str, tensors: Mapping[str, Stored], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """The checkpoint must hold these tensors and no others: one left over means other maths."""
    for name, shape in shapes.items():
        if name not in tensors:
            raise ModelError(f"{model} lacks the tensor {name}; the checkpoint is incomplete")
        if tensors[name].shape != shape:
            found = list(tensors[name].shape)
            raise ModelError(f"{model}: {name} has the shape {found}, but config.json implies {list(shape)}")
        if tensors[name].dtype not in _FORMATS:
            raise ModelError(f"{model}: {name} is stored as {tensors[name].dtype}, not as F32, F16 or BF16")
    for name in tensors:
        if name not in shapes:
            raise ModelError(f"{model} has a tensor that its config.json does not account for: {name}")


def stored_format(tensors: Mapping[str, Stored]) -> Format:
    """The narrowest format that holds every matrix without loss."""
    formats = {_FORMATS[tensor.dtype] for tensor in tensors.values() if len(tensor.shape) == 2}
    return formats.pop() if len(formats) == 1 else "float32"
