"""Ends a text at a stop string, however the tokens cut it."""

import re
from collections.abc import Mapping, Sequence

# The marks are the surrogates, which no decoded text holds.
_FIRST_MARK = 0xD800
_MARKS = 2048


class _Matcher:
    """Passes text on, except from a stop string onwards and while it may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def add(self, piece: str, last: bool) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        matches = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            start, self.found = min(matches)
            return text[:start]
        if last:
            return text
        safe = next(
            (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]


class StopStrings:
    """Matches stop strings against the text, and against the special tokens that the text leaves out.

    Such a token counts only for a stop string that spells it out in full, so "end" does not stop at
    <|im_end|>. It passes through a first matcher as a single character, its mark.
    """

    def __init__(self, stops: Sequence[str], skipped: Mapping[int, str]) -> None:
        named = [token for stop in stops for token, spelling in skipped.items() if spelling in stop]
        self._marks = dict(
            zip(dict.fromkeys(named), map(chr, range(_FIRST_MARK, _FIRST_MARK + _MARKS)), strict=False)
        )
        self._unmark = dict.fromkeys(map(ord, self._marks.values()))
        self._spellings = {ord(mark): skipped[token] for token, mark in self._marks.items()}
        marked = []
        if marks := {skipped[token]: mark for token, mark in self._marks.items()}:
            pattern = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))
            marked = [pattern.sub(lambda found: marks[found[0]], s) for s in stops if pattern.search(s)]
        self._marked = _Matcher(marked)
        self._plain = _Matcher(stops)

    @property
    def found(self) -> str | None:
        """The stop string that has ended the text."""
        return self._plain.found or (self._marked.found and self._marked.found.translate(self._spellings))

    def add(self, token: int, piece: str, last: bool) -> str:
        """Takes a token and its text, and returns the text that is now certain to be in the output."""
        if self._marks:
            piece = self._marked.add(piece + self._marks.get(token, ""), last).translate(self._unmark)
        return self._plain.add(piece, last or self._marked.found is not None)
