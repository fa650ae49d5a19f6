"""N-gram lookup, which drafts the text to go on as it did after its longest repeated suffix."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from specfast.backends.trees import LONGEST_MATCH
from specfast.text.constraint import Constraint

LOOKUP = "lookup"
_ROOM = 16  # A prediction's history is this many times its length, so that few of its n-grams collide.
_ORDERS = (12, 6, 3)  # The history is searched for suffixes of these lengths.
# A match in another answer counts as this much shorter, since a long history has many by chance.
_HANDICAP = 2
_LONGEST = LONGEST_MATCH + _HANDICAP
_BOUNDARY = -1  # Stands between two answers in the history.


class SuffixAutomaton:
    """Finds the longest suffix that has occurred before, in amortised constant time for each token.

    A state stands for the substrings that end at the same set of positions. Its link is the state
    of their longest suffix that also occurs elsewhere.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.match = 0  # The length of the repeated suffix.
        self._source = 0  # The end of the suffix's earlier occurrence.
        self._transitions: list[dict[int, int]] = [{}]
        self._links = [-1]
        self._lengths = [0]
        self._ends = [0]
        self._last = 0

    def continuation(self, length: int) -> list[int]:
        """Returns what followed the suffix before. If that reaches the end of the text, it repeats."""
        found = self.tokens[self._source : self._source + length] if self.match else []
        return (found * -(-length // len(found)))[:length] if 0 < len(found) < length else found

    def sync(self, text: list[int]) -> None:
        """Adds the tokens that the text has gained since the last call."""
        for token in text[len(self.tokens) :]:
            self.add(token)

    def add(self, token: int) -> None:
        transitions = self._transitions
        links = self._links
        lengths = self._lengths
        self.tokens.append(token)
        state = self._last
        new = self._state({}, 0, len(self.tokens), len(self.tokens))
        while state >= 0 and token not in transitions[state]:
            transitions[state][token] = new
            state = links[state]
        if state >= 0:
            old = links[new] = transitions[state][token]
            if lengths[old] > lengths[state] + 1:
                split = self._state(dict(transitions[old]), links[old], lengths[state] + 1, self._ends[old])
                links[old] = links[new] = split
                while state >= 0 and transitions[state][token] == old:
                    transitions[state][token] = split
                    state = links[state]
        self._last = new
        found = links[new]
        self.match = lengths[found]
        self._source = self._ends[found]
        self._ends[found] = len(self.tokens)  # Next time, this more recent occurrence is the better guide.

    def _state(self, transitions: dict[int, int], link: int, length: int, end: int) -> int:
        self._transitions.append(transitions)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._transitions) - 1


def _scope_id(scope: bytes) -> int:
    """A scope is a digest, so its first bytes tell it from the others."""
    return int.from_bytes(scope[:8], "little", signed=True)


class History:
    """Keeps the latest answers of all requests in a ring, with a hash table of their n-grams.

    Of equal n-grams, the latest wins. What the table finds is checked against the ring, so neither a
    collision nor an overwritten answer can mislead. An answer is only found within its own scope.
    """

    def __init__(self, capacity: int = 1 << 20) -> None:
        self._ring = memoryview(np.zeros(capacity, dtype=np.int32))  # type: ignore[arg-type]
        self._table = memoryview(np.zeros(2 * capacity, dtype=np.int32))  # type: ignore[arg-type]
        self._scopes = memoryview(np.zeros(capacity, dtype=np.int64))  # type: ignore[arg-type]
        self._next = 0

    def add(self, tokens: list[int], answer: int, scope: bytes = b"") -> None:
        """Keeps the tokens from the index `answer` on, with enough of the prompt to find their start."""
        start = max(answer - _LONGEST, len(tokens) - len(self._ring) + 2, 0)
        text = (_BOUNDARY, *tokens[start:], _BOUNDARY)
        table = self._table
        first = self._next if self._next + len(text) <= len(self._ring) else 0
        np.asarray(self._ring)[first : first + len(text)] = text
        np.asarray(self._scopes)[first : first + len(text)] = owner = _scope_id(scope)
        self._next = first + len(text)
        for order in _ORDERS:
            for end in range(1 + max(answer - start, order), len(text) - 1):
                table[hash((owner, text[end - order : end])) % len(table)] = first + end

    def find(self, tokens: list[int], scope: bytes = b"") -> tuple[int, int]:
        """Returns the length of a long suffix that an answer has too, or 0, and where that answer goes on."""
        ring = self._ring
        suffix = tuple(tokens[-_LONGEST:])
        owner = _scope_id(scope)
        for order in _ORDERS:
            end = self._table[hash((owner, suffix[-order:])) % len(self._table)]
            match = 0
            while match < min(len(suffix), end) and ring[end - 1 - match] == suffix[-1 - match]:
                match += 1
            if match >= order and ring[end] != _BOUNDARY and self._scopes[end] == owner:
                return match, end
        return 0, 0

    def continuation(self, start: int, length: int) -> list[int]:
        found = [*self._ring[start : start + length].tolist(), _BOUNDARY]
        return found[: found.index(_BOUNDARY)]


class Lookup:
    """Finds a request's best n-gram draft in its text, its prediction, earlier answers or its grammar."""

    def __init__(
        self,
        tokens: list[int],
        history: History | None = None,
        prediction: Sequence[int] = (),
        constraint: Constraint | None = None,
        scope: bytes = b"",
    ) -> None:
        self._scope = scope
        self.tokens = tokens
        self._automaton = SuffixAutomaton()
        self._constraint = constraint
        self._elsewhere = [(LOOKUP, history, _HANDICAP)] if history else []
        if prediction:
            text = [*tokens[-_LONGEST:], *prediction]
            (predicted := History(_ROOM * len(text))).add(text, len(text) - len(prediction), scope)
            self._elsewhere.insert(0, ("prediction", predicted, 0))
        self.source = LOOKUP  # Where the last draft was found.
        # Returns the last draft, up to a given length.
        self.continuation: Callable[[int], list[int]] = self._automaton.continuation

    def sync(self) -> None:
        """Indexes the tokens that the text has gained."""
        self._automaton.sync(self.tokens)

    def find(self) -> int:
        """Returns the length of the best match for the text as it is now, or 0."""
        self.sync()
        match = min(self._automaton.match, LONGEST_MATCH)
        self.source = LOOKUP
        self.continuation = self._automaton.continuation
        for source, history, handicap in self._elsewhere if match < LONGEST_MATCH else ():
            other, start = history.find(self.tokens, self._scope)
            if (other := min(other - handicap, LONGEST_MATCH)) > match:
                match = other
                self.source = source
                self.continuation = partial(history.continuation, start)
        if (
            self._constraint
            and (forced := self._constraint.forced())
            and self.continuation(len(forced)) != forced
        ):
            # A few forced tokens count as a short match, so that the drafter still goes on behind them.
            match = min(2 * len(forced), LONGEST_MATCH)
            self.source = "grammar"
            self.continuation = lambda length: forced[:length]
        return match
