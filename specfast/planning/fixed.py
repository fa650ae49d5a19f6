"""Drafts for every value of `speculate` but "auto": with one drafter, by a rule that times nothing."""

import math

from specfast.backends.trees import Growth
from specfast.drafters.base import Proposer, Speculator
from specfast.drafters.drafting import Draft
from specfast.drafters.ngram import Lookup
from specfast.settings import MAX_DRAFT, HeadSettings, Speculate, Tree

_HEURISTIC_START = 10


class FixedRule:
    def __init__(
        self, speculate: Speculate, lookup: Lookup, proposer: Proposer | None, speculator: Speculator | None
    ) -> None:
        """Without a proposer, the drafts come from lookup."""
        self._speculate, self._lookup, self._proposer = speculate, lookup, proposer
        self._block, self._single_pass = (
            (speculator.block_size, speculator.single_pass) if speculator else (0, False)
        )
        self._length = speculate if isinstance(speculate, int) else _HEURISTIC_START
        if isinstance(speculate, Tree):
            self._length = speculate.nodes
        if isinstance(speculate, HeadSettings):
            self._length = speculate.bound[1]

    def reserved_rows(self, max_draft: int) -> int:
        """Returns the most output rows that the request needs in any pass of the next round."""
        if not self._length or not max_draft:
            return 1
        return 1 + max(self._length, self._block if isinstance(self._speculate, Tree) else 0)

    def draft(self, max_draft: int) -> Draft | None:
        """Returns the round's draft, which is at most `max_draft` tokens deep."""
        if not self._length or not (depth := min(self._length, max_draft)):
            return None
        proposer, nodes = self._proposer, self._length
        if proposer is None or not proposer.first_pass_rows:
            guess = proposer.guess(depth) if proposer else self._looked_up(depth)
            return Draft(Growth.CHAIN, len(guess), depth, guess) if guess else None
        if not (reach := proposer.begin(depth)):
            return None
        if not isinstance(self._speculate, Tree):
            asks, passes = isinstance(self._speculate, HeadSettings), 1 if self._single_pass else reach
            return Draft(Growth.CHAIN, reach, reach, (), 0, proposer, reach, passes, 1, asks)
        if self._single_pass:  # It runs its whole block, as it was trained to.
            return Draft(Growth.LIKELIEST, nodes, reach, (), 0, proposer, self._block)
        # Every pass is launched, needed or not, so a large tree grows wide rather than as deep as it could.
        passes = min(nodes, self._block + 2 + math.isqrt(4 * nodes))
        return Draft(
            Growth.LIKELIEST, nodes, reach, (), 0, proposer, self._block or reach, passes, -(-nodes // 4)
        )

    def _looked_up(self, depth: int) -> list[int]:
        return self._lookup.continuation(depth) if self._lookup.find() else []

    def advance(self, drafted: int, accepted: int) -> None:
        if self._speculate == "heuristic" and drafted:
            self._length = (
                min(self._length + 2, MAX_DRAFT) if accepted == drafted else max(self._length - 1, 1)
            )
