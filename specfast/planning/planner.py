"""Implements `speculate="auto"`: each round drafts what gives the batch the most tokens per second.

The unit of time is a round of plain decoding for this batch. At the current rate of tokens, time has a cost
in tokens, and work is worth doing if it should gain more than that. The planner bounds the round's trees and
uploads the costs, and the op `grow` fills the trees in on the device. No decision here can change a token.
docs/planner.md has all rules and defines the symbols.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import chain

import numpy as np

from specfast.backends.state import NODES
from specfast.backends.trees import COST_TABLE, Growth
from specfast.drafters.base import Speculator
from specfast.drafters.drafting import Draft
from specfast.planning.participation import choose_drafters
from specfast.planning.request_plan import NO_GUESS, RequestPlan
from specfast.planning.round import GuessValue, Plan, Round
from specfast.planning.stats import PlannerStats
from specfast.runtime.graph_runner import paid_rows
from specfast.runtime.target import Outcome, Target
from specfast.runtime.timeline import Timeline
from specfast.settings import MAX_DRAFT

_ROW_MARGIN = 0.1  # A row must gain this share more than it costs.
_REFRESH = 4  # To save host time, the device gets a new calibration only in one round of this many.

DrafterRows = Mapping[
    RequestPlan, int
]  # The requests whose drafters run, with the most rows of their first pass.


class Planner:
    def __init__(self, target: Target, speculator: Speculator | None) -> None:
        self.stats = PlannerStats(
            speculator, target.backend.buckets, target.cheap_rows, target.bytes_per_pass
        )
        self.clock: Callable[[], float] = time.perf_counter  # A simulation puts its own here.
        self._queue = target.backend.queue
        self._device_table = target.trees.costs  # The op `grow` reads the costs from this tensor.
        self._table = np.zeros((), COST_TABLE)
        self._table_words = self._table.reshape(1).view(np.float32)
        self._uploads = 0

    def plan(self, requests: list[RequestPlan], other_rows: int, spare_rows: int, now: float) -> Plan | None:
        """Returns a draft for each request, or None if the planner has no time to spend on this round.

        Args:
            requests: The requests to plan for, with their `max_draft` up to date.
            other_rows: The rows of the target's pass that belong to prefills and to fixed rules.
            spare_rows: The most draft tokens that the pass has room for.
            now: The clock's time at the start of the round.
        """
        stats = self.stats
        if stats.host.out_of_budget(now):
            return None
        plan = Plan(requests, [None] * len(requests), wants_timing=stats.host.should_time(now))
        can_draft = spare_rows and any(request.max_draft for request in requests)
        if not (can_draft and stats.costs.current and stats.host.should_plan(plan.wants_timing)):
            return plan

        round = self._assess(requests, other_rows, spare_rows)
        plan.costs = round.costs
        drafter_rows = choose_drafters(round, requests, stats)
        active = [
            request for request in requests if request in drafter_rows or round.guesses[request.match].pays
        ]
        del active[round.spare_rows :]
        nodes: dict[RequestPlan, int] = {}
        if active:
            bucket = self._best_bucket(round, active, drafter_rows)
            self._upload_costs(round, bucket, len(active), len(drafter_rows))
            rows = min(bucket.stop - 1 - round.plain_rows, round.spare_rows)
            nodes = dict.fromkeys(active, min(max(rows // len(active), 1), MAX_DRAFT))
        plan.drafts = [
            self._draft(plan, request, nodes.get(request, 0), drafter_rows) for request in requests
        ]
        return plan

    def learn(self, plan: Plan, outcome: Outcome, timeline: Timeline) -> None:
        if plan.costs:
            self.stats.learn_tokens(plan, plan.costs, outcome)
        if timeline.timed:
            started = self.clock()
            self.stats.learn_times(plan, outcome, timeline)
            self.stats.host.charge_timing(started, self.clock())

    def _assess(self, requests: list[RequestPlan], other_rows: int, spare_rows: int) -> Round:
        """Finds each request's guess, the current rate, and what the guesses are worth at that rate."""
        stats = self.stats
        size = len(requests)
        spare_rows = min(spare_rows, MAX_DRAFT * size)
        costs = stats.costs.of_batch(size, other_rows, stats.host.seconds(False, size))
        # C(n): the extra time if every request drafts n nodes.
        node_costs = costs.node_costs(size)[: max(spare_rows // size, 1) + 1].tolist()
        matches = [request.find_guess(stats.calibration) for request in requests]
        expected = {
            match: [0.0]
            if match == NO_GUESS
            else stats.calibration.expected_tokens(match, len(node_costs) - 1)
            for match in set(matches)
        }
        # R = max(the last round's rate, max over n of (1 + G(n)) / (1 + C(n))), with the batch's mean G.
        # The second term lets a long match raise the rate at once.
        mean = _mean_over_batch(expected, matches)
        guess_rate = max((1 + tokens) / (1 + cost) for tokens, cost in zip(mean, node_costs, strict=False))
        rate = max(stats.rates[size], guess_rate)
        guesses = {match: _value_of_guess(tokens, node_costs, rate) for match, tokens in expected.items()}
        return Round(size, size + other_rows, spare_rows, costs, rate, guesses)

    def _best_bucket(self, round: Round, active: list[RequestPlan], drafter_rows: DrafterRows) -> range:
        """Returns the row counts of the bucket in which the target's pass should gain the most.

        That is the bucket of the n that maximises (tokens expected of n nodes each) - (1 + margin) B R C(n).
        """
        stats = self.stats
        if len(stats.buckets) == 1:
            return paid_rows(stats.buckets, 1)
        from_drafter = stats.node_probabilities.cumsum() - stats.node_probabilities[0]
        expected = np.zeros(NODES)
        kinds = Counter((request.match, request in drafter_rows) for request in active)
        for (match, has_drafter), count in kinds.items():
            from_guess = np.array(round.guesses[match].expected).take(np.arange(NODES), mode="clip")
            expected += count * (np.maximum(from_guess, from_drafter) if has_drafter else from_guess)
        net = expected - round.batch_rate * (1 + _ROW_MARGIN) * round.costs.node_costs(len(active))
        nodes = 1 + int(net[1 : round.spare_rows // len(active) + 1].argmax())
        return paid_rows(stats.buckets, round.plain_rows + nodes * len(active))

    def _upload_costs(self, round: Round, bucket: range, trees: int, drafters: int) -> None:
        """Tells `grow` what rows and passes cost in tokens. The trees share each cost equally."""
        stats = self.stats
        table = self._table
        # A pass costs at least as much as with its bucket's fewest rows, so those come free.
        node_costs = round.costs.node_costs(trees, fewest_rows=max(bucket.start - round.plain_rows, 0))
        table["nodes"] = node_costs * (round.batch_rate * (1 + _ROW_MARGIN) / trees)
        if drafters and not stats.single_pass:
            later_pass = round.costs.drafter * stats.later_pass_share
            extra = (
                later_pass.take(np.arange(-1, NODES * drafters - 1, drafters), mode="clip") - later_pass[0]
            )
            table["expansions"] = extra * (round.batch_rate / drafters)
            # The pass is launched in any case, so using it costs only what it takes beyond an idle one.
            table["draft_pass"] = round.batch_rate * later_pass[0] * (1 - stats.idle_share)
        if self._uploads < _REFRESH or self._uploads % _REFRESH == 0:
            stats.calibration.fill(table)
            if not stats.single_pass:
                probabilities = [*chain(*stats.recent_expansions)]
                table["child_probabilities"][: len(probabilities)] = probabilities
                table["child_weight"] = 1 / len(stats.recent_expansions)
        self._uploads += 1
        self._queue.upload(self._device_table, self._table_words)

    def _draft(self, plan: Plan, request: RequestPlan, nodes: int, drafter_rows: DrafterRows) -> Draft:
        """Bounds one request's tree. Even one with no nodes has its guess, for the calibration."""
        depth = min(request.max_draft, MAX_DRAFT)
        match = 0 if request.match == NO_GUESS else request.match
        draft = Draft(Growth.PLANNED, nodes, depth, request.guess(min(2 * nodes + 1, depth)), match)
        if (
            nodes
            and request in drafter_rows
            and (reach := request.drafter.begin(depth, drafter_rows[request]))
        ):
            draft.proposer = request.drafter
            draft.ranked_depth = self.stats.block_size or reach
            draft.passes = 1 if self.stats.single_pass else min(int(self.stats.passes), nodes)
            draft.width = math.ceil(nodes / 4)
            draft.miss_logit = request.misses.logit
            plan.first_pass_rows += min(request.drafter.first_pass_rows, request.drafter.pending_rows)
        return draft


def _mean_over_batch(expected: dict[int, list[float]], matches: list[int]) -> list[float]:
    """Averages G(n) over the requests. A guess gains nothing more beyond its last node."""
    if len(expected) == 1:
        return expected[matches[0]]
    shares = [(matches.count(match) / len(matches), tokens) for match, tokens in expected.items()]
    return [
        sum(share * tokens[min(nodes, len(tokens) - 1)] for share, tokens in shares)
        for nodes in range(max(map(len, expected.values())))
    ]


def _value_of_guess(expected: list[float], node_costs: list[float], rate: float) -> GuessValue:
    """A guess is worth max over n of G(n) - (1 + margin) R C(n).

    With one more row in the pass, C(n + 1) takes the place of C(n). The difference is that row's threshold.
    """
    rate *= 1 + _ROW_MARGIN
    net = max([tokens - rate * cost for tokens, cost in zip(expected, node_costs, strict=False)])
    net_with_row = max([tokens - rate * cost for tokens, cost in zip(expected, node_costs[1:], strict=False)])
    first_token = expected[1] if len(expected) > 1 else 0
    return GuessValue(
        expected, net > 0, threshold=max(net - net_with_row, 0), miss_probability=1 - first_token
    )
