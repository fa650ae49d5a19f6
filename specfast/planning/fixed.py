"""Drafts for every value of `speculate` but "auto": with one drafter, by a rule that times nothing."""

import math

from specfast.backends.trees import Growth
from specfast.drafters.base import Proposer
from specfast.drafters.drafting import Draft
from specfast.drafters.ngram import SuffixAutomaton
from specfast.settings import MAX_DRAFT, HeadSettings, Speculate, Tree

_HEURISTIC_START = 10


class FixedRule:
    def __init__(
        self, speculate: Speculate, tokens: list[int], proposer: Proposer | None, block: int
    ) -> None:
        """Without a proposer, the drafts come from n-gram lookup in `tokens`. `block` is its `block_size`."""
        self._speculate, self._tokens, self._proposer, self._block = speculate, tokens, proposer, block
        self._ngrams = SuffixAutomaton()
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
            guess = proposer.guess(depth) if proposer else self._lookup(depth)
            return Draft(Growth.CHAIN, len(guess), depth, guess) if guess else None
        reach = proposer.begin(depth)
        if not isinstance(self._speculate, Tree):
            asks, passes = isinstance(self._speculate, HeadSettings), 1 if self._block else reach
            return Draft(Growth.CHAIN, reach, reach, (), 0, proposer, reach, passes, 1, asks)
        if self._block:  # It runs its whole block, as it was trained to.
            return Draft(Growth.LIKELIEST, nodes, reach, (), 0, proposer, self._block)
        # Every pass is launched, needed or not, so a large tree grows wide rather than as deep as it could.
        passes = min(nodes, 2 + math.isqrt(4 * nodes))
        return Draft(Growth.LIKELIEST, nodes, reach, (), 0, proposer, reach, passes, -(-nodes // 4))

    def _lookup(self, depth: int) -> list[int]:
        self._ngrams.sync(self._tokens)
        return self._ngrams.continuation(depth)

    def advance(self, drafted: int, accepted: int) -> None:
        if self._speculate == "heuristic" and drafted:
            self._length = (
                min(self._length + 2, MAX_DRAFT) if accepted == drafted else max(self._length - 1, 1)
            )
