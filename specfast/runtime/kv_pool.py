"""A model's KV cache: one pool of pages, a block table for each request, and the prefix cache.

A full page is known by a hash of all tokens up to its end. Since a position's keys are the same bits
however they were computed, any request that starts with those tokens can share the page.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from specfast.backends.base import Backend
from specfast.backends.state import MAX_OUTPUTS, NODES, PAGE, KVCache, StateCache
from specfast.models.cache import CacheSpec, KVSpec, ModelCache, StateSpec
from specfast.models.config import ModelConfig
from specfast.runtime.block_table import BlockTable
from specfast.runtime.cache.base import SidePool
from specfast.runtime.cache.states import StatePool, state_slots
from specfast.runtime.cache.windows import WindowPool, window_pages

_AHEAD = 2  # Looking for free pages also finds this many for each other request.


def pages_for(tokens: int) -> int:
    """Returns the number of pages that hold this many tokens and a whole tree behind them."""
    return -(-(tokens + NODES) // PAGE)


def bytes_per_token(config: ModelConfig, backend: Backend) -> int:
    return sum(spec.bytes_per_token(backend) for spec in config.kv_specs)


def _pages_of(spec: KVSpec, pages: int, max_batch: int, max_rows: int) -> int:
    """Returns the pages of a layer. Given the `max_rows` of a pass, a sliding one may need fewer than all."""
    return min(pages, window_pages(spec.window, max_batch, max_rows)) if spec.window and max_rows else pages


def pool_bytes(
    config: ModelConfig, backend: Backend, pages: int, max_batch: int, prefix_cache: bool, max_rows: int
) -> int:
    """Returns the memory that the layers' caches take in a `KVPool` with these arguments."""
    total = 0
    for spec, layers in Counter(config.cache_specs).items():
        if isinstance(spec, KVSpec):
            size = _pages_of(spec, pages, max_batch, max_rows) * PAGE * spec.bytes_per_token(backend)
        else:
            size = state_slots(max_batch, prefix_cache) * spec.state_bytes
            size += min(max_rows, max_batch * NODES, MAX_OUTPUTS) * spec.input_width * backend.dtype.itemsize
        total += layers * size
    return total


