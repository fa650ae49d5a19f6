"""N-gram lookup, which guesses that the text will go on as it did after its longest repeated suffix."""


class SuffixAutomaton:
    """Finds the longest suffix that has occurred before, in amortised constant time for each token.

    A state stands for the substrings that end at the same set of positions. Its link is the state
    of their longest suffix that also occurs elsewhere.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.match = 0  # The repeated suffix has this length.
        self._source = 0  # Its earlier occurrence ends here.
        self._transitions: list[dict[int, int]] = [{}]
        self._links, self._lengths, self._ends = [-1], [0], [0]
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
        transitions, links, lengths = self._transitions, self._links, self._lengths
        self.tokens.append(token)
        state, new = self._last, self._state({}, 0, len(self.tokens), len(self.tokens))
        while state >= 0 and token not in transitions[state]:
            transitions[state][token], state = new, links[state]
        if state >= 0:
            old = links[new] = transitions[state][token]
            if lengths[old] > lengths[state] + 1:
                split = self._state(dict(transitions[old]), links[old], lengths[state] + 1, self._ends[old])
                links[old] = links[new] = split
                while state >= 0 and transitions[state][token] == old:
                    transitions[state][token], state = split, links[state]
        self._last, found = new, links[new]
        self.match, self._source = lengths[found], self._ends[found]
        self._ends[found] = len(self.tokens)  # Next time, this more recent occurrence is the better guide.

    def _state(self, transitions: dict[int, int], link: int, length: int, end: int) -> int:
        self._transitions.append(transitions)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._transitions) - 1
