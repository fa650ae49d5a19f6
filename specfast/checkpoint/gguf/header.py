"""Parses the header of a GGUF file: its metadata, and the type, shape and place of each tensor."""

import struct
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from specfast.checkpoint.tensors import damaged
from specfast.errors import ModelError

# Each kind of number in the metadata has its format in `struct`.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TEXT = 8
_LIST = 9
_LONGEST = 1 << 27  # A value of more bytes than this has a damaged length.


class TensorType(NamedTuple):
    number: int
    name: str
    block_weights: int
    block_bytes: int


F8_E4M3 = TensorType(43, "F8_E4M3", 1, 1)  # llama.cpp writes this, but the gguf package lacks it.


@cache
def _readable_type(number: int) -> TensorType | None:
    import gguf

    if number == F8_E4M3.number:
        return F8_E4M3
    try:
        kind = gguf.GGMLQuantizationType(number)
        found = TensorType(number, kind.name, *gguf.GGML_QUANT_SIZES[kind])
        gguf.dequantize(np.zeros((1, found.block_bytes), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return None
    return found


def _type_name(number: int) -> str:
    import gguf

    return next((kind.name for kind in gguf.GGMLQuantizationType if kind == number), f"number {number}")


class Entry(NamedTuple):
    name: str
    shape: list[int]  # This is in PyTorch's order, which is the reverse of the file's.
    kind: TensorType
    offset: int  # The tensor starts this many bytes after `Header.data_start`.


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: list[Entry]
    data_start: int


class _Parser:
    def __init__(self, file: BinaryIO, position: int) -> None:
        self._read = file.read
        self.position = position

    def take(self, count: int) -> bytes:
        if count > _LONGEST or len(data := self._read(count)) < count:
            raise ValueError("its header runs past the end")
        self.position += count
        return data

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode()

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _TEXT:
            return [self.text() for _ in range(count)]
        if kind == _LIST:
            return [self.values(self.integer(4), self.integer(8)) for _ in range(count)]
        if (code := _NUMBERS.get(kind)) is None:
            raise ValueError(f"its metadata has a value of the unknown kind {kind}")
        data = self.take(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data))

    def entry(self, title: str) -> Entry:
        name = self.text()
        shape = [self.integer(8) for _ in range(self.integer(4))][::-1]
        number = self.integer(4)
        if (kind := _readable_type(number)) is None:
            raise ModelError(
                f"{title}: {name} has the type {_type_name(number)}, which is not supported:"
                " take a file of another kind, like Q4_K_M"
            )
        return Entry(name, shape, kind, self.integer(8))


def read_header(file: BinaryIO, title: str) -> Header:
    """Reads no further than the header, and never seeks. `title` names the file in errors."""
    try:
        if file.read(4) != b"GGUF":
            raise ModelError(f"{title} is no GGUF file, or is truncated or damaged; get it again")
        parser = _Parser(file, position=4)
        if (version := parser.integer(4)) not in (2, 3):
            what = "big-endian GGUF" if version % (1 << 16) == 0 else f"version {version} of GGUF"
            raise ModelError(f"{title}: {what} is not supported")
        tensor_count = parser.integer(8)
        metadata = {}
        for _ in range(parser.integer(8)):
            key = parser.text()
            (metadata[key],) = parser.values(parser.integer(4), 1)
        entries = [parser.entry(title) for _ in range(tensor_count)]
        if len({entry.name for entry in entries}) < len(entries):
            raise ValueError("two of its tensors have the same name")
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
    except ModelError:
        raise
    except (ValueError, RecursionError) as error:
        raise damaged(title, error) from error
    return Header(metadata, entries, parser.position + -parser.position % alignment)
