"""Drafts for every value of `speculate` but "auto": with one drafter, by a rule that times nothing."""

from specfast.drafters.base import Drafting, Proposer
from specfast.drafters.ngram import SuffixAutomaton
from specfast.planning.candidate_tree import likeliest_tree
from specfast.runtime.tree import NO_DRAFT, Draft
from specfast.settings import MAX_DRAFT, HeadSettings, Speculate, Tree

_HEURISTIC_START = 10


class FixedRule:
    def __init__(self, speculate: Speculate, tokens: list[int], proposer: Proposer | None) -> None:
        """Without a proposer, the drafts come from n-gram lookup in `tokens`."""
        self._speculate, self._tokens, self._proposer = speculate, tokens, proposer
        self._ngrams = SuffixAutomaton()
        self._length = speculate if isinstance(speculate, int) else _HEURISTIC_START
        if isinstance(speculate, Tree):
            self._length = speculate.nodes
        if isinstance(speculate, HeadSettings):
            self._length = speculate.bound[1]

    def reserved_rows(self, max_draft: int) -> int:
        """Returns the most output rows that the request needs in any pass of the next round."""
        if not max_draft:
            return 1
        if self._proposer and isinstance(self._speculate, Tree):  # A block drafter runs a whole block for it.
            return max(1 + self._length, self._proposer.first_pass_rows)
        return 1 + self._length

    def draft(self, max_draft: int) -> Drafting[Draft]:
        """Returns the round's draft, which is at most `max_draft` tokens deep."""
        if not (depth := min(self._length, max_draft)):
            return NO_DRAFT
        if self._proposer is None:
            self._ngrams.sync(self._tokens)
            return Draft.chain(self._ngrams.continuation(depth))
        if isinstance(self._speculate, Tree):
            return (yield from likeliest_tree(self._proposer, self._length, depth))
        return (yield from self._proposer.chain(depth))

    def advance(self, draft: Draft, accepted: int) -> None:
        if self._speculate == "heuristic" and draft.parents:
            whole = accepted == len(draft.parents)
            self._length = min(self._length + 2, MAX_DRAFT) if whole else max(self._length - 1, 1)
