"""`speculate="auto"`: each round drafts what gives the most tokens per second, which may be nothing.

Time is counted in plain rounds. At the going rate of tokens per plain round, every pass has a price
in tokens, and is made if it is expected to gain more. No decision here can change a token.
"""

import time
from collections import deque
from collections.abc import Callable
from itertools import accumulate

from specfast.drafters.base import NO_DRAFT, Draft, Ranker, Ranking
from specfast.drafters.lookup import Repeats
from specfast.planning.calibration import Calibration, Repeat
from specfast.planning.costs import Costs, Prices
from specfast.planning.guesses import Guesses, Node, draft_of
from specfast.settings import MAX_DRAFT

_FLOOR = 0.01  # the least chance worth a thought
_PROBING = 0.02  # the share of the time in which a drafter that does not pay may show that it would
_PROBE_ROWS, _PROBE_PASSES = 16, 4  # the least context, and the fewest passes, worth waking it for
# Ahead of earning it, a drafter may spend on catching up what it saves in so many tokens, up to a bound.
_TRUST, _MOST_TRUST = 12, 3.5
_REINVESTED = 0.25  # of the time that drafting has saved, for a longer look at the context
_CAUTION = 1.2  # on the price of a drafter's pass: acting on every hopeful estimate loses on average
_STEADINESS = 0.85  # of the going rate


