"""Gemma 4's format: a channel for thought, and calls like call:name{key:<|"|>text<|"|>}."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specfast.text.calls import Calls
from specfast.text.cursor import Cursor, Reading, Unreadable
from specfast.text.lark import Lark
from specfast.text.lenient_json import RAW_QUOTE
from specfast.text.messages import Message
from specfast.text.tool_formats import json_calls
from specfast.text.tool_formats.base import (
    Channel,
    Schemas,
    Tags,
    ToolFormat,
    Trust,
    with_preambles_as_reasoning,
)
from specfast.text.tool_formats.gemma_grammar import ValueGrammar

_START = "<|tool_call>"
_END = "<tool_call|>"
_OPEN_CHANNEL = "<|channel>"
_THOUGHT = Tags(f"{_OPEN_CHANNEL}thought", "<channel|>")


@dataclass(frozen=True)
class GemmaFormat(ToolFormat):
    reasoning: Tags = _THOUGHT
    starts: tuple[str, ...] = (_START,)
    ends: tuple[str, ...] = (_END,)
    markers: tuple[str, ...] = (_START, _END, RAW_QUOTE, _OPEN_CHANNEL, _THOUGHT.end)
    headers: tuple[str, ...] = (_OPEN_CHANNEL, _THOUGHT.end)

    def read_header(self, cursor: Cursor) -> Reading[Channel]:
        """The model also writes an empty thought when thinking is off, and now and then a tag alone."""
        found = yield from cursor.take(_THOUGHT.start, *self.headers)
        return Channel.REASONING if found == _THOUGHT.start else Channel.TEXT

    def read(self, calls: Calls) -> Reading[None]:
        cursor = calls.cursor
        yield from cursor.take(_START)
        yield from cursor.expect("call:")
        calls.enter()
        function = calls.function((yield from cursor.take_run(r"[\w.:-]")))
        if not (yield from cursor.peek_behind_space("{")):
            raise Unreadable
        yield from json_calls.read_arguments(calls, function, cursor)
        yield from json_calls.end_call(calls, (_START, _END))
        yield from cursor.take_behind_space(_END)

    def behind_start(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        options = [
            f"{lark.text(f'call:{name}')} {ValueGrammar(lark, schema).object(schema)}"
            for name, schema in schemas.items()
        ]
        call = lark.rule(f"({' | '.join(options)}) {lark.text(_END)}")
        return f"{call} ({lark.text(_START)} {call})*" if several else call

    def for_template(
        self, chat: list[Message], tools: Sequence[Mapping[str, Any]], template: str, trust: Trust
    ) -> list[Message]:
        """The template would put such text behind the results, and end the model's turn with it."""
        return with_preambles_as_reasoning(chat)
