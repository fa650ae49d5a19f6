"""Gemma 4's format: a channel for thought, and calls like call:name{key:<|"|>text<|"|>}."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specfast.text.calls import Calls
from specfast.text.cursor import Cursor, Reading, Unreadable
from specfast.text.functions import Schema
from specfast.text.lark import Lark
from specfast.text.lenient_json import RAW_QUOTE
from specfast.text.messages import RESULT_ROLES, Message
from specfast.text.tool_formats import json_calls
from specfast.text.tool_formats.base import (
    Channel,
    Disguise,
    Schemas,
    Tags,
    ToolFormat,
    Trust,
    with_preambles_as_reasoning,
)
from specfast.text.tool_formats.declarations import declaration
from specfast.text.tool_formats.gemma_grammar import ValueGrammar

_START = "<|tool_call>"
_END = "<tool_call|>"
_OPEN_CHANNEL = "<|channel>"
_THOUGHT = Tags(f"{_OPEN_CHANNEL}thought", "<channel|>")
# The first releases of the template take a parameter with one of these names for a keyword, and skip it.
_SKIPPED_NAMES = "description", "type", "properties", "required", "nullable"
_LEVELS = 8  # The template calls itself for each level within a parameter.


def _with_disguised_names(schema: Schema, disguise: Disguise) -> Schema:
    disguised = dict(schema)
    if schema.get("type") == "array" and "items" in schema:
        disguised["items"] = _with_disguised_names(schema["items"], disguise)
    if schema.get("type") == "object":
        disguised["properties"] = {
            disguise(name) if name in _SKIPPED_NAMES else name: _with_disguised_names(part, disguise)
            for name, part in schema["properties"].items()
        }
    return disguised


def _with_one_text_a_turn(chat: list[Message]) -> list[Message]:
    """Moves the text beside a message's calls to the model's next message in the same turn."""
    rewritten = list(chat)
    earlier = None  # The place of the turn's latest message with calls.
    for index, message in enumerate(chat):
        if message["role"] == "assistant" and earlier is not None and (text := rewritten[earlier]["content"]):
            rewritten[earlier] = {**rewritten[earlier], "content": ""}
            rewritten[index] = {**message, "content": f"{text}\n\n{message['content']}".rstrip()}
        if message["role"] not in RESULT_ROLES:
            earlier = index if message.get("tool_calls") else None
    return rewritten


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

    def tool_variables(self, tools: Sequence[Mapping[str, Any]], disguise: Disguise) -> dict[str, Any]:
        functions = [declaration(tool, _LEVELS) for tool in tools]
        for function in functions:
            function["parameters"] = _with_disguised_names(function["parameters"], disguise)
        return {"tools": [{"type": "function", "function": function} for function in functions]}

    def for_template(
        self, chat: list[Message], tools: Sequence[Mapping[str, Any]], template: str, trust: Trust
    ) -> list[Message]:
        """The template puts the text beside calls behind their results, and ends the model's turn there."""
        return _with_one_text_a_turn(with_preambles_as_reasoning(chat))
