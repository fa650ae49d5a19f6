"""Reads the tensors of a GGUF file. Four types keep their codes, and the gguf package decodes the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specfast.backends.formats import INT4, INT8, Scheme, WeightFormat
from specfast.checkpoint.tensors import FORMATS, Index, Layout, StoredTensor
from specfast.errors import ModelError, one_line

Arrays = tuple[np.ndarray, ...]

_FEW_BITS = 3  # A type of fewer bits than this has lost so much that int4 adds little.


def _halves(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[..., at : at + 2].view(np.float16)


def _split(codes: np.ndarray, run: int) -> np.ndarray:
    """Unpacks runs of bytes, whose low nibbles are so many columns and whose high ones are the next."""
    words = codes.reshape(*codes.shape[:-1], -1, 1, run).copy().view(np.uint64)
    split: np.ndarray = np.concatenate([words, words >> np.uint64(4)], axis=-2) & np.uint64(
        0x0F0F0F0F0F0F0F0F
    )
    return split.view(np.uint8)


def _q4_k(blocks: np.ndarray) -> Arrays:
    first, second, third = (blocks[..., at : at + 4] for at in (4, 8, 12))
    scales = np.concatenate([first & 63, third & 15 | first >> 6 << 4], axis=-1)
    offsets = np.concatenate([second & 63, third >> 4 | second >> 6 << 4], axis=-1)
    return (
        _split(blocks[..., 16:], 32),
        *(_halves(blocks, at).repeat(4, -1) for at in (0, 2)),
        scales,
        offsets,
    )


def _format(bits: int, scheme: Scheme) -> WeightFormat:
    return WeightFormat(bits, torch.float16, 32, scheme, imported=True)


# Each has its format, and the function that turns [rows, blocks, bytes] into its codes and planes.
_KEPT: dict[str, tuple[WeightFormat, Callable[[np.ndarray], Arrays]]] = {
    "Q8_0": (_format(8, "symmetric"), lambda blocks: (blocks[..., 2:] ^ 0x80, _halves(blocks, 0))),
    "Q4_0": (_format(4, "symmetric"), lambda blocks: (_split(blocks[..., 2:], 16), _halves(blocks, 0))),
    "Q4_1": (
        _format(4, "offset"),
        lambda blocks: (_split(blocks[..., 4:], 16), _halves(blocks, 0), -_halves(blocks, 2)),
    ),
    "Q4_K": (_format(4, "nested"), _q4_k),
}


@dataclass(frozen=True)
class _State:
    path: Path
    start: int
    row_bytes: int
    kind: Any
    block_bytes: int
    paired: int  # In each run of this many rows, the two halves are interleaved. With 1, none are.
    offset: float  # This has been added to each value.

    def _rows(self, rows: slice) -> np.ndarray:
        first, stop = rows.start // self.paired * self.paired, rows.stop + -rows.stop % self.paired
        try:
            data = np.fromfile(
                self.path,
                np.uint8,
                (stop - first) * self.row_bytes,
                offset=self.start + first * self.row_bytes,
            )
            data = data.reshape(stop - first, self.row_bytes)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{self.path} is truncated or damaged; get it again ({one_line(error)})"
            ) from error
        if self.paired > 1:
            data = data.reshape(-1, self.paired // 2, 2, self.row_bytes).swapaxes(1, 2).reshape(data.shape)
        return data[rows.start - first : rows.stop - first]

    def values(self, index: Index) -> Tensor:
        import gguf

        data = self._rows(index[0])
        if self.kind.name in FORMATS:
            values = torch.from_numpy(data).view(FORMATS[self.kind.name].dtype)
        else:
            values = torch.from_numpy(gguf.dequantize(data, self.kind))
        return values[:, index[1]] if len(index) > 1 else values[:, 0].float() - self.offset

    def layout(self, columns: range) -> Layout | None:
        format = _KEPT[self.kind.name][0]
        return None if any(columns.start % span for _, span in format.planes) else Layout(format)

    def codes(self, index: Index) -> tuple[Tensor, list[Tensor]]:
        (rows, columns), (format, unpack) = index, _KEPT[self.kind.name]
        data = self._rows(rows)
        codes, *planes = (
            torch.from_numpy(each.reshape(len(data), -1)[:, columns.start // span : -(-columns.stop // span)])
            for each, (_, span) in zip(
                unpack(data.reshape(len(data), -1, self.block_bytes)),
                [(None, 1), *format.planes],
                strict=True,
            )
        )
        return codes, planes


def stored_tensors(path: Path, entry: Any, paired: int, offset: float) -> list[StoredTensor]:
    """Takes one of a GGUFReader's tensors, and returns it or each expert's matrix. Nothing stays mapped."""
    import gguf

    shape, kind = entry.shape.tolist()[::-1], entry.tensor_type
    count = shape.pop(0) if len(shape) == 3 and "_exps." in entry.name else 1
    if (
        not all([count, *shape])
        or len(shape) not in ((1, 2) if kind.name in FORMATS else (2,))
        or shape[0] % paired
    ):
        raise ModelError(f"{path}: {entry.name} has the shape {shape}, which does not fit its model")
    (weights, size), each = gguf.GGML_QUANT_SIZES[kind], int(entry.n_bytes) // count
    states = [
        _State(path, int(entry.data_offset) + index * each, each // shape[0], kind, size, paired, offset)
        for index in range(count)
    ]
    if kind.name in FORMATS:
        return [StoredTensor.whole(state.values, kind.name, shape) for state in states]
    try:
        states[0].values((slice(0, 1), slice(None)))
    except NotImplementedError as error:
        raise ModelError(
            f"{path}: the type {kind.name} is not supported: take a file of another kind, like Q4_K_M"
        ) from error
    spans, held_as = tuple(map(range, shape)), INT4 if 8 * size < _FEW_BITS * weights else INT8
    return [
        StoredTensor(
            state.values, "F32", spans, quant_state=state if kind.name in _KEPT else None, held_as=held_as
        )
        for state in states
    ]
