"""Holds the planner's state for one request under `speculate="auto"`."""

from collections import deque

from specfast.backends.trees import LONGEST_MATCH
from specfast.drafters.base import Proposer
from specfast.drafters.ngram import Lookup
from specfast.planning.calibration import Calibration, Misses
from specfast.runtime.request_state import RequestState
from specfast.settings import MAX_DRAFT

NO_MATCH = LONGEST_MATCH + 1  # Stands for the length of the match where there is no draft from the host.


class RequestPlan:
    """Takes the place of a FixedRule. The planner makes its drafts, together with the other requests'.

    A chain from `Proposer.guess` is treated as an n-gram draft whose match has the length 0.
    """

    def __init__(self, request: RequestState, lookup: Lookup, proposer: Proposer | None) -> None:
        self._request = request
        self._lookup = lookup
        self.proposer = proposer or Proposer(request)  # The base class proposes nothing.
        self._proposers_draft: list[int] = []
        self.max_draft = 0  # The most draft tokens that the request can use in this round.
        self.match = NO_MATCH  # The length of this round's n-gram match.
        # The planner starts these two from the other requests' record, before the drafter's first pass.
        self.misses = Misses(0)
        self.recent_passes: deque[list[float]] = deque()  # Each has the probabilities of its nodes.
        self.saved = 0.0  # The plain rounds that drafting has saved, less what has paid for catching up.

    @property
    def written(self) -> int:
        return len(self._request.tokens) - len(self._request.prompt)

    def reserved_rows(self, max_draft: int) -> int:
        """Returns 1, since only the root is sure of a row. The planner shares out the spare ones."""
        return 1

    def index_text(self) -> None:
        """Lets lookup read the tokens so far. A long prompt must not hold up the first token."""
        if self.max_draft:
            self._lookup.sync()

    def find_match(self, calibration: Calibration) -> int:
        """Takes lookup's draft or the proposer's, whichever has more often been right. Returns `match`."""
        self.match = NO_MATCH
        if not self.max_draft:
            return NO_MATCH
        self.match = self._lookup.find() or NO_MATCH
        self.proposer.sync()
        if not self.proposer.first_pass_rows and (
            self.match == NO_MATCH or calibration.continues(0) > calibration.continues(self.match)
        ):
            self._proposers_draft = self.proposer.guess(min(self.max_draft, MAX_DRAFT))
            self.match = 0 if self._proposers_draft else self.match
        return self.match

    def ngram_draft(self, length: int) -> list[int]:
        if self.match == NO_MATCH:
            return []
        return self._lookup.continuation(length) if self.match else self._proposers_draft[:length]
