"""What one request holds in a model's caches."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

from specfast.backends.state import PAGE


@dataclass(eq=False)
class BlockTable:
    """Lists the pages that one request holds in a pool."""

    salt: bytes = b""  # Only tables with the same salt share pages.
    lookahead: int = 0  # A page is shared only once this many tokens follow it, and its hash covers them.
    in_tool_loop: bool = False  # Whether its prompt is a chat that ends with a tool's result.
    pages: list[int] = field(default_factory=list)
    num_computed: int = 0  # The keys and values of this many leading tokens are in place.
    hashes: list[bytes] = field(default_factory=list)  # The leading pages, which are full, have one each.

    def hashable_pages(self, tokens: Sequence[int], stop: int) -> int:
        """Returns how many pages lie wholly before `stop` and depend only on these tokens."""
        return min(stop, len(tokens) - self.lookahead) // PAGE

    def next_hash(self, tokens: Sequence[int]) -> bytes:
        start = len(self.hashes) * PAGE
        page = array("q", tokens[start : start + PAGE + self.lookahead]).tobytes()
        return blake2b((self.hashes[-1] if self.hashes else self.salt) + page, digest_size=32).digest()
