"""Keeps the times that the requests' statistics are measured in."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from specfast.drafters.base import Speculator
from specfast.runtime.timeline import Timeline


class EngineClock:
    """Runs only while the host or the device works on a round, so a stream's slow reader does not count."""

    def __init__(self, speculator: Speculator | None) -> None:
        self._speculator = speculator
        # The seconds of all earlier rounds, and the start of the running one. Other threads read the pair.
        self._state: tuple[float, float | None] = (0.0, None)
        self._draft_seconds = self._target_seconds = 0.0
        self._stopped = 0.0  # When the last step ended.
        self._in_flight: list[Timeline] = []  # Rounds that the device may still be working on.
        self._finished: list[Timeline] = []  # Rounds that the device has finished, not yet in the totals.

    def now(self) -> float:
        before, started = self._state
        return before if started is None else before + time.perf_counter() - started

    @contextmanager
    def running(self) -> Iterator[None]:
        """Encloses a step."""
        started = time.perf_counter()
        self._state = (self.now(), started)
        if self._in_flight:
            self._in_flight[-1].pause = started - self._stopped
        try:
            yield
        finally:
            self._state = (self.now(), None)
            self._stopped = time.perf_counter()

    def launch(self, timeline: Timeline) -> None:
        self._in_flight.append(timeline)

    def finish(self, timeline: Timeline) -> None:
        """Notes that the device has finished this round and all before it, whose events can now be read."""
        count = self._in_flight.index(timeline) + 1
        self._finished += self._in_flight[:count]
        del self._in_flight[:count]
        if timeline.pause:  # The device worked on between two steps, for no longer than the round took.
            before, started = self._state
            self._state = (
                before + min(timeline.pause, sum(span.seconds for span in timeline.spans)),
                started,
            )

    def totals(self) -> tuple[float, float]:
        """Adds the finished rounds in, and returns the drafter's seconds so far and the target's."""
        while self._finished:
            for span in self._finished.pop().spans:
                if span.work in ("verify", "prefill"):
                    self._target_seconds += span.seconds
                else:
                    self._draft_seconds += span.seconds
        guess_seconds = self._speculator.guess_seconds if self._speculator else 0
        return self._draft_seconds + guess_seconds, self._target_seconds
