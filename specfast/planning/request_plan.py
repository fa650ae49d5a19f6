"""Holds the planner's state for one request under `speculate="auto"`."""

from specfast.drafters.base import Proposer
from specfast.drafters.ngram import SuffixAutomaton
from specfast.planning.calibration import NgramMatch
from specfast.planning.candidate_tree import CandidateTree, Node
from specfast.planning.stats import PlannerStats
from specfast.runtime.tree import Draft
from specfast.settings import MAX_DRAFT


class RequestPlan:
    """Takes the place of a FixedRule. The planner makes its drafts, together with the other requests'."""

    def __init__(self, stats: PlannerStats, tokens: list[int], proposer: Proposer | None) -> None:
        self._stats, self._tokens, self.proposer = stats, tokens, proposer
        self._ngrams = SuffixAutomaton()
        self.tree, self.max_draft = CandidateTree(stats.calibration, 0), 0
        self.saved = 0.0  # Drafting has saved this much time. Part of it may go into reading more context.
        self.share, self.spent = 1.0, 0.0  # These are its share of this round, and the round's whole time.

    def reserved_rows(self, max_draft: int) -> int:
        """Returns 1, since only the root is sure of a row. The planner shares out the spare ones."""
        return 1

    def start_round(self, max_draft: int) -> None:
        """Starts a candidate tree from n-gram lookup. The request can use `max_draft` more draft tokens."""
        ngrams, depth, self.max_draft = self._ngrams, min(max_draft, MAX_DRAFT), max_draft
        ngrams.sync(self._tokens)
        self.tree = CandidateTree(self._stats.calibration, depth, ngrams.continuation(depth), ngrams.match)

    def expected_gain(self, node: Node, row_price: float) -> float:
        return self._stats.expected_gain(node.chance, row_price) * self.tree.unexplained(node.path)

    def advance(self, draft: Draft, accepted: int) -> None:
        """Learns from the tokens that the round has added to the text."""
        ngrams = self._ngrams
        gained = tuple(self._tokens[len(ngrams.tokens) :])
        for depth, token in enumerate(gained):
            match = NgramMatch(ngrams.continuation(1)[0], ngrams.match) if ngrams.match else None
            self._stats.calibration.learn(token, self.tree.ranking(gained[:depth]), match)
            ngrams.add(token)
        self.saved += self.share * (len(gained) - self.spent)
