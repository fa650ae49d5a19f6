"""Finds an answer's asides as it arrives: its reasoning, and the tags and headers around its text."""

from contextlib import suppress
from typing import NamedTuple

from specfast.text.answers import AnswerFormat
from specfast.text.cursor import Cursor, Reading, Unreadable
from specfast.text.tool_formats.base import Channel


class Span(NamedTuple):
    text: str
    is_aside: bool


class Asides:
    """Cuts an answer into spans. Unlike the events of `AnswerReader`, they leave out no character."""

    def __init__(self, answer: AnswerFormat) -> None:
        self._answer = answer
        self._format = answer.format
        self._cursor = Cursor()
        self._spans: list[Span] = []
        self._spanned = 0  # How much of the answer is in spans.
        self._parser = self._read()

    def add(self, piece: str, last: bool) -> list[Span]:
        """Takes the next piece, and returns the spans that are now certain."""
        self._cursor.add(piece)
        self._cursor.ended = self._cursor.cut_off = last
        next(self._parser, None)
        spans = self._spans
        self._spans = []
        return spans

    def _end_span(self, is_aside: bool) -> None:
        """Makes a span of what the cursor has moved over since the last one."""
        if text := self._cursor.slice(self._spanned, self._cursor.at):
            self._spans.append(Span(text, is_aside))
        self._spanned = self._cursor.at

    def _read(self) -> Reading[None]:
        wrapper_end = yield from self._answer.read_opening(self._cursor, self._read_reasoning)
        self._end_span(is_aside=True)
        stops = (*self._format.headers, *filter(None, [wrapper_end]))
        while stop := (yield from self._cursor.copy_until(stops, lambda _: self._end_span(is_aside=False))):
            if stop == wrapper_end:
                yield from self._cursor.take(stop)
                self._end_span(is_aside=True)
            else:
                yield from self._read_channel()

    def _read_reasoning(self) -> Reading[None]:
        end = self._format.reasoning.end
        yield from self._cursor.copy_until((end,), lambda _: self._end_span(is_aside=True))
        yield from self._cursor.take(end)

    def _read_channel(self) -> Reading[None]:
        """A header that cannot be read is text."""
        channel = None
        with suppress(Unreadable):
            channel = yield from self._format.read_header(self._cursor)
        if channel == Channel.REASONING:
            yield from self._read_reasoning()
        self._end_span(is_aside=channel is not None)
