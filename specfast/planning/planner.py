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
from functools import partial
from itertools import chain

import numpy as np
from torch import Tensor

from specfast.backends.queue import Queue
from specfast.backends.state import NODES
from specfast.backends.trees import COST_TABLE, Growth
from specfast.drafters.base import Speculator
from specfast.drafters.drafting import Draft
from specfast.planning.participation import choose_drafters
from specfast.planning.request_plan import NO_MATCH, RequestPlan
from specfast.planning.round import Forecast, NgramValue, Plan
from specfast.planning.stats import PlannerStats
from specfast.runtime.graph_runner import paid_rows
from specfast.runtime.target import Outcome, TargetConfig
from specfast.runtime.timeline import Timeline
from specfast.settings import MAX_DRAFT

_ROW_MARGIN = 0.1  # A row must gain this share more than it costs.
_REFRESH = 4  # To save host time, the device gets a new calibration only in one round of this many.

# The requests whose drafters run, each with the most rows of its first pass.
DrafterRows = Mapping[RequestPlan, int]


class Planner:
    def __init__(
        self, config: TargetConfig, speculator: Speculator | None, queue: Queue, device_table: Tensor
    ) -> None:
        """`device_table` is the COST_TABLE from which the op `grow` reads the costs."""
        self.stats = PlannerStats(config, speculator or Speculator(), queue.asynchronous)
        self.clock: Callable[[], float] = time.perf_counter  # A simulation puts its own here.
        self._table = np.zeros((), COST_TABLE)
        self._upload_table = partial(queue.upload, device_table, self._table.reshape(1).view(np.float32))
        self._uploads = 0
        self._overlaps = queue.asynchronous

    @property
    def has_budget(self) -> bool:
        """Whether drafting has lately repaid the host's time, so that the next round may be planned."""
        return self.stats.host.has_budget

    def plan(self, requests: list[RequestPlan], other_rows: int, spare_rows: int, now: float) -> Plan | None:
        """Returns a draft for each request, or None if the planner has no time to spend on this round.

        Args:
            requests: The requests to plan for, with their `max_draft` up to date.
            other_rows: The rows of the target's pass that belong to prefills and to fixed rules.
            spare_rows: The most draft tokens that the pass has room for.
            now: The clock's time at the start of the round.
        """
        if self._overlaps and not spare_rows:
            for request in requests:  # The device is busy now, and would wait for this in a planned round.
                request.index_text()
        if self.stats.host.out_of_budget(now):
            return None
        plan = Plan(requests, [None] * len(requests), wants_timing=self.stats.host.should_time(now))
        can_draft = spare_rows and any(request.max_draft for request in requests)
        # Until a first timing is in, the costs are unknown and the round is plain.
        if not (can_draft and self.stats.costs.current and self.stats.host.should_plan(plan.wants_timing)):
            return plan

        forecast = self._assess(requests, other_rows, spare_rows)
        plan.costs = forecast.costs
        drafter_rows = choose_drafters(forecast, requests, self.stats)
        # These requests get a tree, and each needs at least one spare row.
        active = [
            request for request in requests if request in drafter_rows or forecast.ngrams[request.match].pays
        ]
        del active[forecast.spare_rows :]
        nodes: dict[RequestPlan, int] = {}
        if active:
            bucket = self._best_bucket(forecast, active, drafter_rows)
            self._upload_costs(forecast, bucket, len(active), len(drafter_rows))
            rows = min(bucket.stop - 1 - forecast.plain_rows, forecast.spare_rows)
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

    def _assess(self, requests: list[RequestPlan], other_rows: int, spare_rows: int) -> Forecast:
        """Finds each request's n-gram match, the current rate, and what n-gram drafts are worth at it."""
        size = len(requests)
        spare_rows = min(spare_rows, MAX_DRAFT * size)
        costs = self.stats.costs.for_batch(size, other_rows, self.stats.host.seconds(False, size))
        # C(n): the extra time if every request drafts n nodes.
        node_costs = costs.node_costs(size)[: max(spare_rows // size, 1) + 1].tolist()
        matches = [request.find_match(self.stats.calibration) for request in requests]
        expected = {
            match: [0.0]
            if match == NO_MATCH
            else self.stats.calibration.expected_tokens(match, len(node_costs) - 1)
            for match in set(matches)
        }
        # R = max(the last round's rate, max over n of (1 + G(n)) / (1 + C(n))), with the batch's mean G.
        # The second term lets a long match raise the rate at once.
        mean = _mean_over_batch(expected, matches)
        ngram_rate = max((1 + tokens) / (1 + cost) for tokens, cost in zip(mean, node_costs, strict=False))
        rate = max(self.stats.rates[size], ngram_rate)
        ngrams = {match: _value_of_ngram(tokens, node_costs, rate) for match, tokens in expected.items()}
        return Forecast(size, size + other_rows, spare_rows, costs, rate, ngrams)

    def _best_bucket(self, forecast: Forecast, active: list[RequestPlan], drafter_rows: DrafterRows) -> range:
        """Returns the row counts of the bucket in which the target's pass should gain the most.

        That is the bucket of the n that maximises (tokens expected of n nodes each) - (1 + margin) B R C(n).
        """
        if len(self.stats.buckets) == 1:
            return paid_rows(self.stats.buckets, 1)
        # A tree should gain as much as the better of its two sources, each by its number of nodes.
        from_drafter = self.stats.node_probabilities.cumsum() - self.stats.node_probabilities[0]
        expected = np.zeros(NODES)
        kinds = Counter((request.match, request in drafter_rows) for request in active)
        for (match, has_drafter), count in kinds.items():
            from_ngram = np.array(forecast.ngrams[match].expected).take(np.arange(NODES), mode="clip")
            expected += count * (np.maximum(from_ngram, from_drafter) if has_drafter else from_ngram)
        net = expected - forecast.batch_rate * (1 + _ROW_MARGIN) * forecast.costs.node_costs(len(active))
        nodes = 1 + int(net[1 : forecast.spare_rows // len(active) + 1].argmax())
        return paid_rows(self.stats.buckets, forecast.plain_rows + nodes * len(active))

    def _upload_costs(self, forecast: Forecast, bucket: range, trees: int, drafters: int) -> None:
        """Tells `grow` what rows and passes cost in tokens. The trees share each cost equally."""
        # A pass costs at least as much as with its bucket's fewest rows, so those come free.
        node_costs = forecast.costs.node_costs(trees, fewest_rows=max(bucket.start - forecast.plain_rows, 0))
        self._table["nodes"] = node_costs * (forecast.batch_rate * (1 + _ROW_MARGIN) / trees)
        if drafters and not self.stats.single_pass:
            # Expanding n nodes in each tree costs D(n * drafters) - D(1) more than a pass of one row.
            later_pass = forecast.costs.drafter * self.stats.later_pass_share
            extra = (
                later_pass.take(np.arange(-1, NODES * drafters - 1, drafters), mode="clip") - later_pass[0]
            )
            self._table["expansions"] = extra * (forecast.batch_rate / drafters)
            # The pass is launched in any case, so using it costs only what it takes beyond an idle one.
            self._table["draft_pass"] = forecast.batch_rate * later_pass[0] * (1 - self.stats.idle_share)
        if self._uploads < _REFRESH or self._uploads % _REFRESH == 0:
            self.stats.calibration.fill(self._table)
            if not self.stats.single_pass:
                probabilities = [*chain(*self.stats.recent_expansions)]
                self._table["child_probabilities"][: len(probabilities)] = probabilities
                self._table["child_weight"] = 1 / len(self.stats.recent_expansions)
        self._uploads += 1
        self._upload_table()

    def _draft(self, plan: Plan, request: RequestPlan, nodes: int, drafter_rows: DrafterRows) -> Draft:
        """Bounds one request's tree. Even one with no nodes has its n-gram draft, to learn from."""
        depth = min(request.max_draft, MAX_DRAFT)
        match = 0 if request.match == NO_MATCH else request.match
        # `grow` looks at twice the nodes that it may select, and the calibration at one token more.
        draft = Draft(Growth.PLANNED, nodes, depth, request.ngram_draft(min(2 * nodes + 1, depth)), match)
        if (
            nodes
            and request in drafter_rows
            and (reach := request.proposer.begin(depth, drafter_rows[request]))
        ):
            draft.proposer = request.proposer
            draft.reach = self.stats.block_size or reach
            draft.passes = 1 if self.stats.single_pass else min(int(self.stats.passes), nodes)
            draft.width = math.ceil(nodes / 4)
            draft.miss_logit = request.misses.logit
            plan.first_pass_rows += min(request.proposer.first_pass_rows, request.proposer.pending_rows)
        return draft


def _mean_over_batch(expected: dict[int, list[float]], matches: list[int]) -> list[float]:
    """Averages G(n) over the requests. A draft gains nothing more beyond its last node."""
    if len(expected) == 1:
        return expected[matches[0]]
    shares = [(matches.count(match) / len(matches), tokens) for match, tokens in expected.items()]
    return [
        sum(share * tokens[min(nodes, len(tokens) - 1)] for share, tokens in shares)
        for nodes in range(max(map(len, expected.values())))
    ]


def _value_of_ngram(expected: list[float], node_costs: list[float], rate: float) -> NgramValue:
    """An n-gram draft is worth max over n of G(n) - (1 + margin) R C(n).

    With one more row in the pass, C(n + 1) takes the place of C(n). The difference is that row's threshold.
    """
    rate *= 1 + _ROW_MARGIN
    net = max([tokens - rate * cost for tokens, cost in zip(expected, node_costs, strict=False)])
    net_with_row = max([tokens - rate * cost for tokens, cost in zip(expected, node_costs[1:], strict=False)])
    first_token = expected[1] if len(expected) > 1 else 0
    return NgramValue(
        expected, net > 0, threshold=max(net - net_with_row, 0), miss_probability=1 - first_token
    )
