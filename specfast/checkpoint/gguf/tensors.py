"""Reads the tensors of a GGUF file. Seven types keep their codes, and the gguf package decodes the rest."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from specfast.backends.formats import INT4, INT8, MXFP4, NVFP4, Scheme, WeightFormat
from specfast.checkpoint.gguf.header import F8_E4M3, Entry, TensorType
from specfast.checkpoint.quantized.grouped import GroupedState, even_groups, float8_codes
from specfast.checkpoint.tensors import FORMATS, Index, Layout, StoredTensor, damaged
from specfast.errors import ModelError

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


def _nvfp4(blocks: np.ndarray) -> Arrays:
    """In ggml a scale has no sign, and the byte that is NaN in E4M3 stands for 0."""
    scales = blocks[..., :4]
    return _split(blocks[..., 4:], 8), np.where(scales == 0x7F, 0, scales & 0x7F)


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
    "MXFP4": (MXFP4, lambda blocks: (_split(blocks[..., 1:], 16), blocks[..., :1])),
    "NVFP4": (NVFP4, _nvfp4),
}
# These scales are for rounding activations and the cache, which specfast leaves in more bits.
_UNUSED = ".input_scale", ".k_scale", ".v_scale"


@dataclass(frozen=True, eq=False)
class GgufTensor:
    """Some rows of a tensor in the file, or of each expert's matrix in one. Nothing stays mapped."""

    path: Path
    name: str
    kind: TensorType
    start: int
    count: int  # So many matrices follow one another.
    shape: tuple[int, ...]  # Each has this shape in the file.
    row_bytes: int
    rows: np.ndarray  # Each row has its place in the file.
    columns: np.ndarray | None = None  # This is the same for the columns, if they have been moved.
    factors: tuple[float, ...] = ()  # A matrix in NVFP4 or FP8 may have one, for all its weights.

    @classmethod
    def of(cls, path: Path, entry: Entry, data_start: int) -> "GgufTensor":
        name, shape, kind, offset = entry
        count, *shape = shape if len(shape) == 3 and "_exps." in name else [1, *shape]
        dimensions = (1, 2) if kind.name in FORMATS else (2,)
        if not all([count, *shape]) or len(shape) not in dimensions or shape[-1] % kind.block_weights:
            raise _misfit(path, name, shape)
        row_bytes = math.prod(shape[1:]) // kind.block_weights * kind.block_bytes
        start = data_start + offset
        if start + count * shape[0] * row_bytes > path.stat().st_size:
            raise damaged(path, f"{name} runs past its end")
        return cls(path, name, kind, start, count, tuple(shape), row_bytes, np.arange(shape[0]))

    def misfit(self) -> ModelError:
        return _misfit(self.path, self.name, self.shape)

    def stored(self) -> list[StoredTensor]:
        """Returns the tensor, or each expert's matrix."""
        name = self.kind.name
        shape = (len(self.rows), *self.shape[1:])
        step = self.shape[0] * self.row_bytes
        matrices = [
            replace(self, start=self.start + index * step, count=1, factors=self.factors[index : index + 1])
            for index in range(self.count)
        ]
        if name in FORMATS:
            return [StoredTensor.whole(matrix.values, name, shape) for matrix in matrices]
        if self.kind == F8_E4M3:
            return [matrix._float8() for matrix in matrices]
        held_as = INT4 if 8 * self.row_bytes < _FEW_BITS * self.shape[1] else INT8
        return [
            StoredTensor.whole(
                matrix.values, "F32", shape, quant_state=matrix if name in _KEPT else None, held_as=held_as
            )
            for matrix in matrices
        ]

    def _float8(self) -> StoredTensor:
        """Returns a matrix in FP8, which is one group whose scale is the factor."""

        def read_codes(rows: slice) -> Tensor:
            data = self._read(rows)
            moved = data if self.columns is None else data.take(self.columns, axis=1)
            return float8_codes(torch.from_numpy(moved), f"{self.path}: {self.name}")

        groups = even_groups(self.shape[1], self.shape[1])
        state = GroupedState(8, "float8", groups, read_codes, lambda rows: self._factors(rows)[:, None])
        return state.tensor(len(self.rows))

    def _read(self, rows: slice) -> np.ndarray:
        places = self.rows[rows]
        width = self.row_bytes
        first = int(places.min())
        count = int(np.ptp(places)) + 1
        try:
            data = np.fromfile(self.path, np.uint8, count * width, offset=self.start + first * width)
            data = data.reshape(count, width)
        except (OSError, ValueError) as error:
            raise damaged(self.path, error) from error
        return data if (np.diff(places) == 1).all() else data[places - first]

    def values(self, index: Index) -> Tensor:
        import gguf

        data = self._read(index[0])
        if self.kind.name in FORMATS:
            values = torch.from_numpy(data).view(FORMATS[self.kind.name].dtype)
        else:
            values = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType(self.kind.number)))
        if self.factors:
            values *= self.factors[0]
        if len(index) == 1:
            return values[:, 0].float()
        return values[:, index[1] if self.columns is None else torch.from_numpy(self.columns[index[1]])]

    def layout(self, columns: range) -> Layout | None:
        format = _KEPT[self.kind.name][0]
        span = max(span for _, span in format.planes)
        # Columns that share a scale must have stayed together.
        apart = self.columns is not None and (np.diff(self.columns.reshape(-1, span) // span) != 0).any()
        if apart or columns.start % span:
            return None
        return Layout(format, factors=self._factors if format.factored else None)

    def _factors(self, rows: slice) -> Tensor:
        return torch.full(self.rows[rows].shape, self.factors[0] if self.factors else 1, dtype=torch.float32)

    def codes(self, rows: slice, columns: slice) -> tuple[Tensor, list[Tensor]]:
        format, unpack = _KEPT[self.kind.name]

        def cut(plane: np.ndarray, span: int) -> Tensor:
            plane = plane.reshape(len(plane), -1)
            if self.columns is None:
                return torch.from_numpy(plane[:, columns.start // span : -(-columns.stop // span)])
            return torch.from_numpy(plane.take(self.columns[columns][::span] // span, axis=1))

        data = self._read(rows)
        codes, *planes = unpack(data.reshape(len(data), -1, self.kind.block_bytes))
        pairs = zip(planes, format.planes, strict=True)
        return cut(codes, 1), [cut(plane, span).view(dtype) for plane, (dtype, span) in pairs]


def with_factors(stored: Mapping[str, GgufTensor]) -> dict[str, GgufTensor]:
    """Returns the tensors with each one in NVFP4 or FP8 and its tensor of factors merged into one."""
    merged = {name: tensor for name, tensor in stored.items() if not name.endswith(_UNUSED)}
    for name, tensor in stored.items():
        is_scaled = tensor.kind.name in ("NVFP4", "F8_E4M3") and name.endswith(".weight")
        if is_scaled and (scale := merged.pop(name.replace(".weight", ".scale"), None)):
            if scale.shape != (tensor.count,):
                raise scale.misfit()
            merged[name] = replace(tensor, factors=tuple(scale.values((slice(None),)).tolist()))
    return merged


def _misfit(path: Path, name: str, shape: Sequence[int]) -> ModelError:
    return ModelError(f"{path}: {name} has the shape {list(shape)}, which does not fit its model")
