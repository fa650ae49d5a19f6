"""Keeps the times that the requests' statistics are measured in."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from specfast.drafters.base import Speculator
from specfast.runtime.timeline import Timeline


class EngineClock:
    """Runs only during rounds, so the time that a stream's reader takes does not count."""

    def __init__(self, speculator: Speculator | None) -> None:
        self._speculator = speculator
        # The seconds of all earlier rounds, and the start of the running one. Other threads read the pair.
        self._state: tuple[float, float | None] = (0.0, None)
        self._draft_seconds = self._target_seconds = 0.0
        self.finished: list[Timeline] = []  # Rounds that the device has finished, not yet in the totals.

    def now(self) -> float:
        before, started = self._state
        return before if started is None else before + time.perf_counter() - started

    @contextmanager
    def running(self) -> Iterator[None]:
        self._state = (self.now(), time.perf_counter())
        try:
            yield
        finally:
            self._state = (self.now(), None)

    def totals(self) -> tuple[float, float]:
        """Adds the finished rounds in, and returns the drafter's seconds so far and the target's."""
        while self.finished:
            for span in self.finished.pop().spans:
                if span.work in ("verify", "prefill"):
                    self._target_seconds += span.seconds
                else:
                    self._draft_seconds += span.seconds
        guess_seconds = self._speculator.guess_seconds if self._speculator else 0
        return self._draft_seconds + guess_seconds, self._target_seconds
