"""Adds up the time that the drafter's and the target's passes take, for the statistics of requests."""

from collections import deque
from typing import Any

from specfast.backends.queue import Queue
from specfast.drafters.base import Speculator


class PassTimes:
    def __init__(self, queue: Queue, speculator: Speculator | None) -> None:
        self._queue, self._speculator = queue, speculator
        self._draft_seconds = self._verify_seconds = 0.0
        self._marks: deque[tuple[Any, Any, bool]] = deque()
        self._reached = 0  # The device is past so many of them.

    def note(self, start: Any, end: Any, drafter: bool) -> None:
        """Takes two marks of the queue, which the device need not have reached."""
        self._marks.append((start, end, drafter))

    def waited(self) -> None:
        """Notes that the host has waited for the device."""
        self._reached = len(self._marks)

    def read(self) -> None:
        """Reads the marks that the device is past. That is best done while it is busy again."""
        while self._reached:
            self._reached -= 1
            start, end, drafter = self._marks.popleft()
            if drafter:
                self._draft_seconds += self._queue.seconds(start, end)
            else:
                self._verify_seconds += self._queue.seconds(start, end)

    def totals(self) -> tuple[float, float]:
        """Returns the drafter's seconds so far, and the target's."""
        self.read()
        guessing = self._speculator.guess_seconds if self._speculator else 0
        return self._draft_seconds + guessing, self._verify_seconds
