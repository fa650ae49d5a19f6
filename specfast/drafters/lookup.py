"""Guesses that the text will go on as it did when its longest repeated ending occurred before."""


class Repeats:
    """A suffix automaton, which finds that ending in amortised constant time for each token.

    A state stands for the stretches of text that end at the same set of places. Its link is the
    state of their longest ending that also occurs elsewhere.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.match = 0  # the length of the ending
        self._source = 0  # where its earlier occurrence ends
        self._moves: list[dict[int, int]] = [{}]
        self._links, self._lengths, self._ends = [-1], [0], [0]
        self._last = 0

    def sequel(self, length: int) -> list[int]:
        """One that runs into the present repeats."""
        return (self.tokens[self._source : self._source + length] * length)[:length] if self.match else []

    def follow(self, text: list[int]) -> None:
        """Adds what the text has grown by."""
        for token in text[len(self.tokens) :]:
            self.add(token)

    def add(self, token: int) -> None:
        moves, links, lengths = self._moves, self._links, self._lengths
        self.tokens.append(token)
        state, new = self._last, self._state({}, 0, len(self.tokens), len(self.tokens))
        while state >= 0 and token not in moves[state]:
            moves[state][token], state = new, links[state]
        if state >= 0:
            old = links[new] = moves[state][token]
            if lengths[old] > lengths[state] + 1:
                split = self._state(dict(moves[old]), links[old], lengths[state] + 1, self._ends[old])
                links[old] = links[new] = split
                while state >= 0 and moves[state][token] == old:
                    moves[state][token], state = split, links[state]
        self._last, found = new, links[new]
        self.match, self._source = lengths[found], self._ends[found]
        self._ends[found] = len(self.tokens)  # next time, the more recent occurrence is the better guide

    def _state(self, moves: dict[int, int], link: int, length: int, end: int) -> int:
        self._moves.append(moves)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._moves) - 1
