"""The C++ kernels in csrc/. A captured pass is a list of ops that one native call runs."""

import contextlib
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from specfast import _native
from specfast.backends.base import FLOATS, FORMATS, Activation, Coded, Format, Norm, Source, in_turn
from specfast.backends.state import PAGE, Cache, Sampler, Step
from specfast.errors import SettingError

_SLAB = 1 << 23  # numbers read from a checkpoint at a time
_ARENA = 1 << 26  # bytes mapped at a time, so that small weights share huge pages


@dataclass(frozen=True)
class Packed:
    format: _native.Format
    channels: int
    columns: int
    gated: bool
    blocks: Tensor
    bias: Tensor | None
    table: Tensor | None


def allocate(size: int, huge_pages: bool) -> Tensor:
    """Bytes that take no memory until they are written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes the hint, and not all of them
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _instruction_set() -> str:
    present = _native.instruction_sets()
    name = os.environ.get("SPECFAST_ISA") or present[0]
    if name not in present:
        raise SettingError(f"SPECFAST_ISA is {name!r}, but this processor runs only {', '.join(present)}")
    return name


def _whole_tiles(n: int) -> int:
    return n + -n % _native.TILE


def _table4_blocks(codes: Tensor, scales: Tensor) -> np.ndarray:
    """[tiles, blocks, words, TILE]: as Table4Block in ops.h."""
    words = [part.numpy().view(np.int32).reshape(*scales.shape, -1) for part in (codes, scales)]
    padded = np.pad(np.concatenate(words, axis=-1), [(0, -len(codes) % _native.TILE), (0, 0), (0, 0)])
    return padded.reshape(-1, _native.TILE, *padded.shape[1:]).transpose(0, 2, 3, 1)


class CpuBackend:
    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    buckets: Sequence[int] = (96,)  # the kernels read the live count, and never pad
    max_head_dim = sys.maxsize
    cheap_rows = 4

    def __init__(self, float32_cache: bool, threads: int) -> None:
        self.threads = threads
        self.isa = _instruction_set()
        self.native = _native.Device(self.isa, threads)
        self._cache_dtype = torch.float32 if float32_cache else torch.float16
        self._recording: list[_native.Op | Callable[[], None]] | None = None
        self._arena = torch.empty(0, dtype=torch.uint8)

    def weight_bytes(self, channels: int, columns: int, format: Format) -> int:
        blocks = -(-channels // _native.TILE) * -(-columns // _native.BLOCK)
        return blocks * _native.block_bytes(_native.Format.__members__[format])

    def cache_bytes(self, head_dim: int) -> int:
        return 2 * _whole_tiles(head_dim) * self._cache_dtype.itemsize

    def pack(
        self,
        parts: Sequence[Source],
        format: Format,
        bias: Tensor | None = None,
        importance: Tensor | None = None,
    ) -> Packed:
        channels, columns = parts[0].shape
        formats = _native.Format.__members__
        if bias is not None:
            bias = torch.nn.functional.pad(bias.float(), (0, _whole_tiles(channels) - channels))
            bias = bias.view(len(parts), -1, _native.TILE).transpose(0, 1).contiguous()
        blocks = self._take(len(parts) * self.weight_bytes(channels, columns, format))
        table = cast(Coded, parts[0]).table if format == "table4" else None
        weight = Packed(formats[format], channels, columns, len(parts) == 2, blocks, bias, table)
        importance = torch.ones(columns, dtype=torch.float32) if importance is None else importance
        slab = _whole_tiles(_SLAB // columns + 1)
        for index, part in enumerate(parts):
            for first in range(0, channels, slab):
                if table is not None:
                    tiles = _table4_blocks(*cast(Coded, part).codes(slice(first, first + slab)))
                    whole = blocks.numpy().view(np.int32).reshape(-1, len(parts), *tiles.shape[1:])
                    whole[first // _native.TILE :, index][: len(tiles)] = tiles
                    continue
                rows = part[first : first + slab]
                if format != "float32":
                    rows = rows.to(FLOATS.get(format, rows.dtype))
                source = rows.contiguous().view(torch.uint8)
                self._submit(
                    _native.pack(source, formats[FORMATS[rows.dtype]], importance, weight, index, first)
                )
        return weight

    def _take(self, size: int) -> Tensor:
        """Weights lie in the order of their use, so that prefetching runs on from one into the next."""
        if size > len(self._arena):
            self._arena = allocate(max(size, _ARENA), huge_pages=True)
        taken, self._arena = self._arena[:size], self._arena[size + -size % 64 :]
        return taken

    def new_cache(self, layers: int, heads: int, head_dim: int, pages: int, table: Tensor) -> Cache:
        # With huge pages, the first token of every head would make most of the pool resident.
        pool = allocate(layers * heads * pages * PAGE * self.cache_bytes(head_dim), huge_pages=False)
        keys, values = pool.view(self._cache_dtype).view(2, layers, heads, pages, -1)
        return Cache(keys, values, table, head_dim)

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        self._recording = []
        try:
            ops()
            parts: list[Callable[[], None]] = []
            for in_python, run in groupby(self._recording, callable):
                members: list[Any] = list(run)
                parts += members if in_python else [partial(self.native.run, _native.Program(members))]
            return in_turn(parts)
        finally:
            self._recording = None

    def host(self, work: Callable[[], None]) -> None:
        if self._recording is None:
            work()
        else:
            self._recording.append(work)

    def _submit(self, op: _native.Op) -> None:
        if self._recording is None:
            self.native.run(_native.Program([op]))
        else:
            self._recording.append(op)

    def embed(self, weight: Packed, step: Step, out: Tensor, by_position: bool = False) -> None:
        self._submit(_native.embed(weight, step, out, by_position))

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, norm: Norm | None, out: Tensor, count: Tensor
    ) -> None:
        self._submit(_native.add_norm(residual, delta, norm, out, count))

    def linear(
        self, x: Tensor, weight: Packed, out: Tensor, count: Tensor, activation: Activation = "none"
    ) -> None:
        self._submit(_native.linear(x, weight, out, count, _native.Activation.__members__[activation]))

    def rope_store(
        self, qkv: Tensor, rope: Tensor, cache: Cache, layer: int, step: Step, norm: Norm | None = None
    ) -> None:
        self._submit(_native.rope_store(qkv, rope, cache, layer, step, norm))

    def attend(
        self, qkv: Tensor, cache: Cache, layer: int, step: Step, out: Tensor, window: int | None = None
    ) -> None:
        self._submit(_native.attend(qkv, cache, layer, step, out, window or sys.maxsize))

    def propose(self, logits: Tensor, step: Step, sampler: Sampler, tokens: Tensor, scores: Tensor) -> None:
        self._submit(_native.propose(logits, step, sampler, tokens, scores))

    def accept(self, logits: Tensor, step: Step, sampler: Sampler) -> None:
        self._submit(_native.accept(logits, step, sampler))

    def commit(self, cache: Cache, step: Step) -> None:
        self._submit(_native.commit(cache, step))

    def logprobs(self, logits: Tensor, step: Step, tokens: Tensor, values: Tensor) -> None:
        self._submit(_native.logprobs(logits, step, tokens, values))
