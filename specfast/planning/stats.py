"""Holds what the planner has learnt, over all requests of an engine."""

import time
from collections import defaultdict, deque
from collections.abc import Callable

from specfast.drafters.base import Ranking, Speculator
from specfast.planning.calibration import Calibration
from specfast.planning.costs import Costs


class PlannerStats:
    """Starts from priors, given the rows that the back end finds cheap and the bytes of the target's pass."""

    def __init__(
        self,
        speculator: Speculator | None,
        cheap_rows: int,
        target_bytes: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.speculator, self.clock = speculator, clock
        share = max(speculator.bytes_per_pass / target_bytes, 0.001) if speculator else 1
        self.costs, self.calibration = Costs(cheap_rows, share), Calibration()
        self.speed_ups: dict[int, float] = defaultdict(lambda: 1.0)  # Each batch size has its last round's.
        self.probe_budget = 0.0  # This much time may go into testing a drafter that does not seem to pay.
        # Recent passes of the drafter predict the next one. Each has its candidates' chances for one node.
        self._yields: deque[list[float]] = deque(maxlen=16)
        depth = speculator.block_size or 1 if speculator else 1
        for best, second in ((0.9, 0.05), (0.6, 0.2)):  # These two passes are the prior.
            self._yields.append([best**level * chance for level in range(depth) for chance in (best, second)])

    def record_yield(self, rankings: list[Ranking]) -> None:
        """Takes in what a pass of the drafter has added below one node."""
        added, reach = [], 1.0
        for ranking in rankings:
            chances = [reach * chance for chance in self.calibration.chances(ranking).values()]
            added += chances
            reach = max(chances, default=0)
        self._yields.append(added)

    def expected_gain(self, chance: float, row_price: float) -> float:
        """Returns the tokens that expanding a node of this chance should gain, net of their rows' price."""
        chance *= 0.5**self.calibration.consecutive_misses  # This reacts sooner than the average of passes.
        least = row_price / chance if chance else 1
        paying = [each for added in self._yields for each in added if each > least]
        return (chance * sum(paying) - row_price * len(paying)) / len(self._yields)