class Experience:
    """What an engine has learnt, over all its requests."""

    def __init__(
        self,
        cheap_rows: int,
        draft_share: float,
        depth: int = 1,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`depth` is how many tokens ahead one pass of the drafter guesses."""
        self.clock, self.costs, self.calibration = clock, Costs(cheap_rows, draft_share), Calibration()
        self.rate = 1.0  # tokens per plain round
        self.probes = 0.0  # time put aside for them
        # For some recent passes over a node, the chances of the nodes that they added below it.
        self.yields: deque[list[float]] = deque(maxlen=16)
        for best, second in ((0.9, 0.05), (0.6, 0.2)):  # a first guess
            self.yields.append([best**level * chance for level in range(depth) for chance in (best, second)])

    def record_yield(self, rankings: list[Ranking]) -> None:
        added, reach = [], 1.0
        for ranking in rankings:
            chances = [reach * chance for chance in self.calibration.chances(ranking).values()]
            added += [chance for chance in chances if chance > _FLOOR]
            reach = chances[0]
        self.yields.append(added)

    def worth(self, chance: float, row_price: float) -> float:
        """The tokens that a pass over a node of this chance is likely to gain, net of their rows."""
        chance *= 0.5**self.calibration.drought  # the yields would take too long to show it
        gains = (chance * each - row_price for added in self.yields for each in added)
        return sum(gain for gain in gains if gain > 0) / len(self.yields)


class Planner:
    def __init__(self, experience: Experience, tokens: list[int], drafter: Ranker | None) -> None:
        self._known, self._tokens, self._drafter = experience, tokens, drafter
        self._repeats = Repeats()
        for token in tokens:
            self._repeats.add(token)
        self._guesses = Guesses(experience.calibration, 0)
        self._saved = 0.0  # of this request's time, and not yet reinvested
        self._probing = False
        self._spent = self._started = 0.0  # on this round; and when its verification began
        self._expected = 1.0
        experience.costs.unsettle()

    def draft(self, room: int) -> Draft:
        """`room` is the most draft tokens that the request could still use."""
        depth = min(room, MAX_DRAFT)
        self._guesses = Guesses(
            self._known.calibration, depth, self._repeats.sequel(depth), self._repeats.match
        )
        self._spent, self._expected = 0.0, 1.0
        draft = self._plan(room) if room and self._known.costs.known else NO_DRAFT
        self._started = self._known.clock()
        return draft

    def _plan(self, room: int) -> Draft:
        prices, guesses, drafter = self._known.costs.prices(), self._guesses, self._drafter
        nodes = guesses.best(MAX_DRAFT, _FLOOR)
        totals = accumulate(node.chance for node in nodes)
        # A repeat shows at once how fast the text could go here.
        rate = max(
            self._known.rate, *(total / price for total, price in zip(totals, prices.verify, strict=False))
        )
        count, row_price = _size(nodes, prices, rate)
        if drafter and (rows := self._wake(drafter, prices, rate, row_price, room)):
            guesses.ranked_depth, batch = drafter.begin(guesses.depth, rows), nodes[:1]
            while batch:
                self._rank(drafter, batch, prices)
                nodes = guesses.best(MAX_DRAFT, _FLOOR)
                count, row_price = _size(nodes, prices, rate)
                batch = self._next_batch(guesses.frontier(nodes[: count + 1]), prices, rate, row_price)
        self._spent += prices.verify[count]
        self._expected = sum(node.chance for node in nodes[: count + 1]) / self._spent
        return draft_of(nodes[: count + 1])

    def _worth(self, node: Node, row_price: float) -> float:
        return self._known.worth(node.chance, row_price) * self._guesses.unexplained(node.path)

    def _wake(self, drafter: Ranker, prices: Prices, rate: float, row_price: float, room: int) -> int:
        """The rows that the drafter's first pass may take, or 0 if it sits this round out."""
        known, usual, behind = self._known, prices.draft(drafter.usual_rows), drafter.behind()
        fewest = min(behind, max(_PROBE_ROWS, drafter.usual_rows))
        gain = self._worth(Node(1, (), 0), row_price) / rate - _CAUTION * usual
        if gain > 0:
            self._probing = False
            saving = max(gain, 1 - 1 / known.rate)  # for each token to come
            advance = min(_TRUST * saving, _MOST_TRUST)
            budget = min(max(advance, _REINVESTED * self._saved), _REINVESTED * saving * room)
            rows = max(prices.draft_rows(usual + budget), drafter.usual_rows)
            return rows if rows >= fewest else 0
        # Probe only if the drafter's record is what keeps it out, and not its cost or a good repeat.
        if self._guesses.unexplained(()) * max(drafter.usual_rows - 1, 1) * (1 - row_price) < rate * usual:
            return 0
        price = prices.draft(fewest)
        burst = price + _PROBE_PASSES * usual
        self._probing = known.probes >= (price if self._probing else burst)
        if not self._probing:
            return 0
        known.probes = min(known.probes, 2 * burst) - price
        return fewest

    def _rank(self, drafter: Ranker, batch: list[Node], prices: Prices) -> None:
        known, started = self._known, self._known.clock()
        rankings = self._guesses.rank(drafter, batch)
        rows = drafter.last_rows
        if rows:
            known.costs.observe(rows, known.clock() - started, drafter=True)
        known.record_yield(rankings[0])
        price = prices.draft(rows or len(batch))
        usual = min(price, prices.draft(max(drafter.usual_rows, len(batch))))
        self._spent += usual  # catching up is no part of the going rate
        self._saved -= (price - usual) / _REINVESTED

    def _next_batch(self, frontier: list[Node], prices: Prices, rate: float, row_price: float) -> list[Node]:
        ranked = sorted(((self._worth(node, row_price), node) for node in frontier), reverse=True)
        totals = accumulate(worth for worth, _ in ranked)
        net = [
            0,
            *(total - _CAUTION * rate * prices.draft(rows) for rows, total in enumerate(totals, start=1)),
        ]
        return [node for _, node in ranked[: net.index(max(net))]]

    def advance(self, draft: Draft, accepted: int, rows: int) -> None:
        """After the verification, which took so many rows. The text has grown by its tokens."""
        known, repeats = self._known, self._repeats
        if rows == len(draft.parents) + 1:  # else it took a prompt too, or met a cold bucket
            known.costs.observe(rows, known.clock() - self._started)
        gained = tuple(self._tokens[len(repeats.tokens) :])
        for depth, token in enumerate(gained):
            repeat = Repeat(repeats.sequel(1)[0], repeats.match) if repeats.match else None
            known.calibration.learn(token, self._guesses.ranking(gained[:depth]), repeat)
            repeats.add(token)
        known.rate = max(_STEADINESS * known.rate + (1 - _STEADINESS) * self._expected, 1)
        known.probes += _PROBING * self._spent
        self._saved += len(gained) - self._spent
        if self._drafter:
            self._drafter.advance(accepted)


def _size(nodes: list[Node], prices: Prices, rate: float) -> tuple[int, float]:
    """How many of the nodes after the root to verify, and the chance that one more would have to beat."""
    totals = list(accumulate(node.chance for node in nodes))
    net = [total - rate * price for total, price in zip(totals, prices.verify, strict=False)]
    with_one_more = max(total - rate * price for total, price in zip(totals, prices.verify[1:], strict=False))
    return net.index(max(net)), max(max(net) - with_one_more, 0)
