"""Keeps a slow grammar from slowing the other requests of its batch."""

import time

from specfast.engine.sequence import Sequence

_PAUSE = 4  # After a slow grammar's round, the other requests run alone for this many times its seconds.


def _is_slow(sequence: Sequence) -> bool:
    return sequence.request.constraint is not None and sequence.request.constraint.over_budget


class GrammarThrottle:
    """Lets the requests whose grammars went over their budget take turns, in a fifth of the time."""

    def __init__(self) -> None:
        self._next_turn = 0.0

    def members(self, running: list[Sequence]) -> list[Sequence]:
        """Returns the sequences that take part in the next round."""
        sitting_out = sorted(filter(_is_slow, running), key=lambda sequence: sequence.last_round)
        if len(sitting_out) == len(running) or time.monotonic() >= self._next_turn:
            del sitting_out[:1]
        members = [sequence for sequence in running if sequence not in sitting_out]
        for sequence in members:
            if sequence.request.constraint:
                sequence.request.constraint.seconds = 0
        return members

    def charge(self, members: list[Sequence]) -> None:
        """Takes note of a round that has run."""
        constraints = (sequence.request.constraint for sequence in members)
        if seconds := sum(each.seconds for each in constraints if each and each.over_budget):
            self._next_turn = time.monotonic() + _PAUSE * seconds
