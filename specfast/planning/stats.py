"""Holds what the planner has learnt, over all requests of an engine, and learns from each round."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from specfast.backends.state import NODES
from specfast.backends.trees import LONGEST_MATCH
from specfast.drafters.base import Speculator
from specfast.drafters.drafting import Draft, PassEnd
from specfast.planning.calibration import Calibration, Guess, Misses, Ranking
from specfast.planning.costs import Costs, Prices
from specfast.planning.host import HostCosts
from specfast.planning.request_plan import RequestPlan
from specfast.runtime.graph_runner import paid_rows
from specfast.runtime.target import Outcome, Verified

# The figures are losses without the constant, in `benchmarks/planner.py --ablate`.
_PROBE_SHARE = 0.02  # A drafter that does not pay is tested in this share of the time (11% if it recovers).
_YIELDS = 16  # This many recent expansions predict the next one,
_FOUND = NODES // _YIELDS  # each by this many of its children.
_LENGTHS = 8  # This many answers predict the next one's length (30% on short answers to long prompts).
_USUAL_LENGTH = 48  # A new engine expects this many tokens.
_MOST_SAMPLED = 8  # The calibration learns from this many requests of a round. That saves host time.
_PASS_STEP = 2  # The limit on the drafter's passes rises by up to this in a round.
_RATE = 0.1  # The averages of the nodes' chances and of an idle pass's time move at this rate.


@dataclass(slots=True)
class Plan:
    """Records the planner's part in one round. Its requests are the last of the round's."""

    requests: list[RequestPlan]
    drafts: Sequence[Draft | None]
    started: float
    pass_ends: list[PassEnd] | None  # A timed round has its start, the drafter's passes, and the target's.
    prices: Prices | None = None  # A round that was left to plain decoding has none.
    first_pass_rows: int = 0  # The drafter's first pass has this many rows, apart from catching up.
    ended: float = 0


def _rankings(tree: Any, indices: list[int]) -> list[Ranking]:
    tokens, logits, found = tree["candidates"], tree["logits"], []
    for index in indices:
        own = logits[index].tolist()
        found.append(dict(zip(tokens[index].tolist(), own[: len(own) - own.count(-math.inf)], strict=False)))
    return found


class PlannerStats:
    """Starts from priors, given the rows that the back end finds cheap and the bytes of the target's pass."""

    def __init__(
        self, speculator: Speculator | None, buckets: Sequence[int], cheap_rows: int, target_bytes: int
    ) -> None:
        self.buckets, self.block = buckets, speculator.block_size if speculator else 0
        self.single_pass = bool(speculator and speculator.single_pass)
        # A later pass takes this share of the time of a first pass with as many rows.
        own = speculator.bytes_per_expansion if speculator else 0
        self.expansion = own / max(speculator.bytes_per_pass, own) if speculator and own else 1.0
        share = max(speculator.bytes_per_pass / target_bytes, 0.001) if speculator else 1
        self.costs, self.host, self.calibration = Costs(cheap_rows, share), HostCosts(), Calibration()
        self.speed_ups: dict[int, float] = defaultdict(lambda: 1.0)  # Each batch size has its last round's.
        self.probe_budget = 0.0  # This much time may go into testing a drafter that does not seem to pay.
        self.passes = 6.0  # A round launches this many passes of the drafter, of which the last may be idle.
        self.idle = 0.1  # An idle pass takes this share of the time of one with a row.
        # A drafter's likeliest nodes have these chances on average.
        self.chances = 1 / np.arange(1.0, NODES + 1) ** 0.7
        # Each recent first pass, in any request, has the chances of the likeliest nodes that it gave here,
        self.yields = deque([self._expected(0.9, 0.05)], maxlen=_YIELDS)
        # and each later pass those of one node's children. Only for a block drafter do the two differ.
        self.children = deque([[0.9, 0.05, 0, 0]], maxlen=_YIELDS) if self.block else self.yields
        self._lengths = deque([_USUAL_LENGTH], maxlen=_LENGTHS)
        self._turn = 0

    def learn_length(self, tokens: int, cut_short: bool) -> None:
        """Takes in an answer's length. One that reached its limit says nothing against a long one."""
        self._lengths.append(max(tokens, _USUAL_LENGTH * cut_short))

    def tokens_left(self, written: int) -> float:
        """Returns how long an answer should go on, if it is like the latest ones that got as far."""
        longer = [length - written for length in self._lengths or [_USUAL_LENGTH] if length > written]
        return fmean(longer) if longer else written

    def init_request(self, request: RequestPlan) -> None:
        """Starts a request from the others' record. A poor record is mixed with the prior."""
        request.misses, request.yields = Misses(self.calibration.miss_logit), self.yields.copy()
        prior = self._expected(0.6, 0.2)
        if len(self.yields) == 1 or fmean(each[0] for each in self.yields) < prior[0] / 2:
            request.yields.append(prior)

    def _expected(self, best: float, second: float) -> list[float]:
        return self._likeliest(
            [best**level * each for level in range(self.block or 1) for each in (best, second)]
        )

    def _likeliest(self, chances: list[float]) -> list[float]:
        return (sorted(chances, reverse=True) + [0] * _FOUND)[: NODES if self.block else _FOUND]

    def _record_yield(self, request: RequestPlan, chances: list[float]) -> None:
        self.yields.append(self._likeliest(chances))
        request.yields.append(self.yields[-1])

    def learn_tokens(self, plan: Plan, outcome: Outcome) -> None:
        """Learns from the tokens that a planned round has given."""
        size = len(plan.requests)
        own, trees = outcome.requests[-size:], None if outcome.trees is None else outcome.trees[-size:]
        ranked = [index for index, draft in enumerate(plan.drafts) if draft and draft.proposer]
        sampled = ranked or range(size)
        self._turn += 1
        for turn in range(min(len(sampled), _MOST_SAMPLED)):
            index = sampled[(self._turn + turn * max(len(sampled) // _MOST_SAMPLED, 1)) % len(sampled)]
            if draft := plan.drafts[index]:
                tree = trees[index] if ranked and trees is not None else None
                self._calibrate(plan.requests[index], draft, own[index], tree)

        assert plan.prices
        spent, expected = plan.prices.mean_verify.item(sum(each.drafted for each in own)), 1.0
        if trees is not None:
            expected = sum(trees["expected"].tolist()) / size
        if ranked and trees is not None:
            self.chances += _RATE * (trees["chances"][ranked[self._turn % len(ranked)]] - self.chances)
            spent += plan.prices.draft(plan.first_pass_rows) + self._learn_passes(plan, trees, ranked[0])
        gained = sum(len(each.tokens) for each in own) / size
        spent += self.host.charge_planning(size, gained - spent, plan.prices.seconds)
        self.speed_ups[size] = max(expected / spent, 1)
        self.probe_budget += _PROBE_SHARE * spent * (len(ranked) < size)
        for request, each in zip(plan.requests, own, strict=True):
            request.saved += (len(each.tokens) - spent) / size

    def _calibrate(self, request: RequestPlan, draft: Draft, verified: Verified, tree: Any) -> None:
        """Learns from one request's tokens, and from what the drafter's passes found."""
        calibration, guessed, rankings = self.calibration, draft.own_tokens(draft.guess), list[Ranking]()
        tokens, path = draft.own_path(verified)
        if draft.proposer:
            on_path = [index for index in path if index >= 0]
            rankings = _rankings(tree, list(range(draft.ranked_depth)) if self.single_pass else on_path)
        if rankings and self.single_pass:
            added, reach = list[float](), 1.0
            for ranking in rankings:
                chances = [reach * chance for chance in calibration.chances(ranking, request.misses.logit)]
                added, reach = added + chances, chances[0]
            self._record_yield(request, added)
        elif rankings and self.block:  # The whole tree is owed to the block, as later passes cost little.
            self._record_yield(request, tree["chances"][1:].tolist())
        for depth, token in enumerate(tokens):
            match = draft.match and min(draft.match + depth, LONGEST_MATCH)
            guess = Guess(guessed[depth], match) if depth < len(guessed) else None
            found = rankings[depth] if depth < len(rankings) else None
            if (chances := calibration.learn(token, found, guess, request.misses)) and self.block:
                self.children.append((chances + [0] * _FOUND)[:_FOUND])
            elif chances:
                self._record_yield(request, chances)
            if guess and token != guess.token:
                guessed = ()

    def _learn_passes(self, plan: Plan, trees: np.ndarray, ranked: int) -> float:
        """Moves the limit on the drafter's passes, and returns the price of those after the first.

        The limit settles where the last pass is needed just often enough to make up for its idle runs.
        """
        draft, prices = plan.drafts[ranked], plan.prices
        assert draft and prices
        rows = trees["pass_rows"][:, : draft.passes - 1].sum(0).tolist()
        if idle := rows.count(0):
            self.passes = max(self.passes - _PASS_STEP * idle * self.idle / (1 + self.idle), 1)
        elif draft.passes == int(self.passes):
            self.passes = min(self.passes + _PASS_STEP / (1 + self.idle), NODES - 1)
        return self.expansion * sum(
            prices.draft(each) if each else self.idle * prices.draft(1) for each in rows
        )

    def learn_times(self, plan: Plan, outcome: Outcome, seconds: list[float]) -> None:
        """Learns from a timed round. `seconds` has the time of each of its passes."""
        assert plan.pass_ends
        *drafter, target = plan.pass_ends[1:]
        live = [] if outcome.trees is None else outcome.trees["pass_rows"][:, : len(drafter)].sum(0).tolist()
        for index, (end, time) in enumerate(zip(drafter, seconds, strict=False)):
            if not index:
                self.costs.observe(end.rows, time, drafter=True)
            else:
                self._learn_later_pass(
                    live[index - 1] and max(live[index - 1], paid_rows(self.buckets, end.rows).start), time
                )
        rows = sum(1 + each.drafted for each in outcome.requests)
        self.costs.observe(max(rows, paid_rows(self.buckets, target.rows).start), seconds[-1])
        host_seconds = plan.ended - plan.started - sum(seconds)
        self.host.observe(bool(plan.prices), len(outcome.requests), host_seconds, sum(seconds))
        self.costs.update()

    def _learn_later_pass(self, rows: int, seconds: float) -> None:
        if rows and not self.block:
            self.costs.observe(rows, seconds, drafter=True)
        elif prices := self.costs.prices:
            share = seconds / (prices.seconds * prices.draft(max(rows, 1)))
            if rows:
                self.expansion += _RATE * (min(share, 1) - self.expansion)
            else:
                self.idle += _RATE * (min(share / self.expansion, 1) - self.idle)
