"""Reads a model's answer as it arrives, and tells its reasoning, its text and its tool calls apart."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from specfast.text.calls import Calls
from specfast.text.cursor import Cursor, Reading, Unreadable, discard
from specfast.text.events import CallEnd, Event, Reasoning, Text
from specfast.text.functions import Functions
from specfast.text.tool_formats.base import Channel, ToolFormat
from specfast.text.tool_formats.hermes import HermesFormat


class Thinking(Enum):
    NEVER = auto()  # The model does not reason, or the prompt has closed its reasoning.
    MAYBE = auto()  # The answer may open with the tag.
    OPEN = auto()  # The prompt has opened it.


@dataclass(frozen=True)
class AnswerFormat:
    """Says what one request's answer may hold."""

    thinking: Thinking = Thinking.NEVER
    format: ToolFormat = field(default_factory=HermesFormat)
    functions: Functions = field(default_factory=dict)
    several_calls: bool = True  # With False, the calls behind the first are dropped.

    def read_opening(self, cursor: Cursor, read_reasoning: Callable[[], Reading[None]]) -> Reading[str]:
        """Moves over any reasoning that opens the answer, and returns the tag that will close its text."""
        if self.thinking == Thinking.NEVER:
            return ""
        start = self.format.reasoning.start
        if self.thinking == Thinking.MAYBE and not (yield from cursor.take_behind_space(start)):
            return ""
        yield from read_reasoning()
        yield from cursor.take_run(r"\n")
        if (wrapper := self.format.wrapper) and (yield from cursor.take_behind_space(wrapper.start)):
            return wrapper.end
        return ""


class _Trimmed:
    """Passes text on, and holds white space back until other text follows it."""

    def __init__(self, emit: Callable[[str], object], keeps_leading_space: bool) -> None:
        self._emit = emit
        self._space: list[str] = []
        self._has_begun = keeps_leading_space

    def write(self, text: str) -> None:
        if not self._has_begun:
            text = text.lstrip()
        if body := text.rstrip():
            self._emit("".join(self._space) + body)
            self._space.clear()
            self._has_begun = True
        self._space.append(text[len(body) :])

    def flush(self) -> None:
        if space := "".join(self._space):
            self._emit(space)
        self._space.clear()


class AnswerReader:
    """Gives the same events however the answer is cut into pieces, except for where texts are split."""

    def __init__(self, answer: AnswerFormat) -> None:
        self.has_reasoning = False
        self.reasoning_end = 0  # Where in the answer's text the reasoning has ended, once it has.
        self._answer = answer
        self._format = answer.format
        self._call_starts = answer.format.starts if answer.functions else ()
        self._cursor = Cursor()
        self._has_call = False
        self._events: list[Event] = []
        self._reasoning = _Trimmed(lambda text: self._events.append(Reasoning(text)), False)
        self._text = _Trimmed(lambda text: self._events.append(Text(text)), True)
        self._parser = self._read()

    def add(self, text: str) -> list[Event]:
        """Takes the next piece, and returns the events that are now certain."""
        self._cursor.add(text)
        next(self._parser, None)
        events = self._events
        self._events = []
        return events

    def finish(self, text: str, cut_off: bool) -> list[Event]:
        """Takes the last piece. `cut_off` says that a limit or a stop string has ended the answer."""
        self._cursor.ended = True
        self._cursor.cut_off = cut_off
        return self.add(text)

    def _read(self) -> Reading[None]:
        wrapper_end = yield from self._answer.read_opening(self._cursor, self._read_first_reasoning)
        yield from self._read_content(wrapper_end)
        if not self._has_call:
            self._text.flush()

    def _read_first_reasoning(self) -> Reading[None]:
        yield from self._read_reasoning()
        self.reasoning_end = self._cursor.at

    def _read_reasoning(self) -> Reading[None]:
        self.has_reasoning = True
        end = self._format.reasoning.end
        stops = (end, *self._call_starts)
        while (yield from self._cursor.copy_until(stops, self._reasoning.write)) in self._call_starts:
            yield from self._read_calls_in_reasoning()
        yield from self._cursor.take(end)

    def _read_calls_in_reasoning(self) -> Reading[None]:
        """Calls within the reasoning are made if the answer ends with them. Any others are only drafts."""
        cursor = self._cursor
        end = self._format.reasoning.end
        start = cursor.at
        events: list[Event] = []
        while readable := (yield from self._attempt(Calls(cursor, self._answer.functions, events.append))):
            if not (yield from cursor.peek_behind_space(*self._call_starts)):
                break
            yield from cursor.skip_space()
        draft_end = cursor.at
        if readable:
            yield from cursor.take_behind_space(end)
            if (yield from cursor.only_space_is_left()) and not cursor.cut_off:
                for event in events:
                    self._emit_call(event)
                return
        cursor.at = start
        # A draft may have run over the tag that ends the reasoning.
        while cursor.at < draft_end and not (yield from cursor.peek(end)):
            cursor.at += 1
        self._reasoning.write(cursor.slice(start, cursor.at))

    def _read_content(self, wrapper_end: str) -> Reading[None]:
        cursor = self._cursor
        if self._answer.functions and (yield from cursor.peek_behind_space(*self._format.first_starts)):
            self._text.write((yield from cursor.take_run(r"\s")))
            yield from self._read_calls(opens_answer=True)
        stops = (*self._call_starts, *self._format.headers, *filter(None, [wrapper_end]))
        while stop := (yield from cursor.copy_until(stops, self._write_text)):
            if stop == wrapper_end:
                cursor.at += len(stop)
            elif stop in self._format.headers:
                yield from self._read_channel()
            else:
                yield from self._read_calls(opens_answer=False)

    def _read_channel(self) -> Reading[None]:
        """Reads a header, and any reasoning or call that it announces."""
        cursor = self._cursor
        start = cursor.at
        try:
            channel = yield from self._format.read_header(cursor)
        except Unreadable:
            self._write_text(cursor.slice(start, cursor.at))
            return
        if channel == Channel.CALL:
            cursor.at = start
            yield from self._read_calls(opens_answer=False)
        elif channel == Channel.REASONING:
            yield from self._read_reasoning()

    def _write_text(self, text: str) -> None:
        self._text.write(text)
        if not self._answer.functions:  # Only a call would drop the white space before it.
            self._text.flush()

    def _read_calls(self, opens_answer: bool) -> Reading[None]:
        cursor = self._cursor
        calls = Calls(cursor, self._answer.functions, self._emit_call, opens_answer)
        if (yield from self._attempt(calls)):
            return
        if calls.entered:
            yield from cursor.copy_until(self._format.ends, discard)
        self._text.write(cursor.slice(calls.unread, cursor.at))

    def _attempt(self, calls: Calls) -> Reading[bool]:
        """Says whether the format can read calls here. The cursor moves on either way."""
        start = self._cursor.at
        try:
            yield from self._format.read(calls)
        except Unreadable:
            calls.fail()
            self._cursor.at = max(self._cursor.at, start + 1)
            return False
        calls.succeed()
        return True

    def _emit_call(self, event: Event) -> None:
        if self._answer.several_calls or not self._has_call:
            self._events.append(event)
        self._has_call |= isinstance(event, CallEnd)
