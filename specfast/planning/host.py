"""Learns what the host's own work costs, and keeps the planner from costing more than it saves."""

import math

_FIXED_WORK = 3  # A round's own work is that of about so many requests, by `benchmarks/host.py`.
_ALLOWANCE = 0.01  # Planning that saves nothing may take this share of the time,
_TIMING_SHARE = 0.005  # and learning from timings this share.
_RESERVE = 8  # The budget for planning holds at most this many plain rounds, as savings or as debt.
_FIRST_TIMING = 2  # The first estimate of the host's time is at most this many times the round's passes.
_BURST = 2  # Timing may use up its share of this many seconds at once.
_RISE, _RATE = 0.3, 0.3  # An estimate's logarithm moves at this rate, and upwards by a limited step.
_NOTICEABLE = 0.1  # Where the host takes this share of a round, plain rounds are timed now and then,
_MOST_BETWEEN = 64  # at intervals that grow to this many rounds.


class HostCosts:
    """A round's host time is what is left of it beside its passes."""

    def __init__(self) -> None:
        # Planned and plain rounds each have their time for one request.
        self._seconds: dict[bool, float] = {}
        self._credit = 2.0  # This many plain rounds may still go into planning.
        self._plain_timings = self._since_plain = 0
        self._next_timing = -math.inf

    def seconds(self, planned: bool, size: int) -> float:
        plain = min(self._seconds.values(), default=0)
        return (self._seconds.get(True, plain) if planned else plain) * (size + _FIXED_WORK)

    def observe(self, planned: bool, size: int, seconds: float, pass_seconds: float) -> None:
        """Takes in a timing. Slow ones count less, since interruptions and first runs cause them."""
        if planned not in self._seconds:
            seconds = min(seconds, _FIRST_TIMING * pass_seconds)
        each = max(seconds, 1e-9) / (size + _FIXED_WORK)
        known = self._seconds.get(planned, each)
        self._seconds[planned] = known * math.exp(_RATE * min(math.log(each / known), _RISE))
        if not planned:
            self._plain_timings, self._since_plain = self._plain_timings + 1, 0

    def should_time(self, now: float) -> bool:
        return now >= self._next_timing

    def charge_timing(self, started: float, ended: float) -> None:
        self._next_timing = max(self._next_timing, started - _BURST) + (ended - started) / _TIMING_SHARE

    def out_of_budget(self, now: float) -> bool:
        """Starts a round, and says whether the planner has no time to spend on it at all."""
        self._credit += _ALLOWANCE
        return self._credit <= 0 and now < self._next_timing

    def should_plan(self, timed: bool) -> bool:
        """Decides whether this round is planned. If not, it is plain decoding."""
        return self._credit > 0 and not (
            timed and self._since_plain > min(self._plain_timings, _MOST_BETWEEN)
        )

    def charge_planning(self, size: int, saved: float, round_seconds: float) -> float:
        """Settles a planned round that saved so many plain ones, and returns its extra host time in them."""
        extra = (self.seconds(True, size) - self.seconds(False, size)) / round_seconds
        credit = self._credit + max(saved, 0) - extra
        self._credit = min(max(credit, -_RESERVE), _RESERVE * max(extra, 1))
        self._since_plain += self.seconds(True, size) > _NOTICEABLE * round_seconds
        return extra
