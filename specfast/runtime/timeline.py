"""Records where the time of a round goes. The requests' statistics and the planner both read this."""

from functools import cached_property
from typing import Any, Literal, NamedTuple

from specfast.backends.queue import Queue

Work = Literal[
    "prefill",  # The target's passes for prefill rows that do not fit in the round's last pass.
    "verify",  # The target's last pass of a round.
    "draft pass",  # One pass of the drafter, with the `grow` behind it. Only a timed round has these.
    "drafting",  # All other work on drafts.
]


class Span(NamedTuple):
    work: Work
    rows: int  # The most rows that the pass had room for.
    seconds: float


class Timeline:
    """Holds the host's clock at both ends of a round, and the device's events around each piece of work."""

    def __init__(self, queue: Queue, started: float) -> None:
        self.started = self.ended = started
        self.timed = False  # Whether the planner learns the costs of passes from this round.
        # If the round was left in flight at the end of its step, the seconds until the next step began.
        self.pause: float | None = None
        self._queue = queue
        self._last_event: Any = None
        self._events: list[tuple[Work, int, Any, Any]] = []  # Each span has an event at either end.

    def begin(self) -> None:
        """Starts a span. The time since the end of the last one counts as the host's."""
        self._last_event = self._queue.mark()

    def end(self, work: Work, rows: int = 0) -> None:
        """Ends a span once the device has done all that is launched so far, and starts the next."""
        event = self._queue.mark()
        self._events.append((work, rows, self._last_event, event))
        self._last_event = event

    @cached_property
    def spans(self) -> list[Span]:
        """The spans of a round that the device has finished."""
        return [Span(work, rows, self._queue.seconds(start, end)) for work, rows, start, end in self._events]
