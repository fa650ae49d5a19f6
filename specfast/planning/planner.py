"""Implements `speculate="auto"`: each round drafts what gives the batch the most tokens per second.

Time is counted in rounds of plain decoding for this batch. At the current rate of tokens per plain
round, every pass and every row has a price in tokens. The planner picks the round's shape and uploads
those prices, and the device takes what gains more than it costs. No decision here can change a token.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, cast

import numpy as np
from torch import Tensor

from specfast.backends.queue import Queue
from specfast.backends.state import NODES
from specfast.backends.trees import PRICES, Growth
from specfast.drafters.base import Proposer
from specfast.drafters.drafting import Draft
from specfast.planning.costs import Prices
from specfast.planning.request_plan import NO_GUESS, RequestPlan
from specfast.planning.stats import Plan, PlannerStats
from specfast.runtime.graph_runner import paid_rows
from specfast.runtime.target import Outcome
from specfast.settings import MAX_DRAFT

# The figures are losses without the constant, in `benchmarks/planner.py --ablate`.
_ROW_MARGIN = 0.1  # A row must beat its price by this share (10% once rows become cheap).
_PROBE_ROWS = 16  # A drafter reads at least this much context. The recording has no shorter one to judge.
# Before it has saved anything, a drafter may spend on catching up what it would save in this many tokens,
# up to this many plain rounds.
_CATCH_UP_TOKENS, _MAX_CATCH_UP = 12, 3.5
_REINVESTED_SHARE = 0.25  # This share of the time saved goes into reading more context (21% on long prompts).
_GOOD_DRAFTER = (
    0.75  # Nothing is invested unless a drafter that is right this often would pay (2% in a batch).
)
_REFRESH = 4  # The device gets the calibration anew in one round of so many. That saves host time.

_COUNTS = np.arange(NODES)


class _Guess(NamedTuple):
    """Says what the guess after a match of some length is worth, if all requests draft alike."""

    totals: list[float]  # So many tokens are expected of 0, 1, ... of its nodes.
    pays: bool
    row_price: float  # One more node would have to beat this chance, to pay for a row or to take another's.
    unexplained: float  # Its first token is wrong with this chance. Only then can a drafter help.


class Planner:
    """Chooses the shape of each round, and hands what became of it to the statistics."""

    def __init__(
        self,
        stats: PlannerStats,
        queue: Queue,
        prices: Tensor,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`prices` is the tensor from which the op `grow` reads them."""
        self.stats, self.clock, self._queue, self._on_device = stats, clock, queue, prices
        self._table = np.zeros((), PRICES)
        self._uploads = 0
        self._words = self._table.reshape(1).view(np.float32)
        self._priced: tuple[Prices | None, int, int] = None, 0, 0  # `_prices` was made from these.

    def plan(self, max_drafts: Mapping[RequestPlan, int], others: int, spare: int, started: float) -> Plan:
        """Returns a draft for each request, or None where it decodes plainly.

        Args:
            max_drafts: The requests to plan for, each with the most draft tokens that it can still use.
            others: The rows of the target's pass that belong to prefills and to fixed rules.
            spare: The most draft tokens that the pass has room for.
            started: The clock's time at the start of the round.
        """
        stats, size = self.stats, len(max_drafts)
        timed, known = stats.host.should_time(started), stats.costs.prices
        plan = Plan(list(max_drafts), [None] * size, started, [] if timed else None)
        if not known or not spare or not any(max_drafts.values()) or not stats.host.should_plan(timed):
            return plan
        if self._priced[0] is not known or self._priced[1:] != (size, others):
            self._prices = known.of_batch(size, others, stats.host.seconds(False, size))
            self._priced, self._curves = (known, size, others), dict[tuple[int, int], np.ndarray]()
        plan.prices, self._size, self._others = self._prices, size, others
        self._spare = min(spare, MAX_DRAFT * size)
        self._weigh_guesses([each.start_round(most, stats.calibration) for each, most in max_drafts.items()])
        ranking = self._start_proposers(plan.requests)
        active = [each for each in plan.requests if each in ranking or self._guesses[each.match].pays]
        del active[self._spare :]
        nodes = self._upload_prices(active, ranking) if active else 0
        passes, taking = 1 if stats.single_pass else min(int(stats.passes), nodes), set(active)
        plan.drafts = drafts = []
        for each in plan.requests:
            most, depth = nodes if each in taking else 0, min(each.max_draft, MAX_DRAFT)
            draft = Draft(
                Growth.PRICED, most, depth, each.guess(min(2 * most + 1, depth)), each.match % NO_GUESS
            )
            if most and each in ranking and (reach := _ranker(each).begin(depth, ranking[each])):
                draft.proposer, draft.passes, draft.width = each.ranker, passes, -(-nodes // 4)
                draft.ranked_depth, draft.miss_logit = stats.block or reach, each.misses.logit
                plan.first_pass_rows += min(_ranker(each).first_pass_rows, _ranker(each).pending_rows)
            drafts.append(draft)
        return plan

    def learn(self, plan: Plan, outcome: Outcome) -> None:
        if plan.prices:
            self.stats.learn_tokens(plan, outcome)
        if plan.pass_ends:
            started, pairs = self.clock(), pairwise(plan.pass_ends)
            seconds = [self._queue.seconds(end.start or before.mark, end.mark) for before, end in pairs]
            self.stats.learn_times(plan, outcome, seconds)
            self.stats.host.charge_timing(started, self.clock())

    def _node_prices(self, active: int, fewest: int = 0) -> np.ndarray:
        """Returns the extra time for 0, 1, ... nodes of each active request, `fewest` rows at least."""
        if (active, fewest) not in self._curves:
            rows = np.maximum(_COUNTS * active, fewest)
            self._curves[active, fewest] = self._prices.verify.take(rows, mode="clip") - 1
        return self._curves[active, fewest]

    def _weigh_guesses(self, matches: list[int]) -> None:
        """Finds the current rate of a request, and what a guess after each of these matches is worth."""
        size, calibration = self._size, self.stats.calibration
        prices = self._node_prices(size)[: max(self._spare // size, 1) + 1].tolist()
        totals = {
            match: [0.0] if match == NO_GUESS else calibration.totals(match, len(prices) - 1)
            for match in set(matches)
        }
        # An n-gram match shows at once how fast the text could go here.
        mean = totals[matches[0]]
        if len(totals) > 1:
            longest = max(map(len, totals.values()))
            shares = [(matches.count(match) / size, each) for match, each in totals.items()]
            mean = [
                sum(share * each[min(at, len(each) - 1)] for share, each in shares) for at in range(longest)
            ]
        at_once = max((1 + total) / (1 + price) for total, price in zip(mean, prices, strict=False))
        self._rate = max(self.stats.speed_ups[size], at_once)
        rate, self._guesses = self._rate * (1 + _ROW_MARGIN), {}
        for match, own in totals.items():
            net = max([total - rate * price for total, price in zip(own, prices, strict=False)])
            one_more = max([total - rate * price for total, price in zip(own, prices[1:], strict=False)])
            self._guesses[match] = _Guess(own, net > 0, max(net - one_more, 0), 1 - sum(own[1:2]))

    def _first_pass_gain(self, plan: RequestPlan) -> float:
        """Returns the tokens that ranking a root should gain, net of their rows' price."""
        if not plan.yields:
            self.stats.init_request(plan)
        guess, yields = self._guesses[plan.match], plan.yields
        # This reacts sooner than the average of the yields.
        discount = 0.5 ** min(plan.misses.consecutive, 99)
        least = guess.row_price / discount
        paying = [chance for found in yields for chance in found if chance > least]
        return (discount * sum(paying) - guess.row_price * len(paying)) / len(yields) * guess.unexplained

    def _start_proposers(self, plans: list[RequestPlan]) -> dict[RequestPlan, int]:
        """Decides whose drafters take part, and returns the rows that each may take in the first pass."""
        if not (able := [plan for plan in plans if plan.ranker and plan.max_draft]):
            return {}
        gains, rate = {plan: self._first_pass_gain(plan) for plan in able}, self._rate * self._size
        able.sort(key=gains.__getitem__, reverse=True)
        usual, price = _ranker(able[0]).first_pass_rows, self._prices.draft
        most = min((self._size + self._spare) // usual, self._spare)
        totals = accumulate(gains[plan] for plan in able[:most])
        sizes = accumulate(min(_ranker(plan).pending_rows, usual) for plan in able)
        net = [0, *(total / rate - price(count) for total, count in zip(totals, sizes, strict=False))]
        saving = max(net)
        budgets = {plan: self._catch_up_rows(plan, saving / self._size) for plan in able[: net.index(saving)]}
        if left_out := able[len(budgets) : most]:
            longest = max(left_out, key=lambda plan: _ranker(plan).pending_rows) if budgets else left_out[0]
            budgets[longest] = self._start_probe(longest)
        budgets = {plan: rows for plan, rows in budgets.items() if rows}
        for plan, rows in budgets.items():
            if (read := min(_ranker(plan).pending_rows, rows)) > usual:
                # Catching up is no part of the current rate.
                plan.saved -= (price(read) - price(usual)) / _REINVESTED_SHARE
        return budgets

    def _best_saving(self) -> float:
        """Returns the share of the time that a good drafter could save.

        A batch gains so little that it must not invest in a lucky draw of the prices.
        """
        size, prices = self._size, self._prices
        rounds = (prices.mean_verify if size > 1 else prices.verify).take(
            _COUNTS[1:] * size, mode="clip"
        ) + prices.draft(size)
        return max(1 - float((rounds / (_GOOD_DRAFTER**_COUNTS).cumsum()[1:]).min()), 0)

    def _catch_up_rows(self, plan: RequestPlan, saving: float) -> int:
        """Returns the rows that a drafter which pays may take to catch up, or 0 if those are too few."""
        proposer, prices = _ranker(plan), self._prices
        per_token = max(saving, (1 - 1 / self.stats.speed_ups[self._size]) / self._size)
        per_token = min(per_token, self._best_saving() / self._size)
        tokens = min(_CATCH_UP_TOKENS, _REINVESTED_SHARE * self.stats.tokens_left(plan.written))
        advance = min(tokens * per_token, _MAX_CATCH_UP / self._size)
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
        stats, proposer, guess = self.stats, _ranker(plan), self._guesses[plan.match]
        usual = self._prices.draft(proposer.first_pass_rows * self._size)
        at_best = guess.unexplained * max(proposer.first_pass_rows - 1, 1) * (1 - guess.row_price)
        if at_best < self._rate * usual or proposer.first_pass_rows > self._size + self._spare:
            return 0
        # Where rows are cheap it reads more, lest the lack of context be what keeps its record poor.
        rows = max(_fewest_rows(proposer), self._prices.draft_rows(2 * self._prices.draft(1)))
        price = self._prices.draft(max(min(rows, proposer.pending_rows), 1))
        if stats.probe_budget < price or not self._best_saving():
            return 0
        stats.probe_budget = min(stats.probe_budget - price, price)
        return rows

    def _bucket(self, active: list[RequestPlan], ranking: Mapping[RequestPlan, int]) -> range:
        """Returns the rows of the bucket in which the target's pass should gain the most."""
        stats, plain = self.stats, self._size + self._others
        if len(stats.buckets) == 1:
            return paid_rows(stats.buckets, 1)
        usual, totals = stats.chances.cumsum() - stats.chances[0], np.zeros(NODES)
        for (match, ranks), count in Counter((each.match, each in ranking) for each in active).items():
            own = np.array(self._guesses[match].totals).take(_COUNTS, mode="clip")
            totals += count * (np.maximum(own, usual) if ranks else own)
        net = totals - self._rate * self._size * (1 + _ROW_MARGIN) * self._node_prices(len(active))
        nodes = 1 + int(net[1 : self._spare // len(active) + 1].argmax())
        return paid_rows(stats.buckets, plain + nodes * len(active))

    def _upload_prices(self, active: list[RequestPlan], ranking: Mapping[RequestPlan, int]) -> int:
        """Tells the device what rows and passes cost, and returns the most nodes of a request's tree."""
        stats, table, rate = self.stats, self._table, self._rate * self._size
        bucket, plain = self._bucket(active, ranking), self._size + self._others
        prices = self._node_prices(len(active), max(bucket.start - plain, 0))
        table["nodes"] = prices * (rate * (1 + _ROW_MARGIN) / len(active))
        if ranking and not stats.single_pass:
            drafts = self._prices.drafts * stats.expansion
            more = drafts.take(_COUNTS * len(ranking) - 1, mode="clip") - drafts[0]
            table["expansions"] = more * (rate / len(ranking))
            table["draft_pass"] = rate * drafts[0] * (1 - stats.idle)
        if self._uploads < _REFRESH or not self._uploads % _REFRESH:
            stats.calibration.fill(table)
            if not stats.single_pass:
                found = [*chain(*stats.children)]
                table["yields"][: len(found)], table["yield_weight"] = found, 1 / len(stats.children)
        self._uploads += 1
        self._queue.upload(self._on_device, self._words)
        return min(max(min(bucket.stop - 1 - plain, self._spare) // len(active), 1), MAX_DRAFT)


def _ranker(plan: RequestPlan) -> Proposer:
    return cast(Proposer, plan.ranker)


def _fewest_rows(proposer: Proposer) -> int:
    """Returns the least context that is worth running a drafter on."""
    return max(min(proposer.pending_rows, max(_PROBE_ROWS, proposer.first_pass_rows)), 1)
