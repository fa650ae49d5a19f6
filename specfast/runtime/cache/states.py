"""The states of recurrent layers, and snapshots of them for the prefix cache.

A snapshot is taken where a prompt's shared prefix ends, near the end of a prompt, and at the latest page
boundary of an answer.

A template may render a finished tool loop anew, without its reasoning. The next user turn then resumes from
where the loop began. So that snapshot is kept, while each step of the loop gives up those of the step before.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import torch

from specfast.backends.base import Backend
from specfast.backends.state import PAGE, StateCache, StateSlots
from specfast.models.cache import StateSpec
from specfast.runtime.block_table import BlockTable
from specfast.runtime.cache.base import Slots

# A chat template may end a prompt with this many tokens that the next turn's prompt does not have.
_GENERATION_PROMPT = 8
# A tool loop needs a snapshot where it began, one in its last prompt, and one in its last answer.
_FEWEST_SNAPSHOTS = 3


def state_slots(max_batch: int, prefix_cache: bool) -> int:
    """There is a state for each request and one more, and as many snapshots for the prefix cache."""
    states = max_batch + 1
    return states + max(states, _FEWEST_SNAPSHOTS) if prefix_cache else states


class _Snapshot(NamedTuple):
    slot: int
    length: int  # The state is the one after this many tokens.


@dataclass
class _Request:
    number: int = field(default_factory=count(1).__next__)
    slot: int | None = None  # This has the request's current state.
    source: _Snapshot | None = None  # The cached snapshot that the request resumes from.
    pending: _Snapshot | None = None  # A snapshot that a pass is to write, and that is not yet cached.
    shared_length: int = 0  # The length of the prefix that it has in common with a cached text.
    prompt_length: int = 0
    answer_key: bytes = b""  # The hash of the latest snapshot within its answer.
    previous_step: int | None = None  # In a tool loop, the number of the request that it resumed from.

    @property
    def snapshots(self) -> list[int]:
        return [snapshot.slot for snapshot in (self.source, self.pending) if snapshot]

    def snapshot_length(self, rows: range) -> int:
        """Returns after how many tokens a pass over these positions is to take its one snapshot, or 0."""
        if rows.start >= self.prompt_length - 1:
            candidates = [(rows.start // PAGE + 1) * PAGE]
        else:
            prompt_end = (self.prompt_length - _GENERATION_PROMPT) // PAGE * PAGE
            candidates = [prompt_end, self.shared_length]
            # The end of the shared prefix goes first if that prefix is most of the rest of the prompt.
            if self.shared_length - rows.start > prompt_end - self.shared_length:
                candidates.reverse()
        return next((length for length in candidates if length - 1 in rows), 0)


class StatePool:
    """A `SidePool` with a slot for each request's state and for each snapshot."""

    def __init__(
        self, spec: StateSpec, layers: int, backend: Backend, max_batch: int, prefix_cache: bool
    ) -> None:
        slots = state_slots(max_batch, prefix_cache)
        device = backend.device
        states = torch.empty(layers, slots, spec.heads, spec.head_size, dtype=torch.float32, device=device)
        self.device_table = torch.zeros(max_batch, len(StateSlots._fields), dtype=torch.int64, device=device)
        self.cache = StateCache(states, self.device_table)
        self.held: dict[BlockTable, _Request] = {}
        self._slots = Slots(slots)
        # For the slot of each snapshot, its request's number, or None if a user's turn starts there.
        self._taken_by: dict[int, int | None] = {}
        self._queue = backend.queue
        self._max_snapshots = slots - max_batch - 1

    def can_resume(self, table: BlockTable, hashes: Sequence[bytes]) -> Iterator[bool]:
        request = self.held.setdefault(table, _Request())
        # A chunk of a prompt is only matched up to its own end, so an earlier match may have been longer.
        request.shared_length = max(request.shared_length, len(hashes) * PAGE)
        return (key in self._slots.cached and self._can_hold_snapshot() for key in hashes)

    def _can_hold_snapshot(self) -> bool:
        """Says whether one more snapshot can be held, and still leave a slot for every request."""
        return sum(len(request.snapshots) for request in self.held.values()) < self._max_snapshots

    def resume(self, table: BlockTable) -> None:
        request = self.held[table]
        slot = self._slots.use(table.hashes[-1])
        request.source = _Snapshot(slot, table.num_computed)
        request.pending = None
        if table.in_tool_loop:
            request.previous_step = self._taken_by[slot]
            self._keep_start_of_turn(table)
        else:
            self._taken_by[slot] = None

    def _keep_start_of_turn(self, table: BlockTable) -> None:
        """Counts the snapshot where the table's tool loop began as recently used."""
        for key in reversed(table.hashes):
            if key in self._slots.cached and self._taken_by[self._slots.cached[key]] is None:
                self._slots.use(key)
                return

    def _evict_first(self, number: int) -> None:
        """Counts the snapshots of the request with this number as the least recently used."""
        for key, slot in list(self._slots.cached.items()):
            if self._taken_by[slot] == number:
                self._slots.cached.move_to_end(key, last=False)

    def _allocate(self) -> int:
        held = (slot for request in self.held.values() for slot in (request.slot, *request.snapshots))
        return next(self._slots.free(held))

    def prepare(self, table: BlockTable, req_index: int, rows: range, room: int, length: int) -> None:
        request = self.held.setdefault(table, _Request())
        if request.slot is None:
            request.slot = self._allocate()
            request.prompt_length = length
        if request.source and rows.start > request.source.length:
            request.source = None
        if request.pending and request.pending.length > rows.start:
            request.pending = None  # The last round accepted too few tokens to reach it.
        slots = StateSlots(request.source.slot if request.source else request.slot, request.slot)
        snapshot_length = request.snapshot_length(range(rows.start, rows.stop + room))
        if snapshot_length and not request.pending and self._can_hold_snapshot():
            request.pending = _Snapshot(self._allocate(), snapshot_length)
            slots = slots._replace(snapshot=request.pending.slot, snapshot_length=snapshot_length)
        self._queue.upload(self.device_table, slots, start=req_index * len(slots))

    def own_slot(self, table: BlockTable) -> int:
        """Returns the slot with the state of a request that has had a pass."""
        slot = self.held[table].slot
        assert slot is not None
        return slot

    def cache_blocks(self, table: BlockTable, new_hashes: int) -> None:
        request = self.held.get(table)
        if not request or not request.pending or request.pending.length > len(table.hashes) * PAGE:
            return
        slot, length = request.pending
        request.pending = None
        key = table.hashes[length // PAGE - 1]
        if key in self._slots.cached:
            return
        in_answer = length >= request.prompt_length
        self._slots.cached[key] = slot
        self._taken_by[slot] = request.number if in_answer or table.in_tool_loop else None
        if in_answer:  # Only the latest snapshot of an answer is worth its slot.
            self._slots.cached.pop(request.answer_key, None)
            request.answer_key = key
        elif request.previous_step:
            self._evict_first(request.previous_step)

    def release(self, table: BlockTable) -> None:
        self.held.pop(table, None)