class KVPool:
    """Hands out pages. Which ones are free follows from the block tables, so no count can drift."""

    def __init__(
        self,
        config: ModelConfig,
        backend: Backend,
        pages: int,
        context: int,
        max_batch: int = 1,
        prefix_cache: bool = False,
        max_rows: int = 0,
    ) -> None:
        """Given the `max_rows` of a pass, sliding layers get a side pool wherever that is smaller."""
        self.size = pages
        self.side_pools: list[SidePool] = []
        self._prefix_cache = prefix_cache
        self._queue = backend.queue
        tables = torch.full((max_batch, pages_for(context)), -1, dtype=torch.int32, device=backend.device)

        def allocate(spec: CacheSpec, layers: int) -> KVCache | StateCache:
            side_pool: StatePool | WindowPool
            if isinstance(spec, StateSpec):
                side_pool = StatePool(spec, layers, backend, max_batch, prefix_cache)
            elif (needed := _pages_of(spec, pages, max_batch, max_rows)) < pages:
                side_pool = WindowPool(spec, layers, backend, needed, tables)
            else:
                return spec.allocate(backend, layers, pages, tables)
            self.side_pools.append(side_pool)
            return side_pool.cache

        self.cache = ModelCache(config.cache_specs, allocate, tables)
        self._tables: set[BlockTable] = set()
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # The least recently used page comes first.
        self._is_cached = np.zeros(self.size, dtype=bool)
        self._free: list[int] = []  # These pages were found free ahead of need, since finding any takes long.
        self._on_device: list[list[int]] = [[] for _ in range(max_batch)]

    def held(self) -> np.ndarray:
        """Returns for each page whether a request holds it."""
        held = np.zeros(self.size, dtype=bool)
        for table in list(self._tables):
            held[table.pages] = True
        return held

    def shared_pages(self, salt: bytes, tokens: Sequence[int], stop: int) -> int:
        """Returns how many of the pages that `match_prefix` would find are held by requests already."""
        table = BlockTable(salt)
        held = self.held()
        self.match_prefix(table, tokens, stop)
        self._forget(table)
        return int(held[table.pages].sum())

    def try_reserve(self, table: BlockTable, entries: int, req_index: int) -> bool:
        """Works like `reserve`, unless the other requests leave too few pages."""
        needed = -(-entries // PAGE) - len(table.pages)
        if needed > len(self._free) and needed > self.size - self.held().sum():
            return False
        self.reserve(table, entries, req_index)
        return True

    def reserve(self, table: BlockTable, entries: int, req_index: int = 0) -> None:
        """Gives the table room for this many entries, and copies it to the request's slot on the device."""
        self._tables.add(table)
        if (needed := -(-entries // PAGE) - len(table.pages)) > 0:
            table.pages += self._allocate(needed)
        if table.pages != self._on_device[req_index]:
            self._on_device[req_index] = []
            tables = self.cache.block_tables
            self._queue.upload(tables, table.pages, start=req_index * tables.shape[1])
            self._on_device[req_index] = list(table.pages)

    def prepare(self, table: BlockTable, req_index: int, rows: range, room: int = 0, length: int = 0) -> None:
        """Readies the side pools for a pass over `rows` and `room` nodes, in a text of that length."""
        for pool in self.side_pools:
            pool.prepare(table, req_index, rows, room, length)

    def _forget(self, table: BlockTable) -> None:
        self._tables.discard(table)
        for pool in self.side_pools:
            pool.release(table)

    def _allocate(self, count: int) -> list[int]:
        if len(self._free) < count:
            self._free = self._find_free(count + _AHEAD * (len(self._tables) - 1))
        assert len(self._free) >= count, "more requests were admitted than fit"
        taken = self._free[:count]
        self._free = self._free[count:]
        return taken

    def _find_free(self, count: int) -> list[int]:
        """Returns up to `count` free pages, and evicts cached ones where there are too few."""
        held = self.held()
        # The lowest free pages go first, so that the rest never become resident.
        taken: list[int] = np.flatnonzero(~(held | self._is_cached))[:count].tolist()
        evicted = []
        for key, page in self._cached.items():
            if len(taken) == count:
                break
            if not held[page]:
                taken.append(page)
                evicted.append(key)
        for key in evicted:
            self._is_cached[self._cached.pop(key)] = False
        return taken

    def match_prefix(self, table: BlockTable, tokens: Sequence[int], stop: int) -> None:
        """Adds to the table the cached pages that match the tokens and lie wholly before `stop`."""
        known = len(table.hashes)
        # A side pool may refuse some of the hashes, and then they go to a copy first.
        ahead = replace(table, hashes=list(table.hashes)) if self.side_pools else table
        while (
            self._cached
            and len(ahead.hashes) < table.hashable_pages(tokens, stop)
            and (key := ahead.next_hash(tokens)) in self._cached
        ):
            ahead.hashes.append(key)
        found = len(ahead.hashes)
        if found > known and self.side_pools:
            found = self._resumable_pages(table, ahead.hashes)
        if found > known:
            self._tables.add(table)
            table.hashes = ahead.hashes[:found]
            table.num_computed = max(table.num_computed, found * PAGE)
            table.pages[known:found] = [self._cached[key] for key in table.hashes[known:]]
            for pool in self.side_pools:
                pool.resume(table)

    def _resumable_pages(self, table: BlockTable, hashes: Sequence[bytes]) -> int:
        """Returns the most of these pages behind which all side pools can continue, or 0 if none is new."""
        answers = zip(*(pool.can_resume(table, hashes) for pool in self.side_pools), strict=True)
        pages = max((count for count, can in enumerate(answers, start=1) if all(can)), default=0)
        return pages if pages * PAGE > table.num_computed else 0

    def cache_blocks(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """Enters the table's full pages into the prefix cache."""
        full = table.hashable_pages(tokens, table.num_computed)
        before = len(table.hashes)
        while self._prefix_cache and (index := len(table.hashes)) < full:
            if (key := table.next_hash(tokens)) not in self._cached:
                self._is_cached[table.pages[index]] = True
                self._cached[key] = table.pages[index]
            table.hashes.append(key)
        for pool in self.side_pools:
            pool.cache_blocks(table, len(table.hashes) - before)

    def release(self, table: BlockTable) -> None:
        """Empties the table. Its cached pages stay until their room is needed, and the last go first."""
        hashes = table.hashes
        table.num_computed = 0
        table.hashes = []
        table.pages = []
        self._forget(table)
        self._free = []
        for key in reversed(hashes):
            if key in self._cached:
                self._cached.move_to_end(key)
