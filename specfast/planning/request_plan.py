"""Holds the planner's state for one request under `speculate="auto"`."""

from collections import deque

from specfast.backends.trees import LONGEST_MATCH
from specfast.drafters.base import Proposer
from specfast.drafters.ngram import Lookup
from specfast.planning.calibration import Calibration, Misses
from specfast.settings import MAX_DRAFT

NO_GUESS = LONGEST_MATCH + 1  # This stands in for the length of a match where there is no guess.


class RequestPlan:
    """Takes the place of a FixedRule. The planner makes its drafts, together with the other requests'."""

    def __init__(self, lookup: Lookup, proposer: Proposer | None) -> None:
        self._lookup, self._own = lookup, list[int]()
        # A proposer either ranks on the device, or guesses on the host as lookup does.
        self.ranker = proposer if proposer and proposer.first_pass_rows else None
        self._guesser = None if self.ranker else proposer
        self._prompt_length = len(lookup.tokens)
        self.max_draft, self.match = 0, NO_GUESS
        self.misses = Misses(0)  # The planner sets this, and the yields, before the drafter's first pass.
        self.yields: deque[list[float]] = deque()  # Each recent expansion has its children's chances.
        self.saved = 0.0  # Drafting has saved this much time. Part of it may go into reading more context.

    @property
    def written(self) -> int:
        return len(self._lookup.tokens) - self._prompt_length

    def reserved_rows(self, max_draft: int) -> int:
        """Returns 1, since only the root is sure of a row. The planner shares out the spare ones."""
        return 1

    def start_round(self, max_draft: int, calibration: Calibration) -> int:
        """Finds the likelier guess, and returns its match. `max_draft` more draft tokens are of use."""
        self.max_draft, self.match = max_draft, NO_GUESS
        if not max_draft:
            return NO_GUESS
        self.match = self._lookup.find() or NO_GUESS
        if proposer := self.ranker or self._guesser:
            proposer.sync()
        if self._guesser and (
            self.match == NO_GUESS or calibration.continues(0) > calibration.continues(self.match)
        ):
            self._own = self._guesser.guess(min(max_draft, MAX_DRAFT))
            self.match = 0 if self._own else self.match
        return self.match

    def guess(self, length: int) -> list[int]:
        if self.match == NO_GUESS:
            return []
        return self._lookup.continuation(length) if self.match else self._own[:length]
