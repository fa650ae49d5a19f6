"""The back end that runs the C++ kernels in csrc/. A captured pass is replayed by one native call."""

import contextlib
import mmap
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor

from specfast import _native
from specfast.backends.base import Activation, DeltaRule, Norm, QuantizedSource, Scoring, Source, Weight
from specfast.backends.cpu.blocks import block_bytes, imported_blocks
from specfast.backends.formats import (
    BFLOAT16,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT4,
    INT8,
    TABLE4,
    WeightFormat,
)
from specfast.backends.queue import Queue
from specfast.backends.state import PAGE, ForwardBatch, HiddenCache, KVCache, Sampler, StateCache
from specfast.backends.trees import DraftTrees
from specfast.errors import SettingError

_SLAB = 1 << 21  # This many numbers are read from a checkpoint at a time.
_ARENA = 1 << 26  # This many bytes are mapped at a time, so that small weights share huge pages.
# These have layouts of their own in csrc/ops.h. The other imported formats share a flexible one.
_LAYOUTS = {
    FLOAT32: _native.Format.float32,
    FLOAT16: _native.Format.float16,
    BFLOAT16: _native.Format.bfloat16,
    INT8: _native.Format.int8,
    INT4: _native.Format.int4,
    TABLE4: _native.Format.table4,
    FLOAT8: _native.Format.float8,
}


