"""Learns what the host's own work costs, and keeps the planner from costing more than it saves."""

import math

_FIXED_WORK = 3  # The host's time for a round of B requests is taken to be proportional to B + _FIXED_WORK.
_FIRST_TIMING = 2  # The first estimate of the host's time is at most this many times the round's passes.
_RATE = 0.3  # An estimate's logarithm moves this share of the way to each timing.
_MAX_RISE = 0.3  # A timing counts as at most this far above the estimate, as a natural logarithm.

_ALLOWANCE = 0.01  # The share of the time that planning may take even if it saves nothing.
_RESERVE = 8  # The budget for planning holds at most this many plain rounds, as savings or as debt.

_TIMING_SHARE = 0.005  # The share of the time that may go into learning from timings.
_BURST = 2  # Timing may use up its share of this many seconds at once.
_NOTICEABLE = 0.1  # Where the host takes this share of a round, a plain round is timed now and then.
_MAX_INTERVAL = 64  # The interval between such plain rounds grows by one each time, up to this.


class HostCosts:
    """A round's host time is what is left of it beside its passes."""

    def __init__(self, overlaps: bool = False) -> None:
        """`overlaps` says that a plain round is launched while the last runs, which hides its host time."""
        self._overlaps = overlaps
        self._unit_seconds: dict[bool, float] = {}  # For one unit of work, by whether the round is planned.
        self._budget = 2.0  # The plain rounds that may still go into planning.
        self._plain_timings = self._planned_since = 0  # Timed plain rounds, and planned ones since the last.
        self._next_timing = -math.inf

    def seconds(self, planned: bool, size: int) -> float:
        """Returns the host's time in a round of `size` requests. A plain round never takes the longer."""
        if self._overlaps and not planned:
            return 0
        plain = min(self._unit_seconds.values(), default=0)
        return (self._unit_seconds.get(True, plain) if planned else plain) * (size + _FIXED_WORK)

    def observe(self, planned: bool, size: int, seconds: float, pass_seconds: float) -> None:
        """Takes in a timing. Slow ones count less, since interruptions and first runs cause them."""
        if planned not in self._unit_seconds:
            seconds = min(seconds, _FIRST_TIMING * pass_seconds)
        observed = max(seconds, 1e-9) / (size + _FIXED_WORK)
        known = self._unit_seconds.get(planned, observed)
        self._unit_seconds[planned] = known * math.exp(_RATE * min(math.log(observed / known), _MAX_RISE))
        if not planned:
            self._plain_timings += 1
            self._planned_since = 0

    @property
    def has_budget(self) -> bool:
        return self._budget > 0

    def should_time(self, now: float) -> bool:
        return now >= self._next_timing

    def charge_timing(self, started: float, ended: float) -> None:
        """Puts the next timing off, so that learning from this one has taken its share of the time."""
        self._next_timing = max(self._next_timing, started - _BURST) + (ended - started) / _TIMING_SHARE

    def out_of_budget(self, now: float) -> bool:
        """Adds a round's allowance to the budget, and says whether it can be neither planned nor timed."""
        self._budget += _ALLOWANCE
        return not self.has_budget and not self.should_time(now)

    def should_plan(self, timed: bool) -> bool:
        """Decides whether this round is planned. If not, it is plain decoding."""
        plain_timing_is_due = self._planned_since > min(self._plain_timings, _MAX_INTERVAL)
        return self.has_budget and not (timed and plain_timing_is_due)

    def charge_planning(self, size: int, saved: float, round_seconds: float) -> float:
        """Adds what a planned round has saved to the budget, and takes off and returns its extra host time.

        Both are in plain rounds, each of which takes `round_seconds`.
        """
        extra = (self.seconds(True, size) - self.seconds(False, size)) / round_seconds
        budget = self._budget + max(saved, 0) - extra
        self._budget = min(max(budget, -_RESERVE), _RESERVE * max(extra, 1))
        if not self._overlaps and self.seconds(True, size) > _NOTICEABLE * round_seconds:
            self._planned_since += 1
        return extra
