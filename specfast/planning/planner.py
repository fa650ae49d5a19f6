"""Implements `speculate="auto"`: each round drafts what gives the batch the most tokens per second.

Time is counted in rounds of plain decoding for this batch. At the current rate of tokens per plain
round, every pass and every row has a price in tokens, and is run if it is expected to gain more. No
decision here can change a token.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import cast

from specfast.drafters.base import Drafting, Proposer, batched
from specfast.planning.candidate_tree import Node, draft_of
from specfast.planning.request_plan import RequestPlan
from specfast.planning.stats import PlannerStats
from specfast.runtime.tree import NO_DRAFT, Draft
from specfast.settings import MAX_DRAFT

# The figures are losses without the constant, in `benchmarks/planner.py --ablate`.
_MIN_CHANCE = 0.01  # Less likely nodes are not considered. That saves host time, and no tokens.
_ROW_MARGIN = 0.1  # A row must beat its price by this share (1% with eight requests at once).
_PROBE_SHARE = 0.02  # A drafter that does not pay is tested in this share of the time (13% if it recovers).
_PROBE_ROWS = 16  # A drafter reads at least this much context. The recording has no shorter one to judge.
# Before it has saved anything, a drafter may spend on catching up what it would save in this many tokens
# (2% with eight requests at once), up to this many plain rounds (24% on short answers to long prompts).
_CATCH_UP_TOKENS, _MAX_CATCH_UP = 12, 3.5
_REINVESTED_SHARE = 0.25  # This share of the time saved goes into reading more context (23% on long prompts).
_ROOT = Node(1, (), 0)

Expansion = dict[RequestPlan, list[Node]]  # One pass of the drafter ranks the children of these nodes.


class Planner:
    """Chooses the draft trees of one round.

    Args:
        max_drafts: The requests to plan for, each with the most draft tokens that it can still use.
        others: The rows of the target's pass that belong to prefills and to fixed rules.
        spare: The most draft tokens that the pass has room for.
    """

    def __init__(
        self, stats: PlannerStats, max_drafts: Mapping[RequestPlan, int], others: int, spare: int
    ) -> None:
        self._stats, self._plans, self._size = stats, list(max_drafts), len(max_drafts)
        self._others, self._spare = others, min(spare, MAX_DRAFT * len(max_drafts))
        for plan, max_draft in max_drafts.items():
            plan.start_round(max_draft)
        self._spent = 0.0

    def drafts(self) -> Drafting[list[Draft]]:
        stats, size = self._stats, self._size
        stats.costs.update()
        if not stats.costs.prices or not any(plan.max_draft for plan in self._plans):
            for plan in self._plans:
                plan.spent = 1
            return [NO_DRAFT] * size
        self._prices = prices = stats.costs.prices.of_batch(size, self._others, self._spare)
        self._nodes = {plan: plan.tree.best(MAX_DRAFT, _MIN_CHANCE) for plan in self._plans}
        # An n-gram match shows at once how fast the text could go here.
        at_once = (total / price for total, price in zip(self._merged()[1], prices.verify, strict=False))
        self._rate = max(size * stats.speed_ups[size], *at_once)
        self._select_nodes()
        expansion = self._start_proposers()
        while expansion:
            yield from self._expand(expansion)
            self._select_nodes()
            expansion = self._next_expansion(expansion)

        selected = [self._selected[plan] for plan in self._plans]
        self._spent += prices.verify[sum(map(len, selected)) - size]
        expected = sum(node.chance for nodes in selected for node in nodes) / size / self._spent
        stats.speed_ups[size] = max(expected, 1)
        stats.probe_budget += _PROBE_SHARE * self._spent
        for plan in self._plans:
            plan.share, plan.spent = 1 / size, self._spent
        return [draft_of(nodes) for nodes in selected]

    @contextmanager
    def verifying(self, rows: Callable[[], int]) -> Iterator[None]:
        """Times the target's pass. `rows` gives its size afterwards, or 0 if it is no guide to others."""
        started = self._stats.clock()
        yield
        if self._plans and rows():
            self._stats.costs.observe(rows(), self._stats.clock() - started)

    def _merged(self) -> tuple[list[RequestPlan], list[float]]:
        """Returns the nodes' owners, the likeliest first, and the tokens expected of 0, 1, ... nodes."""
        nodes = [(node.chance, plan) for plan, own in self._nodes.items() for node in own[1:]]
        nodes.sort(key=lambda node: -node[0])
        return [plan for _, plan in nodes], list(accumulate((c for c, _ in nodes), initial=self._size))

    def _select_nodes(self) -> None:
        """Selects the nodes to verify, and finds the chance that one more node would have to beat."""
        (owners, totals), rate, verify = self._merged(), self._rate * (1 + _ROW_MARGIN), self._prices.verify
        net = [total - rate * price for total, price in zip(totals, verify, strict=False)]
        one_more = (total - rate * price for total, price in zip(totals, verify[1:], strict=False))
        self._row_price = max(max(net) - max(one_more, default=max(net) - 1), 0)
        counts = Counter(owners[: net.index(max(net))])
        self._selected = {plan: own[: 1 + counts[plan]] for plan, own in self._nodes.items()}

    def _best_pass(self, gains: list[float], rows: int) -> tuple[int, float]:
        """Returns how many nodes of `rows` rows a pass of the drafter should take, and the time it saves."""
        totals = accumulate(gains[: (self._size + self._spare) // rows])
        net = [0.0]
        for count, total in enumerate(totals, start=1):
            net.append(total / self._rate - self._prices.draft(count * rows))
        return net.index(max(net)), max(net)

    def _start_proposers(self) -> Expansion:
        """Decides whose drafters take part in this round, begins their trees, and returns the roots."""
        able = [
            (plan.expected_gain(_ROOT, self._row_price), plan)
            for plan in self._plans
            if plan.proposer and plan.max_draft
        ]
        if not able:
            return {}
        able.sort(key=lambda pair: -pair[0])
        best = able[0][1]
        count, saving = self._best_pass([gain for gain, _ in able], _proposer(best).first_pass_rows)
        budgets = {plan: self._catch_up_rows(plan, saving / self._size) for _, plan in able[:count]}
        roots: Expansion = {}
        for plan, rows in (budgets or {best: self._start_probe(best)}).items():
            if rows:
                proposer, price = _proposer(plan), self._prices.draft
                usual = proposer.first_pass_rows
                catching_up = price(max(min(proposer.pending_rows, rows), usual)) - price(usual)
                plan.saved -= catching_up / _REINVESTED_SHARE  # It is no part of the current rate.
                plan.tree.ranked_depth, roots[plan] = proposer.begin(plan.tree.depth, rows), [_ROOT]
        return roots

    def _catch_up_rows(self, plan: RequestPlan, saving: float) -> int:
        """Returns the rows that a drafter which pays may take to catch up, or 0 if those are too few."""
        proposer, prices = _proposer(plan), self._prices
        per_token = max(saving, (1 - 1 / self._stats.speed_ups[self._size]) / self._size)
        advance = min(_CATCH_UP_TOKENS * per_token, _MAX_CATCH_UP / self._size)
        budget = min(
            max(advance, _REINVESTED_SHARE * plan.saved), _REINVESTED_SHARE * per_token * plan.max_draft
        )
        rows = max(
            prices.draft_rows(prices.draft(proposer.first_pass_rows) + budget), proposer.first_pass_rows
        )
        return rows if rows >= _fewest_rows(proposer) else 0

    def _start_probe(self, plan: RequestPlan) -> int:
        """Spends from the probe budget on a drafter that seems not to pay, and returns the rows it gets.

        A drafter is only probed if its record is what keeps it out, and not its cost or a good match.
        """
        stats, proposer = self._stats, _proposer(plan)
        usual = self._prices.draft(proposer.first_pass_rows)
        at_best = plan.tree.unexplained(()) * max(proposer.first_pass_rows - 1, 1) * (1 - self._row_price)
        if at_best < self._rate * usual or proposer.first_pass_rows > self._size + self._spare:
            return 0
        price = self._prices.draft(_fewest_rows(proposer))
        if stats.probe_budget < price:
            return 0
        stats.probe_budget = min(stats.probe_budget - price, price)
        return _fewest_rows(proposer)

    def _expand(self, expansion: Expansion) -> Drafting[None]:
        """Runs one pass of the drafter, and learns from its time and its candidates."""
        stats, started = self._stats, self._stats.clock()
        found = yield from batched(
            [plan.tree.expand(_proposer(plan), nodes) for plan, nodes in expansion.items()]
        )
        assert stats.speculator
        if rows := stats.speculator.last_rows:
            stats.costs.observe(rows, stats.clock() - started, drafter=True)
        stats.record_yield(found[0][0])
        plan, nodes = next(iter(expansion)), [node for some in expansion.values() for node in some]
        usual = len(nodes) * (1 if nodes[0].path else _proposer(plan).first_pass_rows)
        self._spent += self._prices.draft(min(rows or usual, usual))
        self._nodes |= {plan: plan.tree.best(MAX_DRAFT, _MIN_CHANCE) for plan in expansion}

    def _next_expansion(self, last: Expansion) -> Expansion:
        frontier = [
            (plan.expected_gain(node, self._row_price), plan, node)
            for plan in last
            for node in plan.tree.frontier(self._selected[plan])
        ]
        frontier.sort(key=lambda entry: -entry[0])
        expansion: Expansion = {}
        for _, plan, node in frontier[: self._best_pass([gain for gain, *_ in frontier], 1)[0]]:
            expansion.setdefault(plan, []).append(node)
        return expansion


def _proposer(plan: RequestPlan) -> Proposer:
    return cast(Proposer, plan.proposer)


def _fewest_rows(proposer: Proposer) -> int:
    """Returns the least context that is worth running a drafter on."""
    return max(min(proposer.pending_rows, max(_PROBE_ROWS, proposer.first_pass_rows)), 1)
