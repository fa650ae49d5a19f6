"""Holds what the planner has learnt, over all requests of an engine, and learns from each round."""

import math
from collections import defaultdict, deque
from statistics import fmean
from typing import Any

import numpy as np

from specfast.backends.state import NODES
from specfast.backends.trees import LONGEST_MATCH
from specfast.drafters.base import Speculator
from specfast.drafters.drafting import Draft
from specfast.planning.calibration import Calibration, Misses, NgramToken, TopK
from specfast.planning.costs import CostModel, PassCosts
from specfast.planning.host import HostCosts
from specfast.planning.request_plan import RequestPlan
from specfast.planning.round import Plan
from specfast.runtime.graph_runner import paid_rows
from specfast.runtime.target import Outcome, TargetConfig, Verified
from specfast.runtime.timeline import Timeline

_PROBE_SHARE = 0.02  # The share of the time that goes into testing a drafter that does not seem to pay.
_RECENT = 16  # The number of the drafter's recent passes that predict its next one.
_CHILDREN = NODES // _RECENT  # The probabilities kept of one top-k list, so that all fit in a COST_TABLE.
_LENGTHS = 8  # The number of recent answers that predict the next one's length.
_USUAL_LENGTH = 48  # The length that a new engine expects of an answer.
_MOST_SAMPLED = 8  # To save host time, the calibration learns from only this many requests of a round.
_PASS_STEP = 2  # The most that the limit on the drafter's passes rises in a round.
_RATE = 0.1  # The weight of a new value in the moving averages of this file.


