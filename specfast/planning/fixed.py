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
        self._speculate = speculate
        self._lookup = lookup
        self._proposer = proposer
        self._speculator = speculator or Speculator()
        self._nodes = speculate if isinstance(speculate, int) else _HEURISTIC_START
        if isinstance(speculate, Tree):
            self._nodes = speculate.nodes
        if isinstance(speculate, HeadSettings):
            self._nodes = speculate.bound[1]

    def reserved_rows(self, max_draft: int) -> int:
        """Returns the most output rows that the request needs in any pass of the next round."""
        if not self._nodes or not max_draft:
            return 1
        return 1 + max(self._nodes, self._speculator.block_size if isinstance(self._speculate, Tree) else 0)

    def draft(self, max_draft: int) -> Draft | None:
        """Returns the round's draft, which is at most `max_draft` tokens deep."""
        if not (depth := min(self._nodes, max_draft)):
            return None
        if self._proposer is None or not self._proposer.first_pass_rows:
            chain = self._proposer.guess(depth) if self._proposer else self._ngram_draft(depth)
            return Draft(Growth.CHAIN, len(chain), depth, chain) if chain else None
        if not (depth := self._proposer.begin(depth)):
            return None
        if not isinstance(self._speculate, Tree):
            return Draft(
                Growth.CHAIN,
                nodes=depth,
                depth=depth,
                proposer=self._proposer,
                reach=depth,
                passes=1 if self._speculator.single_pass else depth,
                has_head=isinstance(self._speculate, HeadSettings),
            )
        # A block drafter runs its whole block, as it was trained to.
        draft = Draft(
            Growth.LIKELIEST,
            self._nodes,
            depth,
            proposer=self._proposer,
            reach=self._speculator.block_size or depth,
        )
        if not self._speculator.single_pass:
            # Every pass is launched, needed or not, so a large tree grows wide rather than deep.
            draft.passes = min(self._nodes, self._speculator.block_size + 2 + math.isqrt(4 * self._nodes))
            draft.width = math.ceil(self._nodes / 4)
        return draft

    def _ngram_draft(self, depth: int) -> list[int]:
        return self._lookup.continuation(depth) if self._lookup.find() else []

    def advance(self, drafted: int, accepted: int) -> None:
        if self._speculate == "heuristic" and drafted:
            self._nodes = min(self._nodes + 2, MAX_DRAFT) if accepted == drafted else max(self._nodes - 1, 1)
