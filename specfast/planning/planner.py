"""`speculate="auto"`: each round drafts what gives the batch the most tokens per second, if anything.

Time is counted in plain rounds of this batch. At the going rate of tokens per plain round, every pass
and row has a price in tokens, and is made if it is expected to gain more. No decision here can
change a token.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import cast

from specfast.drafters.base import NO_DRAFT, Draft, Ranker, Work, together
from specfast.planning.guesses import Node, draft_of
from specfast.planning.outlook import FLOOR, Experience, Outlook
from specfast.settings import MAX_DRAFT

_PROBING = 0.02  # the share of the time in which a drafter that does not pay may show that it would
_HOPELESS = 8  # misses in a row, beyond bad luck, at which that share is halved
_PROBE_ROWS, _PROBE_PASSES = 16, 4  # the least context, and the fewest passes, worth waking it for
# Ahead of earning it, a drafter may spend on catching up what it saves in so many tokens, up to a bound.
_TRUST, _MOST_TRUST = 12, 3.5
_REINVESTED = 0.25  # of the time that drafting has saved, for a longer look at the context
_CAUTION = 1.2  # on the price of a drafter's pass: acting on every hopeful estimate loses on average
_DOUBT = 0.1  # likewise, the share of a drafted row's price that its chance must beat it by
_STEADINESS = 0.85  # of the going rate
_ROOT = Node(1, (), 0)

Batch = dict[Outlook, list[Node]]  # for a pass of the drafter


class Planner:
    """Of one round."""

    def __init__(self, experience: Experience, rooms: Mapping[Outlook, int], others: int, spare: int) -> None:
        """The target's pass has `others` rows that are not ours, and room for `spare` drafted ones."""
        self._known, self._members, self._size = experience, list(rooms), len(rooms)
        self._others, self._spare = others, min(spare, MAX_DRAFT * len(rooms))
        for member, room in rooms.items():
            member.open(room)
        self._spent = 0.0

    def drafts(self) -> Work[list[Draft]]:
        known, size = self._known, self._size
        if not known.costs.known or not any(member.room for member in self._members):
            for member in self._members:
                member.spent = 1
            return [NO_DRAFT] * size
        self._prices = prices = known.costs.prices().of_batch(size, self._others, self._spare)
        self._trees = {member: member.guesses.best(MAX_DRAFT, FLOOR) for member in self._members}
        # A repeat shows at once how fast the text could go here.
        at_once = (total / price for total, price in zip(self._merged()[1], prices.verify, strict=False))
        self._rate = max(size * known.speed_ups[size], *at_once)
        self._choose()
        batch = self._wake()
        while batch:
            yield from self._rank(batch)
            self._choose()
            batch = self._next_batch(batch)

        chosen = [self._chosen[member] for member in self._members]
        self._spent += prices.verify[sum(map(len, chosen)) - size]
        expected = sum(node.chance for nodes in chosen for node in nodes) / size / self._spent
        known.speed_ups[size] = max(_STEADINESS * known.speed_ups[size] + (1 - _STEADINESS) * expected, 1)
        known.probes += _PROBING * self._spent / (1 + min(known.calibration.drought / _HOPELESS, 1))
        for member in self._members:
            member.share, member.spent = 1 / size, self._spent
        return [draft_of(nodes) for nodes in chosen]

    @contextmanager
    def verifying(self, rows: Callable[[], int]) -> Iterator[None]:
        """Times the target's pass. `rows` gives its size afterwards, or 0 if it is no guide to others."""
        started = self._known.clock()
        yield
        if self._members and rows():
            self._known.costs.observe(rows(), self._known.clock() - started)

    def _merged(self) -> tuple[list[Outlook], list[float]]:
        """The owners of all nodes, the likeliest first, and the tokens expected of 0, 1, ... nodes."""
        nodes = [(node.chance, member) for member, tree in self._trees.items() for node in tree[1:]]
        nodes.sort(key=lambda node: -node[0])
        return [member for _, member in nodes], list(accumulate((c for c, _ in nodes), initial=self._size))

    def _choose(self) -> None:
        """The nodes to verify, and the chance that one more would have to beat."""
        (owners, totals), rate, verify = self._merged(), self._rate * (1 + _DOUBT), self._prices.verify
        net = [total - rate * price for total, price in zip(totals, verify, strict=False)]
        one_more = (total - rate * price for total, price in zip(totals, verify[1:], strict=False))
        self._row_price = max(max(net) - max(one_more, default=max(net) - 1), 0)
        counts = Counter(owners[: net.index(max(net))])
        self._chosen = {member: tree[: 1 + counts[member]] for member, tree in self._trees.items()}

    def _paying(self, worths: list[float], rows: int) -> tuple[int, float]:
        """How many nodes one pass of the drafter should take, at so many rows each, and the time it gains."""
        totals = accumulate(worths[: (self._size + self._spare) // rows])
        net = [0.0]
        for count, total in enumerate(totals, start=1):
            net.append(total / self._rate - _CAUTION * self._prices.draft(count * rows))
        return net.index(max(net)), max(net)

    def _wake(self) -> Batch:
        """The roots whose drafters take part in this round."""
        able = [
            (each.worth(_ROOT, self._row_price), each) for each in self._members if each.drafter and each.room
        ]
        if not able:
            return {}
        able.sort(key=lambda pair: -pair[0])
        best = able[0][1]
        count, gain = self._paying([worth for worth, _ in able], _drafter(best).usual_rows)
        allowed = {each: self._allowance(each, gain / self._size) for _, each in able[:count]} or {
            best: self._probe(best)
        }
        woken: Batch = {}
        for member, rows in allowed.items():
            if rows:
                drafter, guesses, price = _drafter(member), member.guesses, self._prices.draft
                catching_up = price(max(min(drafter.behind(), rows), drafter.usual_rows)) - price(
                    drafter.usual_rows
                )
                member.saved -= catching_up / _REINVESTED  # it is no part of the going rate
                guesses.ranked_depth, woken[member] = drafter.begin(guesses.depth, rows), [_ROOT]
        return woken

    def _allowance(self, member: Outlook, gain: float) -> int:
        """The rows that a drafter which pays may take to catch up, or 0 if those are too few."""
        drafter, prices, member.probing = _drafter(member), self._prices, False
        saving = max(gain, (1 - 1 / self._known.speed_ups[self._size]) / self._size)  # for each token to come
        advance = min(_TRUST * saving, _MOST_TRUST / self._size)
        budget = min(max(advance, _REINVESTED * member.saved), _REINVESTED * saving * member.room)
        rows = max(prices.draft_rows(prices.draft(drafter.usual_rows) + budget), drafter.usual_rows)
        return rows if rows >= _fewest(drafter) else 0

    def _probe(self, member: Outlook) -> int:
        """Only if the drafter's record is what keeps it out, and not its cost or a good repeat."""
        known, drafter = self._known, _drafter(member)
        usual = self._prices.draft(drafter.usual_rows)
        at_best = member.guesses.unexplained(()) * max(drafter.usual_rows - 1, 1) * (1 - self._row_price)
        if at_best < self._rate * usual or drafter.usual_rows > self._size + self._spare:
            return 0
        price = self._prices.draft(_fewest(drafter))
        burst = price + _PROBE_PASSES * usual
        member.probing = known.probes >= (price if member.probing else burst)
        if not member.probing:
            return 0
        known.probes = min(known.probes, 2 * burst) - price
        return _fewest(drafter)

    def _rank(self, batch: Batch) -> Work[None]:
        known, started = self._known, self._known.clock()
        found = yield from together(
            [each.guesses.rank(_drafter(each), nodes) for each, nodes in batch.items()]
        )
        drafter, nodes = _drafter(next(iter(batch))), [node for some in batch.values() for node in some]
        if drafter.last_rows:
            known.costs.observe(drafter.last_rows, known.clock() - started, drafter=True)
        known.record_yield(found[0][0])
        usual = len(nodes) * (1 if nodes[0].path else drafter.usual_rows)
        self._spent += self._prices.draft(min(drafter.last_rows or usual, usual))
        self._trees |= {member: member.guesses.best(MAX_DRAFT, FLOOR) for member in batch}

    def _next_batch(self, last: Batch) -> Batch:
        frontier = [
            (member.worth(node, self._row_price), member, node)
            for member in last
            for node in member.guesses.frontier(self._chosen[member])
        ]
        frontier.sort(key=lambda entry: -entry[0])
        batch: Batch = {}
        for _, member, node in frontier[: self._paying([worth for worth, *_ in frontier], 1)[0]]:
            batch.setdefault(member, []).append(node)
        return batch


def _drafter(member: Outlook) -> Ranker:
    return cast(Ranker, member.drafter)


def _fewest(drafter: Ranker) -> int:
    return max(min(drafter.behind(), max(_PROBE_ROWS, drafter.usual_rows)), 1)
