"""Decides what to draft in each round of one request. Under "match", no decision can change a token."""

from specfast.drafters.base import NO_DRAFT, Draft, Drafter
from specfast.drafters.lookup import Lookup
from specfast.drafters.model import DraftModel, ModelDrafter
from specfast.models.decoder import Decoder
from specfast.settings import MAX_DRAFT, Settings, Tree

_HEURISTIC_START = 10
_REJECTION_CHAIN = 4  # "auto" under the rejection rule, where a length must not depend on the tokens
_TRUSTED_MATCH = 8  # a repeat of so many tokens is a better bet than the draft model, and free
# The chance of acceptance that makes a node worth a pass of the draft model (times the pass's
# relative cost), and worth a row. Fitted on SmolLM2 135M drafting for 1.7B; the optimum is flat.
_PASS = 5.0
_ROW = 0.2


class Planner:
    def __init__(
        self, settings: Settings, tokens: list[int], model: DraftModel | None, target: Decoder
    ) -> None:
        self._speculate = settings.speculate
        if self._speculate == "auto" and settings.acceptance == "rejection":
            self._speculate = _REJECTION_CHAIN
        self._lookup = Lookup(tokens)
        self._model = ModelDrafter(model, tokens, settings.temperature) if model else None
        self._drafter: Drafter = self._model or self._lookup
        self._pass_cost = model.decoder.weights.bytes_per_pass / target.weights.bytes_per_pass if model else 0
        self._cheap = target.backend.cheap_rows - 1
        self._heuristic = _HEURISTIC_START

    def draft(self, room: int) -> Draft:
        """`room` is the most draft tokens that the request could still use."""
        if room == 0 or self._speculate == 0:
            return NO_DRAFT
        if isinstance(self._speculate, Tree):
            return self._drafter.tree(self._speculate.nodes, room)
        if isinstance(self._speculate, int):
            return self._drafter.chain(min(self._speculate, room))
        if self._speculate == "heuristic":
            return self._drafter.chain(min(self._heuristic, room))
        return self._auto(room)

    def _auto(self, room: int) -> Draft:
        """Fills the rows that come almost free: from a long repeat, else from the draft model."""
        match = self._lookup.match()
        if self._model is None or match >= _TRUSTED_MATCH:
            return self._lookup.chain(min(match + 1, self._cheap, room))
        return self._model.tree(self._cheap, room, _PASS * self._pass_cost, _ROW)

    def advance(self, draft: Draft, path: list[int]) -> None:
        self._drafter.advance(path)  # one that sat the round out keeps nothing, and catches up later
        if draft.parents:
            whole = len(path) > len(draft.parents)
            self._heuristic = min(self._heuristic + 2, MAX_DRAFT) if whole else max(self._heuristic - 1, 1)

    def close(self) -> None:
        self._drafter.close()
