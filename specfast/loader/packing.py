"""Reads a model's stored matrices and packs them for a back end.

A few input columns of a matrix carry most of its output, and 4 bits are only enough if the grids
favour those. So for int4 the model reads a few fixed tokens as it is packed: each matrix is quantised
when the pass reaches it, weighted by the activations that it is about to multiply.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from torch import Tensor

from specfast.backends.base import Activation, Backend, Scoring, Source, Weight
from specfast.backends.formats import INT4, MAX_GROUP_SIZE, WeightFormat
from specfast.backends.state import ForwardBatch
from specfast.checkpoint.files import ModelFiles
from specfast.distributed.group import TensorParallelGroup
from specfast.loader.weight_cache import WeightCache
from specfast.models.config import ModelConfig
from specfast.models.decoder import Decoder
from specfast.models.stored import StoredArray, StoredMatrix, StoredNorm
from specfast.models.weights import PackedWeights, StoredWeights
from specfast.runtime.block_table import BlockTable
from specfast.runtime.kv_pool import KVPool, pages_for
from specfast.runtime.tree import committed_rows
from specfast.utils.logging import log

if TYPE_CHECKING:
    from specfast.backends.cpu.backend import CpuBackend

# The same columns are large whatever is read: on SmolLM2, real text or more tokens gain nothing.
_CALIBRATION_TOKENS = range(300, 3400, 100)
_IMPORTANCE_RANGE = 0.1, 1e4  # A column's importance, in medians, is bounded since the sample is small.


def convert(
    weights: Any,
    on_matrix: Callable[[StoredMatrix], object],
    on_small: Callable[[StoredNorm | StoredArray], object],
) -> Any:
    """Copies nested lists and dataclasses of weights, with each stored matrix, norm and array converted."""
    if isinstance(weights, StoredMatrix):
        return on_matrix(weights)
    if isinstance(weights, StoredNorm | StoredArray):
        return on_small(weights)
    if isinstance(weights, list):
        return [convert(entry, on_matrix, on_small) for entry in weights]
    if is_dataclass(weights) and not isinstance(weights, type):
        fields = {key: convert(value, on_matrix, on_small) for key, value in vars(weights).items()}
        return replace(weights, **fields)
    return weights


def matrices(weights: object) -> list[StoredMatrix]:
    """Lists each matrix once, in the order in which `convert` first meets it."""
    found: list[StoredMatrix] = []
    convert(weights, found.append, lambda _: None)
    return list(dict.fromkeys(found))


def weight_bytes(weights: object, backend: Backend) -> int:
    return sum(matrix.size(backend) for matrix in matrices(weights))


def bytes_read(weights: object, backend: Backend) -> int:
    """Returns the bytes that a pass of one row reads, which leaves most experts out."""
    return sum(round(matrix.size(backend) * matrix.share) for matrix in matrices(weights))


class Packer:
    """Packs each matrix once, however often it is asked for, and reports each to `advance`."""

    def __init__(self, backend: Backend, advance: Callable[[], None]) -> None:
        self._backend = backend
        self._advance = advance
        self._packed: dict[StoredMatrix, Weight] = {}

    def matrix(self, matrix: StoredMatrix, importance: Tensor | None = None) -> Weight:
        if matrix not in self._packed:
            self._packed[matrix] = matrix.pack(self._backend, importance)
            self._advance()
        return self._packed[matrix]

    def all(self, weights: object) -> Any:
        """Returns the weights with every matrix packed, and every norm and array loaded."""
        return convert(weights, self.matrix, lambda small: small.load(self._backend))


@contextmanager
def packing(name: str, weights: object, backend: Backend, quiet: bool = False) -> Iterator[Packer]:
    """Gives a packer for these weights, and shows its progress on a terminal."""
    shown = not quiet and bool(sys.stderr and sys.stderr.isatty())
    with Progress(console=Console(stderr=True), transient=True, disable=not shown) as progress:
        task = progress.add_task(f"loading {escape(name)}", total=len(matrices(weights)))
        yield Packer(backend, lambda: progress.advance(task))


def pack_model(
    files: ModelFiles,
    stored: StoredWeights,
    config: ModelConfig,
    backend: Backend,
    group: TensorParallelGroup | None,
) -> PackedWeights:
    name = files.name
    every = matrices(stored)
    quiet = bool(group and group.rank)
    pieces = [piece for matrix in every for piece in matrix.pieces]
    if not quiet and (lost := [piece for piece in pieces if piece.dequantized]):
        log.warning(
            "%d matrices of %s are held in %d bits: what runs as one matrix is stored in several ways,"
            " or a width is no multiple of %d",
            *(len(lost), name, max(piece.format.bits for piece in lost), MAX_GROUP_SIZE),
        )
    looked_up = {stored.embedding, stored.positions} - {stored.head}
    stored = replace(stored, bytes_per_pass=bytes_read(list(set(every) - looked_up), backend))
    cpu = cast("CpuBackend", backend)
    # Ranks use no cache: all take part in int4's calibration, so one that skipped it would hang the rest.
    cache = WeightCache(files, pieces, cpu) if backend.name == "cpu" and not group else None
    if cache and (blocks := cache.load()):
        adopter = Packer(cast(Backend, _AdoptingBackend(cpu, blocks)), lambda: None)
        return cast(PackedWeights, adopter.all(stored))
    with packing(name, stored, backend, quiet) as packer:
        if any(piece.format == INT4 for piece in pieces):
            _calibrate(stored, config, cast(Backend, _CalibratingBackend(backend, packer)), group)
        weights: PackedWeights = packer.all(stored)
    if cache:
        cache.save([piece.values for matrix in every for _, piece in packer.matrix(matrix).pieces()])
    return weights


class _AdoptingBackend:
    """Stands in for a back end, and gives each matrix the next of the cached blocks instead of packing it."""

    def __init__(self, backend: "CpuBackend", blocks: list[Tensor]) -> None:
        self.device = backend.device
        self._backend = backend
        self._blocks = iter(blocks)

    def pack(self, parts: list[Source], format: WeightFormat, bias: Tensor | None, _: object) -> Weight:
        return self._backend.adopt(parts, format, bias, next(self._blocks))


class _CalibratingBackend:
    """Stands in for a back end, takes stored matrices, and packs each on its first use."""

    def __init__(self, backend: Backend, packer: Packer) -> None:
        self._backend = backend
        self._packer = packer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def embed(
        self, matrix: StoredMatrix, batch: ForwardBatch, out: Tensor, by_position: bool = False
    ) -> None:
        self._backend.embed(self._packer.matrix(matrix), batch, out, by_position)

    def linear(
        self, x: Tensor, matrix: StoredMatrix, out: Tensor, count: Tensor, activation: Activation = "none"
    ) -> None:
        weight = self._packer.matrix(matrix, _importance(x[: int(count)]))
        self._backend.linear(x, weight, out, count, activation)

    def experts(
        self,
        x: Tensor,
        router: Tensor,
        top_k: int,
        scoring: Scoring,
        up: StoredMatrix,
        down: StoredMatrix,
        out: Tensor,
        count: Tensor,
        activation: Activation,
        gains: Tensor | None = None,
    ) -> None:
        """Most experts see none of the tokens, so only their common input tells what is important."""
        weights = self._packer.matrix(up, _importance(x[: int(count)])), self._packer.matrix(down)
        self._backend.experts(x, router, top_k, scoring, *weights, out, count, activation, gains)


def _importance(x: Tensor) -> Tensor:
    """Returns each column's mean square. It uses NumPy, whose sums do not depend on the thread count."""
    with np.errstate(all="ignore"):
        energy = np.square(x.cpu().float().numpy(), dtype=np.float64).mean(axis=0)
        relative = np.nan_to_num(energy / np.median(energy), nan=1)
    return torch.from_numpy(relative.clip(*_IMPORTANCE_RANGE).astype(np.float32))


def _calibrate(
    stored: StoredWeights, config: ModelConfig, backend: Backend, group: TensorParallelGroup | None
) -> None:
    tokens = [token % config.vocabulary for token in (*config.start_tokens, *_CALIBRATION_TOKENS)]
    length = len(tokens)
    weights = convert(stored, lambda matrix: matrix, lambda small: small.load(backend))
    batch = ForwardBatch(length, 1, backend.device)
    pool = KVPool(config, backend, pages_for(length), length)
    pool.reserve(table := BlockTable(), length)
    pool.prepare(table, 0, range(length))
    backend.queue.flush()
    batch.write(committed_rows(tokens, 0, length))
    Decoder(config, weights, backend, batch, length, group=group).forward(pool.cache, length)
