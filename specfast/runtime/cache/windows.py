"""The pages of sliding layers."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from specfast.backends.base import Backend
from specfast.backends.state import NODES, PAGE
from specfast.models.cache import KVSpec
from specfast.runtime.block_table import BlockTable
from specfast.runtime.cache.base import Slots


def window_pages(window: int, max_batch: int, max_rows: int) -> int:
    """Returns the most pages that sliding layers hold: a window for each request and one more, and a pass."""
    return (max_batch + 1) * ((window + NODES) // PAGE + 3) + max_rows // PAGE


class WindowPool:
    """A `SidePool` in which a request gives back the pages that have left its window."""

    def __init__(self, spec: KVSpec, layers: int, backend: Backend, pages: int, block_tables: Tensor) -> None:
        assert spec.window
        self.device_table = torch.zeros_like(block_tables)
        self.cache = spec.allocate(backend, layers, pages, self.device_table)
        self.held: dict[BlockTable, dict[int, int]] = {}  # A request's pages go by their index in its text.
        self._window = spec.window
        self._pages = Slots(pages)
        self._queue = backend.queue
        self._on_device: dict[int, dict[int, int]] = {}
        self._free: list[int] = []  # These were found ahead of need, since finding any takes long.

    def _first_seen(self, position: int) -> int:
        """Returns the index of the first page that a row at this position sees."""
        return max(position + 1 - self._window, 0) // PAGE

    def can_resume(self, table: BlockTable, hashes: Sequence[bytes]) -> Iterator[bool]:
        last_missing = -1
        for index, key in enumerate(hashes):
            if key not in self._pages.cached:
                last_missing = index
            yield last_missing < self._first_seen((index + 1) * PAGE)

    def resume(self, table: BlockTable) -> None:
        seen = range(self._first_seen(table.num_computed), len(table.hashes))
        self.held[table] = {index: self._pages.use(table.hashes[index]) for index in seen}

    def prepare(self, table: BlockTable, req_index: int, rows: range, room: int, length: int) -> None:
        wanted = range(self._first_seen(rows.start), -(-(rows.stop + room) // PAGE))
        pages = {index: page for index, page in self.held.get(table, {}).items() if index in wanted}
        self.held[table] = pages
        missing = [index for index in wanted if index not in pages]
        if len(missing) > len(self._free):
            free = self._pages.free(page for held in self.held.values() for page in held.values())
            self._free = list(islice(free, len(missing) + 2 * len(self.held)))
        pages.update(zip(missing, self._free[: len(missing)], strict=True))
        del self._free[: len(missing)]
        if pages != self._on_device.pop(req_index, None):
            start = req_index * self.device_table.shape[1] + wanted.start
            self._queue.upload(self.device_table, [pages[index] for index in wanted], start=start)
        self._on_device[req_index] = dict(pages)

    def cache_blocks(self, table: BlockTable, new_hashes: int) -> None:
        pages = self.held.get(table, {})
        for index in range(len(table.hashes) - new_hashes, len(table.hashes)):
            if index in pages:
                self._pages.cached.setdefault(table.hashes[index], pages[index])
                self._pages.use(table.hashes[index])
        first_seen = self._first_seen(table.num_computed)
        for index in [index for index in pages if index < first_seen]:
            del pages[index]

    def release(self, table: BlockTable) -> None:
        self.held.pop(table, None)
