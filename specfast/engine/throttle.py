"""Keeps a slow grammar from slowing the other requests of its batch."""

import time

from specfast.engine.request import EngineRequest

_PAUSE = 4  # After a slow grammar's round, the other requests run alone for this many times its seconds.


class GrammarThrottle:
    """Lets the requests whose grammars went over their budget take turns, in a fifth of the time."""

    def __init__(self) -> None:
        self._next_turn = 0.0

    def members(self, running: list[EngineRequest]) -> list[EngineRequest]:
        """Returns the requests that take part in the next round."""
        sitting_out = [
            request for request in running if request.constraint and request.constraint.over_budget
        ]
        sitting_out.sort(key=lambda request: request.last_round)
        if len(sitting_out) == len(running) or time.monotonic() >= self._next_turn:
            del sitting_out[:1]
        members = [request for request in running if request not in sitting_out]
        for request in members:
            if request.constraint:
                request.constraint.seconds = 0
        return members

    def charge(self, members: list[EngineRequest]) -> None:
        """Takes note of a round that has run."""
        constraints = (request.constraint for request in members if request.constraint)
        if seconds := sum(constraint.seconds for constraint in constraints if constraint.over_budget):
            self._next_turn = time.monotonic() + _PAUSE * seconds
