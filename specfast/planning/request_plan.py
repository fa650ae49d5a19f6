"""Holds the planner's state for one request under `speculate="auto"`."""

from collections import deque

from specfast.backends.trees import LONGEST_MATCH
from specfast.drafters.base import Proposer
from specfast.drafters.ngram import Lookup
from specfast.planning.calibration import Calibration, Misses
from specfast.runtime.request_state import RequestState
from specfast.settings import MAX_DRAFT

NO_GUESS = LONGEST_MATCH + 1  # Stands for the length of the match where there is no guess.


class RequestPlan:
    """Takes the place of a FixedRule. The planner makes its drafts, together with the other requests'."""

    def __init__(self, request: RequestState, lookup: Lookup, proposer: Proposer | None) -> None:
        self._request = request
        self._lookup = lookup
        self.drafter = proposer or Proposer(request)  # The base class runs no pass and guesses nothing.
        self._drafters_guess: list[int] = []
        self.max_draft = 0  # The most draft tokens that the request can use in this round.
        self.match = NO_GUESS  # The length of this round's n-gram match, or 0 if the guess is the drafter's.
        # The planner starts these two from the other requests' record, before the drafter's first pass.
        self.misses = Misses(0)
        self.recent_passes: deque[list[float]] = (
            deque()
        )  # The probabilities of the nodes that each one found.
        self.saved = (
            0.0  # The plain rounds that drafting has saved, less those that have paid for catching up.
        )

    @property
    def written(self) -> int:
        return len(self._request.tokens) - len(self._request.prompt)

    def reserved_rows(self, max_draft: int) -> int:
        """Returns 1, since only the root is sure of a row. The planner shares out the spare ones."""
        return 1

    def find_guess(self, calibration: Calibration) -> int:
        """Takes lookup's guess or a host drafter's, whichever has more often been right. Returns `match`."""
        self.match = NO_GUESS
        if not self.max_draft:
            return NO_GUESS
        self.match = self._lookup.find() or NO_GUESS
        self.drafter.sync()
        if not self.drafter.first_pass_rows and (
            self.match == NO_GUESS or calibration.continues(0) > calibration.continues(self.match)
        ):
            self._drafters_guess = self.drafter.guess(min(self.max_draft, MAX_DRAFT))
            self.match = 0 if self._drafters_guess else self.match
        return self.match

    def guess(self, length: int) -> list[int]:
        if self.match == NO_GUESS:
            return []
        return self._lookup.continuation(length) if self.match else self._drafters_guess[:length]
