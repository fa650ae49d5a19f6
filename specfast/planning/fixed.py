"""Every `speculate` but "auto": one drafter, and a rule that times nothing."""

from typing import cast

from specfast.drafters.base import NO_DRAFT, Draft, Ranker
from specfast.drafters.lookup import Lookup
from specfast.drafters.model import ModelDrafter
from specfast.planning.guesses import likeliest_tree
from specfast.settings import MAX_DRAFT, AcceptanceHead, Speculate, Tree

_HEURISTIC_START = 10


class FixedRule:
    def __init__(self, speculate: Speculate, tokens: list[int], model: Ranker | None) -> None:
        self._speculate, self._model, self._drafter = speculate, model, model or Lookup(tokens)
        self._length = speculate if isinstance(speculate, int) else _HEURISTIC_START
        if isinstance(speculate, Tree):
            self._length = speculate.nodes

    def draft(self, room: int) -> Draft:
        """`room` is the most draft tokens that the request could still use."""
        if room == 0 or self._length == 0:
            return NO_DRAFT
        if isinstance(self._speculate, Tree) and self._model:
            return likeliest_tree(self._model, self._length, min(self._length, room))
        if isinstance(self._speculate, AcceptanceHead):
            return cast(ModelDrafter, self._model).judged_chain(self._speculate, room)
        return self._drafter.chain(min(self._length, room))

    def advance(self, draft: Draft, accepted: int, rows: int) -> None:
        self._drafter.advance(accepted)
        if self._speculate == "heuristic" and draft.parents:
            whole = accepted == len(draft.parents)
            self._length = min(self._length + 2, MAX_DRAFT) if whole else max(self._length - 1, 1)
