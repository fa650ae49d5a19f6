"""Adds up the time that the drafter's and the target's passes take, for the statistics of requests."""

from typing import Any

from specfast.backends.queue import Queue
from specfast.drafters.base import Speculator


class PassTimes:
    def __init__(self, queue: Queue, speculator: Speculator | None) -> None:
        self._queue, self._speculator = queue, speculator
        self._seconds = [0.0, 0.0]  # These are the target's and the drafter's.
        self._pending: list[tuple[Any, Any, bool]] = []

    def note(self, start: Any, end: Any, drafter: bool) -> None:
        """Takes two marks of the queue, which the device need not have reached."""
        self._pending.append((start, end, drafter))

    def settle(self) -> None:
        """Reads the marks, once the host has waited for the device anyway."""
        pending, self._pending = self._pending, []
        for start, end, drafter in pending:
            self._seconds[drafter] += self._queue.seconds(start, end)

    def totals(self) -> tuple[float, float]:
        """Returns the drafter's seconds so far, and the target's."""
        return self._seconds[True] + (
            self._speculator.guess_seconds if self._speculator else 0
        ), self._seconds[False]
