"""A model's KV cache: one pool of pages, allocated once, and who holds which."""

from dataclasses import dataclass, field

import numpy as np
import torch

from specfast.backends.base import Backend
from specfast.backends.state import NODES, PAGE, write
from specfast.models.config import Config

LANE = 0  # sequences take turns, so only one lane of the back end's tables is in use


def pages_for(tokens: int) -> int:
    """Enough for so many tokens, and for a whole tree on top of the last."""
    return -(-(tokens + NODES) // PAGE)


def bytes_per_token(config: Config, backend: Backend) -> int:
    return config.layers * config.kv_heads * backend.cache_bytes(config.head_dim)


@dataclass(eq=False)
class Holding:
    """One sequence's share of a pool."""

    pages: list[int] = field(default_factory=list)
    length: int = 0  # the leading tokens whose keys and values are in place


class PagePool:
    def __init__(self, config: Config, backend: Backend, tokens: int, context: int) -> None:
        table = torch.full((1, pages_for(context)), -1, dtype=torch.int32, device=backend.device)
        self.cache = backend.new_cache(
            config.layers, config.kv_heads, config.head_dim, pages_for(tokens), table
        )
        self._owners = np.zeros(pages_for(tokens), dtype=np.uint64)  # each page's id(holding), or 0
        self._holders: dict[Holding, None] = {}  # the least recently used first
        self._in_table: list[int] = []

    def free_pages(self) -> np.ndarray:
        return np.flatnonzero(self._owners == 0)

    def reserve(self, holding: Holding, entries: int) -> None:
        """Gives the holding room for so many entries, and points the page table at it.

        Where pages run out, idle sequences lose theirs and will compute them again.
        """
        self._holders[holding] = self._holders.pop(holding, None)
        needed = -(-entries // PAGE) - len(holding.pages)
        if needed > 0:
            while len(self.free_pages()) < needed:
                self.release(next(other for other in self._holders if other is not holding))
            taken = self.free_pages()[:needed]  # the lowest, so that the rest never becomes resident
            self._owners[taken] = id(holding)
            holding.pages += taken.tolist()
        if holding.pages != self._in_table:
            self._in_table = []
            write(self.cache.table[LANE], holding.pages)
            self._in_table = list(holding.pages)

    def release(self, holding: Holding) -> None:
        holding.length, holding.pages = 0, []
        self._owners[self._owners == id(holding)] = 0
        self._holders.pop(holding, None)
