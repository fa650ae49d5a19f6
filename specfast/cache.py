"""A model's KV cache: one pool of pages, allocated once, who holds which, and which can be used again.

A full page is known by a hash of all tokens up to its end. Since a position's keys are the same bits
however they were computed, any sequence that starts with those tokens can share it.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np
import torch

from specfast.backends.base import Backend
from specfast.backends.state import NODES, PAGE, write
from specfast.models.config import Config


def pages_for(tokens: int) -> int:
    """Enough for so many tokens, and for a whole tree on top of the last."""
    return -(-(tokens + NODES) // PAGE)


def bytes_per_token(config: Config, backend: Backend) -> int:
    return config.layers * config.kv_heads * backend.cache_bytes(config.head_dim)


@dataclass(eq=False)
class Holding:
    """One sequence's share of a pool."""

    kind: bytes = b""  # pages are shared only within a kind
    pages: list[int] = field(default_factory=list)
    length: int = 0  # the leading tokens whose keys and values are in place
    keys: list[bytes] = field(default_factory=list)  # of the leading pages, which are no longer written

    def next_key(self, tokens: Sequence[int]) -> bytes:
        start = len(self.keys) * PAGE
        before = self.keys[-1] if self.keys else self.kind
        return blake2b(before + array("q", tokens[start : start + PAGE]).tobytes(), digest_size=32).digest()


class PagePool:
    """Which pages are free is worked out from the holdings, so no count can drift."""

    def __init__(
        self, config: Config, backend: Backend, tokens: int, context: int, lanes: int = 1, reuse: bool = False
    ) -> None:
        self.size, self._reuse = pages_for(tokens), reuse
        table = torch.full((lanes, pages_for(context)), -1, dtype=torch.int32, device=backend.device)
        self.cache = backend.new_cache(config.layers, config.kv_heads, config.head_dim, self.size, table)
        self._holdings: set[Holding] = set()
        self._known: OrderedDict[bytes, int] = OrderedDict()  # full pages, the least recently used first
        self._is_known = np.zeros(self.size, dtype=bool)
        self._in_table: list[list[int]] = [[] for _ in range(lanes)]

    def held(self) -> np.ndarray:
        """A bool for each page."""
        held = np.zeros(self.size, dtype=bool)
        for holding in list(self._holdings):
            held[holding.pages] = True
        return held

    def reserve(self, holding: Holding, entries: int, lane: int = 0) -> None:
        """Gives the holding room for so many entries, and points the lane's page table at it."""
        self._holdings.add(holding)
        if (needed := -(-entries // PAGE) - len(holding.pages)) > 0:
            holding.pages += self._take(needed)
        if holding.pages != self._in_table[lane]:
            self._in_table[lane] = []
            write(self.cache.table[lane], holding.pages)
            self._in_table[lane] = list(holding.pages)

    def _take(self, count: int) -> list[int]:
        held = self.held()
        # The lowest, so that the rest never becomes resident.
        taken: list[int] = np.flatnonzero(~(held | self._is_known))[:count].tolist()
        forgotten = []
        for key, page in self._known.items():
            if len(taken) == count:
                break
            if not held[page]:
                taken.append(page)
                forgotten.append(key)
        assert len(taken) == count, "more sequences were admitted than fit"
        for key in forgotten:
            self._is_known[self._known.pop(key)] = False
        return taken

    def adopt(self, holding: Holding, tokens: Sequence[int], stop: int) -> None:
        """Takes over the known pages that lie wholly before `stop`."""
        while self._known and (index := len(holding.keys)) < stop // PAGE:
            if (page := self._known.get(key := holding.next_key(tokens))) is None:
                break
            self._holdings.add(holding)
            holding.pages[index : index + 1] = [page]
            holding.keys.append(key)
            holding.length = max(holding.length, (index + 1) * PAGE)

    def publish(self, holding: Holding, tokens: Sequence[int]) -> None:
        """Makes the holding's full pages known."""
        while self._reuse and (index := len(holding.keys)) < min(holding.length, len(tokens)) // PAGE:
            if (key := holding.next_key(tokens)) not in self._known:
                self._is_known[holding.pages[index]] = True
                self._known[key] = holding.pages[index]
            holding.keys.append(key)

    def release(self, holding: Holding) -> None:
        """Its known pages stay until their room is needed, and the later ones go first."""
        keys, holding.length, holding.keys, holding.pages = holding.keys, 0, [], []
        self._holdings.discard(holding)
        for key in reversed(keys):
            if key in self._known:
                self._known.move_to_end(key)
