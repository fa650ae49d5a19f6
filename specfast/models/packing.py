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

from specfast.backends.base import Backend, Format, Source, Weight
from specfast.backends.state import Step
from specfast.cache import Holding, PagePool
from specfast.models.config import Config
from specfast.models.decoder import Decoder, Weights
from specfast.runner import committed

# The same columns are large whatever is read: on SmolLM2, real text or more tokens gain nothing.
_SAMPLE = range(300, 3400, 100)
_LEAST, _MOST = 0.1, 1e4  # bounds on a column's importance, in medians, since the sample is small


@dataclass(eq=False)
class Matrix:
    """A weight that is still on disk."""

    parts: Sequence[Source]
    format: Format
    bias: Tensor | None = None


Pack = Callable[[Matrix, Tensor | None], Weight]


def pack_weights(name: str, stored: Weights, config: Config, backend: Backend) -> Weights:
    """Packs each Matrix in `stored`."""
    packed: dict[Matrix, Weight] = {}
    watched = bool(sys.stderr and sys.stderr.isatty())
    with Progress(console=Console(stderr=True), transient=True, disable=not watched) as progress:
        task = progress.add_task(f"loading {escape(name)}", total=4 * config.layers + 2)

        def pack(matrix: Matrix, importance: Tensor | None = None) -> Weight:
            if matrix not in packed:
                packed[matrix] = backend.pack(matrix.parts, matrix.format, matrix.bias, importance)
                progress.advance(task)
            return packed[matrix]

        def pack_fields(owner: Any) -> dict[str, Any]:
            return {key: pack(value) for key, value in vars(owner).items() if isinstance(value, Matrix)}

        if stored.layers[0].qkv.format == "int4":
            _read_sample(stored, config, _Calibrating(backend, pack))
        layers = [replace(layer, **pack_fields(layer)) for layer in stored.layers]
        return replace(stored, layers=layers, **pack_fields(stored))


class _Calibrating:
    """A back end that packs each matrix on first use."""

    def __init__(self, backend: Backend, pack: Pack) -> None:
        self._backend, self._pack = backend, pack

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def embed(self, matrix: Matrix, step: Step, out: Tensor) -> None:
        self._backend.embed(self._pack(matrix, None), step, out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, count: Tensor) -> None:
        if int(count):
            self._backend.linear(x, self._pack(matrix, _importance(x[: int(count)])), out, count)


def _importance(x: Tensor) -> Tensor:
    """Each column's mean square, in NumPy: its sums do not depend on the number of threads."""
    with np.errstate(all="ignore"):
        energy = np.square(x.cpu().float().numpy(), dtype=np.float64).mean(axis=0)
        relative = np.nan_to_num(energy / np.median(energy), nan=1)
    return torch.from_numpy(relative.clip(_LEAST, _MOST).astype(np.float32))


def _read_sample(stored: Weights, config: Config, calibrating: _Calibrating) -> None:
    sample = [token % config.vocabulary for token in (*config.start_tokens, *_SAMPLE)]
    backend, length = cast(Backend, calibrating), len(sample)
    step, pool = Step(length, 1, backend.device), PagePool(config, backend, length, length)
    pool.reserve(Holding(), length)
    step.write([], committed(sample, 0, length))
    Decoder(config, stored, backend, step, length).forward(pool.cache, length)
