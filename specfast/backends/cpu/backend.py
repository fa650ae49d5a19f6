"""The back end that runs the C++ kernels in csrc/. A captured pass is replayed by one native call."""

import contextlib
import inspect
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import Any, Concatenate, ParamSpec, cast

import numpy as np
import torch
from torch import Tensor

from specfast import _native
from specfast.backends.base import Activation, Backend, QuantizedSource, Source, Weight
from specfast.backends.cpu.blocks import held_format, import_rows
from specfast.backends.formats import FLOATS, WeightFormat
from specfast.backends.queue import Queue
from specfast.backends.state import PAGE, KVCache
from specfast.errors import SettingError

_SLAB = 1 << 21  # This many numbers are read from a checkpoint at a time.
_ARENA = 1 << 26  # This many bytes are mapped at a time, so that small weights share huge pages.

Arguments = ParamSpec("Arguments")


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


def _by_tiles(numbers: Tensor) -> Tensor:
    """Lays a number for each channel, [parts, channels], out as [tiles, parts, TILE]."""
    padded = torch.nn.functional.pad(numbers, (0, -numbers.shape[1] % _native.TILE))
    return padded.view(len(numbers), -1, _native.TILE).transpose(0, 1).contiguous()


def _forwarded(
    declared: Callable[Concatenate[Backend, Arguments], None], rounds: bool = False
) -> Callable[Concatenate["CpuBackend", Arguments], None]:
    """Returns a method that hands all the arguments of a `Backend` op to the native function of that name.

    An op that `rounds` is also told whether it may round its activations.
    """
    signature = inspect.signature(declared)
    native = getattr(_native, declared.__name__)

    def method(self: "CpuBackend", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        given = signature.bind(self, *args, **kwargs)
        given.apply_defaults()
        self._submit(native(*given.args[1:], *([self.may_round] if rounds else [])))

    return method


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

    def __init__(self, float32: bool, threads: int) -> None:
        """With `float32`, neither the cache nor any activation is rounded, but those of int8 and int4."""
        self.threads = threads
        self.queue = Queue(self.device)
        self.isa = _instruction_set()
        self.native = _native.Device(self.isa, threads)
        self._cache_dtype = torch.float32 if float32 else torch.float16
        self.may_round = not float32
        self._recording: list[_native.Op | Callable[[], None]] | None = None
        self._arena = torch.empty(0, dtype=torch.uint8)

    def weight_bytes(self, channels: int, columns: int, format: WeightFormat) -> int:
        blocks = -(-channels // _native.TILE) * -(-columns // _native.BLOCK)
        return blocks * _native.block_bytes(held_format(format))

    def cache_bytes(self, head_dim: int) -> int:
        return 2 * _whole_tiles(head_dim) * self._cache_dtype.itemsize

    def pack(
        self,
        parts: Sequence[Source],
        format: WeightFormat,
        bias: Tensor | None = None,
        importance: Tensor | None = None,
    ) -> Weight:
        weight = self.adopt(parts, format, bias)
        importance = torch.ones(weight.columns, dtype=torch.float32) if importance is None else importance
        slab = _whole_tiles(_SLAB // weight.columns + 1)
        for index, part in enumerate(parts):
            slabs = [slice(first, first + slab) for first in range(0, weight.channels, slab)]
            if format.imported:
                # NumPy lets go of the GIL while it reorders the codes.
                with ThreadPoolExecutor(self.threads) as pool:
                    list(pool.map(partial(import_rows, weight, index, cast(QuantizedSource, part)), slabs))
                continue
            for rows in slabs:
                values = part[rows].to(format.dtype) if format.bits == 16 else part[rows]
                stored = values.contiguous().view(torch.uint8), FLOATS[values.dtype]
                self._submit(_native.pack(*stored, importance, weight, index, rows.start))
        return weight

    def adopt(
        self, parts: Sequence[Source], format: WeightFormat, bias: Tensor | None, blocks: Tensor | None = None
    ) -> Weight:
        """Wraps already packed `blocks` in a Weight. Without them, it allocates blocks for `pack` to fill."""
        channels, columns = parts[0].shape
        sources = cast(Sequence[QuantizedSource], parts)
        table, order = (sources[0].table, sources[0].order) if format.imported else (None, None)
        columns = columns if order is None else len(order)
        if bias is not None:
            bias = _by_tiles(bias.float().reshape(len(parts), channels))
        factors = None
        if format.factored:
            factors = _by_tiles(torch.stack([cast(Tensor, source.factors) for source in sources]))
        if blocks is None:
            blocks = self._take(len(parts) * self.weight_bytes(channels, columns, format))
        return Weight(
            held_format(format),
            channels,
            columns,
            len(parts) == 2,
            blocks,
            bias,
            table=table,
            order=order,
            factors=factors,
        )

    def copy_to_huge_pages(self, data: Tensor) -> Tensor:
        """Copies packed bytes into the memory that `pack` would have used, on all threads."""
        copy = self._take(len(data))
        targets, sources = (np.array_split(each.numpy(), self.threads) for each in (copy, data))
        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(np.copyto, targets, sources))
        return copy

    def _take(self, size: int) -> Tensor:
        """Allocates a weight right behind the one before, so that prefetching runs on into it."""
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

    def linear(
        self, x: Tensor, weight: Weight, out: Tensor, count: Tensor, activation: Activation = "none"
    ) -> None:
        for first, piece in weight.pieces():
            self._submit(_native.linear(x, piece, out, first, count, activation, self.may_round))

    experts = _forwarded(Backend.experts, rounds=True)
    embed = _forwarded(Backend.embed)
    add_norm = _forwarded(Backend.add_norm)
    norm_columns = _forwarded(Backend.norm_columns)
    multiply = _forwarded(Backend.multiply)
    recur = _forwarded(Backend.recur)
    rope_store = _forwarded(Backend.rope_store)
    attend = _forwarded(Backend.attend)
    commit = _forwarded(Backend.commit)
    store_hidden = _forwarded(Backend.store_hidden)
    load_hidden = _forwarded(Backend.load_hidden)
    as_roots = _forwarded(Backend.as_roots)
    convolve = _forwarded(Backend.convolve)
    gather_logits = _forwarded(Backend.gather_logits)
    rescore = _forwarded(Backend.rescore)
    propose = _forwarded(Backend.propose)
    grow = _forwarded(Backend.grow)
    accept = _forwarded(Backend.accept)
    logprobs = _forwarded(Backend.logprobs)