def allocate(size: int, huge_pages: bool) -> Tensor:
    """Returns bytes that take no memory until they are written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels take the hint.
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


def _layout(format: WeightFormat) -> _native.Format:
    return _LAYOUTS.get(format, _native.Format.grouped) if format.imported else _LAYOUTS[format]


def _run_in_order(parts: Sequence[Callable[[], None]]) -> None:
    for part in parts:
        part()


class CpuBackend:
    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    buckets: Sequence[int] = (96,)  # The kernels read the count of live rows, and never pad.
    max_head_dim = sys.maxsize
    cheap_rows = 4
    compilations = 0

    def __init__(self, float32: bool, threads: int) -> None:
        """With `float32`, neither the cache nor any activation is rounded, but those of int8 and int4."""
        self.threads = threads
        self.queue = Queue(self.device)
        self.isa = _instruction_set()
        self.native = _native.Device(self.isa, threads)
        self._cache_dtype = torch.float32 if float32 else torch.float16
        self._may_round = not float32
        self._recording: list[_native.Op | Callable[[], None]] | None = None
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._before_packing: list[Callable[[], None]] = []

    def weight_bytes(self, channels: int, columns: int, format: WeightFormat) -> int:
        blocks = -(-channels // _native.TILE) * -(-columns // _native.BLOCK)
        return blocks * (block_bytes(format) if format.imported else _native.block_bytes(_LAYOUTS[format]))

    def cache_bytes(self, head_dim: int) -> int:
        return 2 * _whole_tiles(head_dim) * self._cache_dtype.itemsize

    def expect_weights(self, size: int) -> None:
        """Has a thread fault their memory in until packing starts. A virtual machine is slow at that."""
        self._arena = allocate(size + _SLAB, huge_pages=True)  # Alignment takes a little more.
        memory = self._arena.numpy()
        starts = deque(range(0, size, _SLAB))

        def touch() -> None:
            with contextlib.suppress(IndexError):
                while True:
                    memory[starts.popleft() :][: _SLAB : mmap.PAGESIZE] = 0

        thread = threading.Thread(target=touch, daemon=True)
        thread.start()
        self._before_packing = [starts.clear, thread.join]

    def pack(
        self,
        parts: Sequence[Source],
        format: WeightFormat,
        bias: Tensor | None = None,
        importance: Tensor | None = None,
    ) -> Weight:
        channels, columns = parts[0].shape
        source = cast(QuantizedSource, parts[0])
        table, order = (source.table, source.order) if format.imported else (None, None)
        columns = columns if order is None else len(order)
        if bias is not None:
            bias = torch.nn.functional.pad(bias.float(), (0, _whole_tiles(channels) - channels))
            bias = bias.view(len(parts), -1, _native.TILE).transpose(0, 1).contiguous()
        blocks = self._take(len(parts) * self.weight_bytes(channels, columns, format))
        weight = Weight(format, channels, columns, len(parts) == 2, blocks, bias, table=table, order=order)
        importance = torch.ones(columns, dtype=torch.float32) if importance is None else importance
        slab = _whole_tiles(_SLAB // columns + 1)
        for index, part in enumerate(parts):
            for first in range(0, channels, slab):
                if format.imported:
                    tiles = blocks.numpy().reshape(
                        -(-channels // _native.TILE), len(parts), -1, block_bytes(format)
                    )
                    slab_tiles = tiles[first // _native.TILE : (first + slab) // _native.TILE, index]
                    imported_blocks(
                        format, *cast(QuantizedSource, part).codes(slice(first, first + slab)), slab_tiles
                    )
                    continue
                rows = part[first : first + slab]
                if format.bits == 16:
                    rows = rows.to(format.dtype)
                stored = rows.contiguous().view(torch.uint8), _LAYOUTS[FLOATS[rows.dtype]]
                self._submit(_native.pack(*stored, importance, weight, _LAYOUTS[format], index, first))
        return weight

    def _take(self, size: int) -> Tensor:
        """Allocates a weight right behind the one before, so that prefetching runs on into it."""
        while self._before_packing:
            self._before_packing.pop(0)()
        if size > len(self._arena):
            self._arena = allocate(max(size, _ARENA), huge_pages=True)
        taken = self._arena[:size]
        self._arena = self._arena[size + -size % 64 :]
        return taken

    def new_cache(self, layers: int, heads: int, head_dim: int, pages: int, block_tables: Tensor) -> KVCache:
        # With huge pages, the first token of every head would make most of the pool resident.
        pool = allocate(layers * heads * pages * PAGE * self.cache_bytes(head_dim), huge_pages=False)
        keys, values = pool.view(self._cache_dtype).view(2, layers, heads, pages, -1)
        return KVCache(keys, values, block_tables, head_dim)

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        self._recording = []
        try:
            ops()
            parts: list[Callable[[], None]] = []
            for in_python, run in groupby(self._recording, callable):
                members: list[Any] = list(run)
                parts += members if in_python else [partial(self.native.run, _native.Program(members))]
            return parts[0] if len(parts) == 1 else partial(_run_in_order, parts)
        finally:
            self._recording = None

    def collective(self, exchange: Callable[[], None]) -> None:
        if self._recording is None:
            exchange()
        else:
            self._recording.append(exchange)

    def close(self) -> None:
        """Does nothing, since its collectives run in Python."""

    def _submit(self, op: _native.Op) -> None:
        if self._recording is None:
            self.native.run(_native.Program([op]))
        else:
            self._recording.append(op)

    def embed(self, weight: Weight, batch: ForwardBatch, out: Tensor, by_position: bool = False) -> None:
        self._submit(_native.embed(weight, _layout(weight.format), batch, out, by_position))

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, norm: Norm | None, out: Tensor, count: Tensor
    ) -> None:
        self._submit(_native.add_norm(residual, delta, norm, out, count))

    def norm_columns(self, x: Tensor, first: int, norm: Norm, count: Tensor) -> None:
        self._submit(_native.norm_columns(x, first, norm, count))

    def linear(
        self, x: Tensor, weight: Weight, out: Tensor, count: Tensor, activation: Activation = "none"
    ) -> None:
        function = _native.Activation.__members__[activation]
        for first, piece in weight.pieces():
            self._submit(
                _native.linear(x, piece, _layout(piece.format), out, first, count, function, self._may_round)
            )

    def experts(
        self,
        x: Tensor,
        router: Tensor,
        top_k: int,
        scoring: Scoring,
        up: Weight,
        down: Weight,
        out: Tensor,
        count: Tensor,
        activation: Activation,
    ) -> None:
        function = _native.Activation.__members__[activation]
        weights = (up, _layout(up.format), down, _layout(down.format))
        self._submit(
            _native.experts(
                x,
                router,
                top_k,
                _native.Scoring.__members__[scoring],
                *weights,
                out,
                count,
                function,
                self._may_round,
            )
        )

    def gate(self, x: Tensor, gates: Tensor, count: Tensor) -> None:
        self._submit(_native.gate(x, gates, count))

    def recur(
        self,
        x: Tensor,
        rule: DeltaRule,
        cache: StateCache,
        layer: int,
        batch: ForwardBatch,
        out: Tensor,
        commit: bool = False,
    ) -> None:
        self._submit(_native.recur(x, rule, cache.states[layer], cache.slots, batch, out, commit))

    def rope_store(
        self,
        qkv: Tensor,
        rope: Tensor | None,
        cache: KVCache,
        layer: int,
        batch: ForwardBatch,
        norm: Norm | None = None,
    ) -> None:
        self._submit(_native.rope_store(qkv, rope, cache, layer, batch, norm))

    def attend(
        self,
        qkv: Tensor,
        cache: KVCache,
        layer: int,
        batch: ForwardBatch,
        out: Tensor,
        window: int | None = None,
        scale: float | None = None,
    ) -> None:
        self._submit(_native.attend(qkv, cache, layer, batch, out, window or sys.maxsize, scale))

    def store_hidden(self, x: Tensor, cache: HiddenCache, batch: ForwardBatch, drafted: bool) -> None:
        self._submit(_native.store_hidden(x, cache, batch, drafted))

    def load_hidden(self, cache: HiddenCache, batch: ForwardBatch, out: Tensor) -> None:
        self._submit(_native.load_hidden(cache, batch, out))

    def convolve(
        self,
        x: Tensor,
        static: Tensor,
        dynamic: Tensor,
        side: int,
        previous: Tensor,
        out: Tensor,
        count: Tensor,
    ) -> None:
        self._submit(_native.convolve(x, static, dynamic, side, previous, out, count))

    def gather_logits(
        self,
        logits: Tensor,
        starts: Tensor | None,
        bias: Tensor | None,
        columns: Tensor | None,
        batch: ForwardBatch,
        out: Tensor,
    ) -> None:
        self._submit(_native.gather_logits(logits, starts, bias, columns, batch, out))

    def rescore(
        self,
        logits: Tensor,
        gates: Tensor,
        starts: Tensor,
        predecessor: Tensor,
        successors: Tensor,
        top_k: int,
        batch: ForwardBatch,
        out: Tensor,
    ) -> None:
        self._submit(_native.rescore(logits, gates, starts, predecessor, successors, top_k, batch, out))

    def propose(
        self,
        logits: Tensor,
        batch: ForwardBatch,
        sampler: Sampler,
        tokens: Tensor,
        scores: Tensor,
        target_ids: Tensor | None = None,
    ) -> None:
        self._submit(_native.propose(logits, batch, sampler, tokens, scores, target_ids))

    def grow(self, trees: DraftTrees, batch: ForwardBatch, sampler: Sampler, last: bool) -> None:
        self._submit(_native.grow(trees, batch, sampler, last))

    def accept(self, logits: Tensor, batch: ForwardBatch, sampler: Sampler) -> None:
        self._submit(_native.accept(logits, batch, sampler))

    def commit(self, cache: KVCache, batch: ForwardBatch) -> None:
        self._submit(_native.commit(cache, batch))

    def logprobs(self, logits: Tensor, batch: ForwardBatch, tokens: Tensor, values: Tensor) -> None:
        self._submit(_native.logprobs(logits, batch, tokens, values))
