"""Every `speculate` but "auto": one drafter, and a rule that times nothing."""

from typing import cast

from specfast.drafters.base import NO_DRAFT, Draft, Ranker, Work
from specfast.drafters.lookup import Repeats
from specfast.drafters.model import ModelDrafter
from specfast.planning.guesses import likeliest_tree
from specfast.settings import MAX_DRAFT, AcceptanceHead, Speculate, Tree

_HEURISTIC_START = 10


class FixedRule:
    def __init__(self, speculate: Speculate, tokens: list[int], model: Ranker | None) -> None:
        self._speculate, self._tokens, self._model, self._repeats = speculate, tokens, model, Repeats()
        self._length = speculate if isinstance(speculate, int) else _HEURISTIC_START
        if isinstance(speculate, Tree):
            self._length = speculate.nodes
        if isinstance(speculate, AcceptanceHead):
            self._length = speculate.bound[1]

    def most_rows(self, room: int) -> int:
        """In any pass of the next round."""
        if not room:
            return 1
        if self._model and isinstance(self._speculate, Tree):  # a block drafter runs a whole block for it
            return max(1 + self._length, self._model.usual_rows)
        return 1 + self._length

    def draft(self, room: int) -> Work[Draft]:
        """`room` is the most draft tokens that the request could still use."""
        if not (depth := min(self._length, room)):
            return NO_DRAFT
        if self._model is None:
            self._repeats.follow(self._tokens)
            return Draft.chain(self._repeats.sequel(depth))
        if isinstance(self._speculate, Tree):
            return (yield from likeliest_tree(self._model, self._length, depth))
        if isinstance(self._speculate, AcceptanceHead):
            return (yield from cast(ModelDrafter, self._model).judged_chain(self._speculate, depth))
        return (yield from self._model.chain(depth))

    def advance(self, draft: Draft, accepted: int) -> None:
        if self._model:
            self._model.advance(accepted)
        if self._speculate == "heuristic" and draft.parents:
            whole = accepted == len(draft.parents)
            self._length = min(self._length + 2, MAX_DRAFT) if whole else max(self._length - 1, 1)
