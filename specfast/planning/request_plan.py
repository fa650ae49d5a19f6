"""Holds the planner's state for one request under `speculate="auto"`."""

from specfast.backends.trees import LONGEST_MATCH
from specfast.drafters.base import Proposer
from specfast.drafters.ngram import SuffixAutomaton
from specfast.planning.calibration import Calibration
from specfast.settings import MAX_DRAFT

_TOLERATED_MISSES = 2  # A good drafter may miss this often in a row (7% on a new engine's first answers).
NO_GUESS = LONGEST_MATCH + 1  # This stands in for the length of a match where there is no guess.


class RequestPlan:
    """Takes the place of a FixedRule. The planner makes its drafts, together with the other requests'."""

    def __init__(self, tokens: list[int], proposer: Proposer | None) -> None:
        self._tokens, self._ngrams, self._own = tokens, SuffixAutomaton(), list[int]()
        # A proposer either ranks on the device, or guesses on the host as lookup does.
        self.ranker, self._guesser = (
            (proposer, None) if proposer and proposer.first_pass_rows else (None, proposer)
        )
        self.max_draft, self.match, self.new = 0, NO_GUESS, True
        self._misses = 0  # This many tokens in a row were none of the drafter's candidates.
        self.consecutive_misses = 0  # These are the ones beyond the few that a good drafter may have.
        self.saved = 0.0  # Drafting has saved this much time. Part of it may go into reading more context.

    def reserved_rows(self, max_draft: int) -> int:
        """Returns 1, since only the root is sure of a row. The planner shares out the spare ones."""
        return 1

    def start_round(self, max_draft: int, calibration: Calibration) -> int:
        """Finds the likelier guess, and returns its match. The request can use `max_draft` more draft tokens."""
        self.max_draft, self.match = max_draft, NO_GUESS
        if not max_draft:
            return NO_GUESS
        self._ngrams.sync(self._tokens)
        self.match = min(self._ngrams.match, LONGEST_MATCH) or NO_GUESS
        if proposer := self.ranker or self._guesser:
            proposer.sync()
        if self._guesser and (
            self.match == NO_GUESS or calibration.continues(0) > calibration.continues(self.match)
        ):
            self._own = self._guesser.guess(min(max_draft, MAX_DRAFT))
            self.match = 0 if self._own else self.match
        return self.match

    def count_miss(self, missed: bool) -> None:
        self._misses = self._misses + 1 if missed else 0
        self.consecutive_misses = max(self._misses - _TOLERATED_MISSES, 0)

    def guess(self, length: int) -> list[int]:
        if self.match == NO_GUESS:
            return []
        return self._ngrams.continuation(length) if self.match else self._own[:length]
