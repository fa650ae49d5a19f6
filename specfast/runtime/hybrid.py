"""The caches of layers that need less than the whole text: sliding windows and recurrent states.

Each stands beside the pool of the other layers, and uses that pool's hashes. A prefix is only reused as far
as all of them can go on from it.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch

from specfast.backends.base import Backend
from specfast.backends.state import NODES, PAGE, StateCache, StateSlots
from specfast.models.config import ModelConfig
from specfast.runtime.block_table import BlockTable

# A chat template may end a prompt with this many tokens that the next turn's prompt does not have.
_GENERATION_PROMPT = 8


def _window(config: ModelConfig) -> int:
    return max((mixer.window or 0 for mixer in config.mixers), default=0)


def window_pages(config: ModelConfig, max_batch: int, max_rows: int) -> int:
    """Returns the most pages that sliding layers hold: for each request, one more, and one pass."""
    return (max_batch + 1) * ((_window(config) + NODES) // PAGE + 3) + max_rows // PAGE


def state_slots(max_batch: int, prefix_cache: bool) -> int:
    """There is a state for each request and one more, and as many snapshots for the prefix cache."""
    return (max_batch + 1) * (1 + prefix_cache)


class _Slots:
    """Hands out numbered places. One that is cached under a hash is only taken when no other is free."""

    def __init__(self, size: int) -> None:
        self._size, self.cached = size, OrderedDict[bytes, int]()

    def free(self, held: Iterable[int]) -> Iterator[int]:
        busy = set(held)
        yield from sorted(set(range(self._size)) - busy - set(self.cached.values()))
        for key in [key for key, slot in self.cached.items() if slot not in busy]:
            yield self.cached.pop(key)

    def use(self, key: bytes) -> int:
        self.cached.move_to_end(key)
        return self.cached[key]


class WindowPool:
    """Holds the sliding layers' pages. A request gives back those that it no longer sees."""

    def __init__(self, config: ModelConfig, backend: Backend, pages: int, tables: torch.Tensor) -> None:
        self.cache = backend.new_cache(
            sum(config.windowed), config.kv_heads, config.head_dim, pages, torch.zeros_like(tables)
        )
        self._window, self._pages, self._queue = _window(config), _Slots(pages), backend.queue
        self.held: dict[BlockTable, dict[int, int]] = {}  # A table's pages go by their index in it.
        self._on_device: dict[int, dict[int, int]] = {}
        self._free: list[int] = []  # These were found ahead of need, since finding any takes long.

    def _first_seen(self, position: int) -> int:
        return max(position + 1 - self._window, 0) // PAGE

    def usable(self, table: BlockTable, hashes: Sequence[bytes]) -> Iterator[bool]:
        """Says for each page's hash whether a request can go on behind that page."""
        missing = -1
        for index, key in enumerate(hashes):
            missing = missing if key in self._pages.cached else index
            yield missing < self._first_seen((index + 1) * PAGE)

    def resume(self, table: BlockTable) -> None:
        seen = range(self._first_seen(table.num_computed), len(table.hashes))
        self.held[table] = {index: self._pages.use(table.hashes[index]) for index in seen}

    def prepare(self, table: BlockTable, req_index: int, rows: range, room: int, length: int) -> None:
        wanted = range(self._first_seen(rows.start), -(-(rows.stop + room) // PAGE))
        own = self.held[table] = {
            index: page for index, page in self.held.get(table, {}).items() if index in wanted
        }
        if len(missing := [index for index in wanted if index not in own]) > len(self._free):
            free = self._pages.free(page for each in self.held.values() for page in each.values())
            self._free = list(islice(free, len(missing) + 2 * len(self.held)))
        own.update(zip(missing, self._free[: len(missing)], strict=True))
        del self._free[: len(missing)]
        if own != self._on_device.pop(req_index, None):
            tables = self.cache.block_tables
            self._queue.upload(
                tables, [own[index] for index in wanted], start=req_index * tables.shape[1] + wanted.start
            )
        self._on_device[req_index] = dict(own)

    def keep(self, table: BlockTable, new_hashes: int) -> None:
        """Enters the table's latest hashed pages into the prefix cache, and gives back those out of sight."""
        own, first = self.held.get(table, {}), self._first_seen(table.num_computed)
        for index in range(len(table.hashes) - new_hashes, len(table.hashes)):
            if index in own:
                self._pages.cached.setdefault(table.hashes[index], own[index])
                self._pages.use(table.hashes[index])
        for index in [index for index in own if index < first]:
            del own[index]

    def release(self, table: BlockTable) -> None:
        self.held.pop(table, None)


@dataclass
class _State:
    own: int | None = None
    source: int | None = None  # A pass starts from this snapshot
    resumed: int = 0  # if it starts at this position.
    snapshot: tuple[int, int] | None = None  # This slot is to get the state after so many tokens.
    shared: int = 0  # Another text has this many tokens in common with this one.
    prompt: int = 0
    latest: list[bytes] = field(default_factory=list)  # This names the last snapshot within its answer.


def _mark(state: _State, rows: range) -> int:
    """Returns after how many tokens a pass over these positions is to take its one snapshot, or 0."""
    if rows.start >= state.prompt - 1:
        marks = [(rows.start // PAGE + 1) * PAGE]
    else:
        end = (state.prompt - _GENERATION_PROMPT) // PAGE * PAGE
        # If the pass reaches both, it takes the place of the parting only if most of its text is shared.
        mostly_shared = state.shared - rows.start > end - state.shared
        marks = [state.shared, end] if mostly_shared else [end, state.shared]
    return next((each for each in marks if each - 1 in rows), 0)


class StatePool:
    """Holds the recurrent layers' states, and snapshots of them for the prefix cache.

    A snapshot is taken where a prompt parts from a cached text, near the end of a prompt, and at the latest
    page boundary of an answer.
    """

    def __init__(self, config: ModelConfig, backend: Backend, max_batch: int, prefix_cache: bool) -> None:
        layers, slots = config.recurrences, state_slots(max_batch, prefix_cache)
        shape = len(layers), slots, layers[0].value_heads, layers[0].state_size
        table = torch.zeros(max_batch, len(StateSlots._fields), dtype=torch.int64, device=backend.device)
        self.cache = StateCache(torch.empty(shape, dtype=torch.float32, device=backend.device), table)
        self._slots, self._queue, self._spare = _Slots(slots), backend.queue, slots - max_batch - 1
        self.held: dict[BlockTable, _State] = {}

    def usable(self, table: BlockTable, hashes: Sequence[bytes]) -> Iterator[bool]:
        state = self.held.setdefault(table, _State())
        state.shared = max(state.shared, len(hashes) * PAGE)  # A chunk looks no further than its own end.
        return (key in self._slots.cached and self._has_spare() for key in hashes)

    def _has_spare(self) -> bool:
        """Says whether one more snapshot can be held, and still leave a slot for every request."""
        return (
            sum((each.source is not None) + bool(each.snapshot) for each in self.held.values()) < self._spare
        )

    def resume(self, table: BlockTable) -> None:
        state = self.held[table]
        state.source, state.resumed, state.snapshot = (
            self._slots.use(table.hashes[-1]),
            table.num_computed,
            None,
        )

    def _take(self) -> int:
        held = (
            slot
            for each in self.held.values()
            for slot in (each.own, each.source, each.snapshot and each.snapshot[0])
        )
        return next(self._slots.free(slot for slot in held if slot is not None))

    def prepare(self, table: BlockTable, req_index: int, rows: range, room: int, length: int) -> None:
        state = self.held.setdefault(table, _State())
        if state.own is None:
            state.own, state.prompt = self._take(), length
        if rows.start > state.resumed:
            state.source = None
        mark = _mark(state, range(rows.start, rows.stop + room))
        if state.snapshot and state.snapshot[1] > rows.start:
            state.snapshot = None  # The last round stopped short of it.
        slots = StateSlots(state.own if state.source is None else state.source, state.own)
        if mark and not state.snapshot and self._has_spare():
            state.snapshot = self._take(), mark
            slots = slots._replace(snapshot=state.snapshot[0], snapshot_length=mark)
        self._queue.upload(self.cache.slots, slots, start=req_index * len(slots))

    def keep(self, table: BlockTable, new_hashes: int) -> None:
        """Enters a snapshot that has been taken into the prefix cache."""
        if (
            not (state := self.held.get(table))
            or not state.snapshot
            or state.snapshot[1] > len(table.hashes) * PAGE
        ):
            return
        (slot, length), state.snapshot = state.snapshot, None
        if (key := table.hashes[length // PAGE - 1]) not in self._slots.cached:
            self._slots.cached[key] = slot
            if length >= state.prompt:
                for earlier in state.latest:
                    self._slots.cached.pop(earlier, None)
                state.latest = [key]

    def release(self, table: BlockTable) -> None:
        self.held.pop(table, None)
