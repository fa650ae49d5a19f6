"""Turns a checkpoint's matrices into a back end's weights.

A few input columns of a matrix carry most of its output, and 4 bits are only enough if the grids
favour those. So for int4 the model reads a few fixed tokens as it is packed: each matrix is quantised
when the pass reaches it, weighted by the activations that it is about to multiply.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from torch import Tensor

from specfast.backends.base import TABLE_GROUP, Activation, Backend, Format, Norm, Source, Weight
from specfast.backends.state import Step
from specfast.cache import Holding, PagePool
from specfast.models.checkpoint import Stacked
from specfast.models.config import Config
from specfast.models.decoder import Decoder, Weights
from specfast.notices import log
from specfast.parallel.group import Group
from specfast.runner import committed

# The same columns are large whatever is read: on SmolLM2, real text or more tokens gain nothing.
_SAMPLE = range(300, 3400, 100)
_LEAST, _MOST = 0.1, 1e4  # bounds on a column's importance, in medians, since the sample is small


@dataclass(eq=False)
class Matrix:
    """A weight that is still on disk."""

    parts: Sequence[Stacked]
    format: Format
    bias: Sequence[Source] = ()  # for each part
    widened: bool = False  # from 4 bits

    @classmethod
    def of(cls, parts: Sequence[Stacked], format: Format, bias: Sequence[Source] = ()) -> "Matrix":
        """What came in 4 bits keeps its values: as codes, or in float32 where those cannot be one matrix."""
        pieces = [piece for part in parts for piece in part.parts]
        tables = {tuple(piece.coding.table.tolist()) for piece in pieces if piece.coding}
        if not tables:
            return cls(parts, format, bias)
        kept = len(tables) == 1 and all(piece.keeps_codes for piece in pieces)
        return cls(parts, "table4" if kept else "float32", bias, widened=not kept)

    def size(self, backend: Backend) -> int:
        channels, columns = self.parts[0].shape
        return len(self.parts) * backend.weight_bytes(channels, columns, self.format)

    def pack(self, backend: Backend, importance: Tensor | None = None) -> Weight:
        bias = torch.stack([part[:] for part in self.bias]) if self.bias else None
        return backend.pack(self.parts, self.format, bias, importance)


@dataclass(eq=False)
class StoredNorm:
    gain: Source
    eps: float
    bias: Source | None = None
    shape: tuple[int, ...] = (-1,)

    def load(self, backend: Backend) -> Norm:
        def read(source: Source) -> Tensor:
            return source[:].to(backend.device, torch.float32, copy=True).view(self.shape)

        return Norm(read(self.gain), self.eps, None if self.bias is None else read(self.bias))


Pack = Callable[[Matrix, Tensor | None], Weight]


def matrices(stored: Weights) -> set[Matrix]:
    owners = stored, *stored.layers
    return {value for owner in owners for value in vars(owner).values() if isinstance(value, Matrix)}


def weight_bytes(stored: Weights, backend: Backend) -> int:
    return sum(matrix.size(backend) for matrix in matrices(stored))


def _converted(stored: Weights, kind: type, convert: Callable[[Any], object]) -> Weights:
    def fields(owner: object) -> dict[str, Any]:
        return {key: convert(value) for key, value in vars(owner).items() if isinstance(value, kind)}

    layers = [replace(layer, **fields(layer)) for layer in stored.layers]
    return replace(stored, layers=layers, **fields(stored))


def pack_weights(
    name: str, stored: Weights, config: Config, backend: Backend, group: Group | None = None
) -> Weights:
    """Packs each Matrix in `stored`, and loads each StoredNorm."""
    packed: dict[Matrix, Weight] = {}
    every, leads = matrices(stored), not (group and group.rank)
    if leads and (widened := sum(matrix.widened for matrix in every)):
        log.warning(
            "%d matrices of %s are held in float32: they mix 4-bit weights with others, or their width is"
            " no multiple of %d",
            *(widened, name, TABLE_GROUP),
        )
    read = [m for m in every if m is stored.head or not (m is stored.embedding or m is stored.positions)]
    per_pass = sum(matrix.size(backend) for matrix in read)
    stored = _converted(replace(stored, bytes_per_pass=per_pass), StoredNorm, lambda norm: norm.load(backend))

    watched = leads and bool(sys.stderr and sys.stderr.isatty())
    with Progress(console=Console(stderr=True), transient=True, disable=not watched) as progress:
        task = progress.add_task(f"loading {escape(name)}", total=len(every))

        def pack(matrix: Matrix, importance: Tensor | None = None) -> Weight:
            if matrix not in packed:
                packed[matrix] = matrix.pack(backend, importance)
                progress.advance(task)
            return packed[matrix]

        if any(matrix.format == "int4" for matrix in every):
            _read_sample(stored, config, _Calibrating(backend, pack), group)
        return _converted(stored, Matrix, pack)


class _Calibrating:
    """A back end that packs each matrix on first use."""

    def __init__(self, backend: Backend, pack: Pack) -> None:
        self._backend, self._pack = backend, pack

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def embed(self, matrix: Matrix, step: Step, out: Tensor, by_position: bool = False) -> None:
        self._backend.embed(self._pack(matrix, None), step, out, by_position)

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, count: Tensor, activation: Activation = "none"
    ) -> None:
        self._backend.linear(x, self._pack(matrix, _importance(x[: int(count)])), out, count, activation)


def _importance(x: Tensor) -> Tensor:
    """Each column's mean square, in NumPy: its sums do not depend on the number of threads."""
    with np.errstate(all="ignore"):
        energy = np.square(x.cpu().float().numpy(), dtype=np.float64).mean(axis=0)
        relative = np.nan_to_num(energy / np.median(energy), nan=1)
    return torch.from_numpy(relative.clip(_LEAST, _MOST).astype(np.float32))


def _read_sample(stored: Weights, config: Config, calibrating: _Calibrating, group: Group | None) -> None:
    sample = [token % config.vocabulary for token in (*config.start_tokens, *_SAMPLE)]
    backend, length = cast(Backend, calibrating), len(sample)
    step, pool = Step(length, 1, backend.device), PagePool(config, backend, length, length)
    pool.reserve(Holding(), length)
    step.write(committed(sample, 0, length))
    Decoder(config, stored, backend, step, length, group=group).forward(pool.cache, length)
