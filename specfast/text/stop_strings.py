"""Ends a text at a stop string, however the tokens cut it."""

import re
from collections.abc import Mapping, Sequence

from specfast.text.answers import AnswerFormat
from specfast.text.asides import Asides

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
        text = self._held + piece
        matches = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            start, self.found = min(matches)
            return text[:start]
        if last:
            self._held = ""
            return text
        safe = next(
            (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]


class _ContentMatcher:
    """Works like `_Matcher`, but passes the answer's asides on whatever they hold."""

    def __init__(self, stops: Sequence[str], answer: AnswerFormat) -> None:
        self._matcher = _Matcher(stops)
        self._asides = Asides(answer)
        self._exempt = 0  # How many characters from within `min_new_tokens` are not yet in a span.

    @property
    def found(self) -> str | None:
        return self._matcher.found

    def add(self, piece: str, last: bool, counts: bool) -> str:
        if not counts:
            self._exempt += len(piece)
        passed = ""
        for text, is_aside in self._asides.add(piece, last):
            exempt = len(text) if is_aside else self._exempt
            self._exempt = max(self._exempt - len(text), 0)
            if exempt:  # No stop string reaches across such text.
                passed += self._matcher.add("", last=True) + text[:exempt]
            passed += self._matcher.add(text[exempt:], last=False)
            if self.found:
                return passed
        return passed + self._matcher.add("", last)


class StopStrings:
    """Matches stop strings against an answer's text and calls, but not against its reasoning and headers.

    One that spells out a tag of the answer's format, or a special token that the text leaves out, counts
    anywhere. It must do so in full, so "end" does not stop at <|im_end|>. A token that is left out passes
    through the first matcher as a single character, its mark.
    """

    def __init__(self, stops: Sequence[str], skipped: Mapping[int, str], answer: AnswerFormat) -> None:
        named = [token for stop in stops for token, spelling in skipped.items() if spelling in stop]
        self._marks = dict(
            zip(dict.fromkeys(named), map(chr, range(_FIRST_MARK, _FIRST_MARK + _MARKS)), strict=False)
        )
        self._unmark = dict.fromkeys(map(ord, self._marks.values()))
        self._spellings = {ord(mark): skipped[token] for token, mark in self._marks.items()}
        anywhere = [stop for stop in stops if any(tag in stop for tag in answer.format.tags)]
        if marks := {skipped[token]: mark for token, mark in self._marks.items()}:
            pattern = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))
            anywhere += [pattern.sub(lambda found: marks[found[0]], s) for s in stops if pattern.search(s)]
        self._stops = stops
        self._anywhere = _Matcher(anywhere)
        self._in_content = _ContentMatcher(stops, answer)

    @property
    def found(self) -> str | None:
        """The stop string that has ended the text."""
        anywhere = self._anywhere.found
        return self._in_content.found or (anywhere and anywhere.translate(self._spellings))

    def add(self, token: int, piece: str, last: bool, counts: bool = True) -> str:
        """Takes a token and its text, and returns the text that is now certain to be in the output.

        `counts` is False for the tokens within `min_new_tokens`.
        """
        if not self._stops:
            return piece
        if counts:
            piece = self._anywhere.add(piece + self._marks.get(token, ""), last).translate(self._unmark)
        return self._in_content.add(piece, last or self._anywhere.found is not None, counts)
