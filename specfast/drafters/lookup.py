"""Guesses that the text will go on as it did when its ending last occurred."""

from bisect import bisect_left

from specfast.drafters.base import NO_DRAFT, Draft

_LONGEST_MATCH = 32
_CHARACTERS = 0x110000


class Lookup:
    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = ""  # a character for each token, so that str.rfind does the searching

    def match(self) -> int:
        """The length of the longest ending that has occurred before."""
        self._text += "".join(chr(token % _CHARACTERS) for token in self._tokens[len(self._text) :])
        return bisect_left(range(1, _LONGEST_MATCH + 1), True, key=lambda length: self._find(length) < 0)

    def _find(self, length: int) -> int:
        return self._text.rfind(self._text[-length:], 0, -1)

    def chain(self, length: int) -> Draft:
        match = self.match()
        if not match:
            return NO_DRAFT
        start = self._find(match) + match
        sequel = self._tokens[start : start + length]
        return Draft.chain((sequel * length)[:length])  # a sequel that runs into the present repeats

    def tree(self, nodes: int, depth: int) -> Draft:
        return self.chain(min(nodes, depth))

    def advance(self, path: list[int]) -> None:
        """The tokens say it all."""

    def close(self) -> None:
        """Nothing is held."""