class PlannerStats:
    """Starts from priors, which follow from the sizes of the two models."""

    def __init__(self, config: TargetConfig, speculator: Speculator, overlaps: bool) -> None:
        self.buckets = config.buckets
        self.block_size = speculator.block_size
        self.single_pass = speculator.single_pass

        # What things cost.
        self.costs = CostModel(
            config.cheap_rows, max(speculator.bytes_per_pass / config.bytes_per_pass, 0.001)
        )
        self.host = HostCosts(overlaps)
        # The time of a drafter's later pass over that of a first with as many rows.
        expansion = speculator.bytes_per_expansion
        self.later_pass_share = expansion / max(speculator.bytes_per_pass, expansion) if expansion else 1.0
        self.idle_share = 0.1  # The time of a later pass with no row over that of one with a row.

        # What drafting gains.
        self.calibration = Calibration()
        self.rates: dict[int, float] = defaultdict(lambda: 1.0)  # The last round's R, by the batch's size.
        self.node_probabilities = 1 / np.arange(1.0, NODES + 1) ** 0.7  # Means of a tree's likeliest nodes.
        # The probabilities of the likeliest nodes that each recent first pass has found, in any request.
        self.recent_passes = deque([self._prior_pass(0.9, 0.05)], maxlen=_RECENT)
        # The probabilities of the children that each recently expanded node has had. These are the same
        # thing, unless a first pass covers a whole block.
        self.recent_expansions = (
            deque([[0.9, 0.05, 0, 0]], maxlen=_RECENT) if self.block_size else self.recent_passes
        )
        self._lengths = deque([_USUAL_LENGTH], maxlen=_LENGTHS)

        self.probe_budget = 0.0  # The plain rounds that may go into testing a drafter that seems not to pay.
        self.passes = 6.0  # The limit on the drafter's passes in a round. The last ones may be idle.
        self._rounds = 0

    def learn_length(self, tokens: int, cut_short: bool) -> None:
        """Takes in an answer's length. One that reached its limit says nothing against a long one."""
        self._lengths.append(max(tokens, _USUAL_LENGTH) if cut_short else tokens)

    def tokens_left(self, written: int) -> float:
        """Returns how long an answer should go on, if it is like the latest ones that got as far."""
        longer = [length - written for length in self._lengths or [_USUAL_LENGTH] if length > written]
        return fmean(longer) if longer else written

    def init_request(self, request: RequestPlan) -> None:
        """Starts a request from the others' record. A poor record is mixed with a prior, for a new try."""
        request.misses = Misses(self.calibration.miss_logit)
        request.recent_passes = self.recent_passes.copy()
        prior = self._prior_pass(0.6, 0.2)
        if len(self.recent_passes) == 1 or fmean(nodes[0] for nodes in self.recent_passes) < prior[0] / 2:
            request.recent_passes.append(prior)

    def learn_tokens(self, plan: Plan, costs: PassCosts, outcome: Outcome) -> None:
        """Learns from the tokens that a planned round has given. Its time is estimated from `costs`."""
        size = len(plan.requests)
        results = outcome.requests[-size:]
        trees: Any = None if outcome.trees is None else outcome.trees[-size:]
        with_drafter = [index for index, draft in enumerate(plan.drafts) if draft and draft.proposer]
        self._rounds += 1

        # The calibration samples the requests in turn. Those whose drafters ran tell it more.
        sampled = with_drafter or range(size)
        stride = max(len(sampled) // _MOST_SAMPLED, 1)
        for turn in range(min(len(sampled), _MOST_SAMPLED)):
            index = sampled[(self._rounds + turn * stride) % len(sampled)]
            if draft := plan.drafts[index]:
                self._calibrate(
                    plan.requests[index], draft, results[index], trees[index] if with_drafter else None
                )

        # time = V(drafted tokens) + the drafter's passes + the host's extra time for planning.
        time = costs.mean_verify.item(sum(result.drafted for result in results))
        if with_drafter:
            probabilities = trees["probabilities"][with_drafter[self._rounds % len(with_drafter)]]
            self.node_probabilities += _RATE * (probabilities - self.node_probabilities)
            passes = max(draft.passes for draft in plan.drafts if draft)
            time += costs.draft(plan.first_pass_rows) + self._learn_pass_limit(costs, trees, passes)
        gained = sum(len(result.tokens) for result in results) / size
        time += self.host.charge_planning(size, gained - time, costs.seconds)

        # The rate goes by the tokens that were expected, since those that were gained are far noisier.
        expected = 1.0 if trees is None else sum(trees["expected"].tolist()) / size
        self.rates[size] = max(expected / time, 1)
        if len(with_drafter) < size:
            self.probe_budget += _PROBE_SHARE * time
        for request, result in zip(plan.requests, results, strict=True):
            request.saved += (len(result.tokens) - time) / size

    def learn_times(self, plan: Plan, outcome: Outcome, timeline: Timeline) -> None:
        """Learns the costs of passes and of the host from a timed round."""
        *draft_passes, verify = (span for span in timeline.spans if span.work in ("draft pass", "verify"))
        if draft_passes and outcome.trees is not None:
            self.costs.observe(draft_passes[0].rows, draft_passes[0].seconds, drafter=True)
            live_rows = outcome.trees["pass_rows"][:, : len(draft_passes) - 1].sum(0).tolist()
            for span, rows in zip(draft_passes[1:], live_rows, strict=True):
                self._learn_later_pass(self._paid_rows(rows, span.rows) if rows else 0, span.seconds)
        rows = sum(1 + result.drafted for result in outcome.requests)
        self.costs.observe(self._paid_rows(rows, verify.rows), verify.seconds)
        if timeline.pause is None:  # Otherwise its time also has the reader's and another round's in it.
            pass_seconds = sum(span.seconds for span in (*draft_passes, verify))
            host_seconds = timeline.ended - timeline.started - pass_seconds
            self.host.observe(plan.costs is not None, len(outcome.requests), host_seconds, pass_seconds)
        self.costs.update()

    def _paid_rows(self, live_rows: int, launched_rows: int) -> int:
        """A pass costs at least as much as with the fewest rows of the bucket that it was launched in."""
        return max(live_rows, paid_rows(self.buckets, launched_rows).start)

    def _learn_later_pass(self, rows: int, seconds: float) -> None:
        if rows and not self.block_size:
            self.costs.observe(rows, seconds, drafter=True)
        elif costs := self.costs.current:
            share = seconds / (costs.seconds * costs.draft(max(rows, 1)))
            if rows:
                self.later_pass_share += _RATE * (min(share, 1) - self.later_pass_share)
            else:
                self.idle_share += _RATE * (min(share / self.later_pass_share, 1) - self.idle_share)

    def _learn_pass_limit(self, costs: PassCosts, trees: np.ndarray, passes: int) -> float:
        """Moves the limit on the drafter's passes, and returns the cost of those after the first.

        With s = idle_share, the limit falls by step * s / (1 + s) for each idle pass, and rises by
        step / (1 + s) if all were used. It settles where the last pass just repays its idle runs.
        """
        later_passes = trees["pass_rows"][:, : passes - 1].sum(0).tolist()
        if idle := later_passes.count(0):
            self.passes = max(self.passes - _PASS_STEP * idle * self.idle_share / (1 + self.idle_share), 1)
        elif passes == int(self.passes):
            self.passes = min(self.passes + _PASS_STEP / (1 + self.idle_share), NODES - 1)
        return self.later_pass_share * sum(
            costs.draft(rows) if rows else self.idle_share * costs.draft(1) for rows in later_passes
        )

    def _calibrate(self, request: RequestPlan, draft: Draft, verified: Verified, tree: Any) -> None:
        """Learns from one request's tokens, and from the top-k lists that its drafter had for them."""
        tokens, path = draft.drafters_path(verified)
        top_ks: list[TopK] = []
        if draft.proposer and self.single_pass:
            top_ks = [_top_k(tree, depth) for depth in range(draft.reach)]
            self._record_pass(request, self._block_probabilities(top_ks, request.misses))
        elif draft.proposer:
            top_ks = [_top_k(tree, index) for index in path if index >= 0]
            if top_ks and self.block_size:
                # The first pass is credited with the whole tree, since the later ones cost little.
                self._record_pass(request, tree["probabilities"][1:].tolist())

        ngram_draft = draft.drafters_tokens(draft.guess)
        for depth, token in enumerate(tokens):
            match = min(draft.match + depth, LONGEST_MATCH) if draft.match else 0
            ngram = NgramToken(ngram_draft[depth], match) if depth < len(ngram_draft) else None
            top_k = top_ks[depth] if depth < len(top_ks) else None
            probabilities = self.calibration.learn(token, top_k, ngram, request.misses)
            if probabilities and self.block_size:
                self.recent_expansions.append((probabilities + [0] * _CHILDREN)[:_CHILDREN])
            elif probabilities:
                self._record_pass(request, probabilities)
            if ngram and token != ngram.token:
                ngram_draft = ()  # The text has left the n-gram draft, so the rest of that says nothing.

    def _block_probabilities(self, top_ks: list[TopK], misses: Misses) -> list[float]:
        """Returns the probability of each candidate at each depth, behind the best candidates before it."""
        found: list[float] = []
        reached = 1.0
        for top_k in top_ks:
            nodes = [
                reached * probability for probability in self.calibration.probabilities(top_k, misses.logit)
            ]
            found += nodes
            reached = nodes[0]
        return found

    def _record_pass(self, request: RequestPlan, probabilities: list[float]) -> None:
        self.recent_passes.append(self._likeliest(probabilities))
        request.recent_passes.append(self.recent_passes[-1])

    def _prior_pass(self, best: float, second: float) -> list[float]:
        """Returns what a first pass finds if each depth's two best candidates have these probabilities."""
        depths = range(self.block_size or 1)
        return self._likeliest(
            [best**depth * probability for depth in depths for probability in (best, second)]
        )

    def _likeliest(self, probabilities: list[float]) -> list[float]:
        return (sorted(probabilities, reverse=True) + [0] * _CHILDREN)[
            : NODES if self.block_size else _CHILDREN
        ]


def _top_k(tree: Any, index: int) -> TopK:
    """Reads one top-k list of a TREE, without the candidates that the sampler's filters have removed."""
    logits = tree["logits"][index].tolist()
    kept = len(logits) - logits.count(-math.inf)
    return dict(zip(tree["candidates"][index].tolist(), logits[:kept], strict=False))
