"""Harmony, the format of gpt-oss. An answer is a row of messages, each with a header that names a channel.

    <|channel|>analysis<|message|>The reasoning.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>

Text is in the channel "final", or before a call in "commentary". The recipient may also precede the channel.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specfast.text.calls import Calls
from specfast.text.cursor import Cursor, Reading, Unreadable, discard
from specfast.text.lark import ANY_TEXT, Lark
from specfast.text.messages import Message, as_text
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

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_ANALYSIS = Tags(f"{_CHANNEL}analysis{_MESSAGE}", _END)
_TO_FUNCTION = "to=functions."
# The model knows only "low", "medium" and "high".
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)(?:functions\.)?([^\s<]+)")


def _read_header(cursor: Cursor) -> Reading[str]:
    """Moves to a message's body and returns its header, or "" if a limit has cut that short."""
    start = cursor.at
    if (yield from cursor.copy_until((_MESSAGE, _END), discard)) == _MESSAGE:
        yield from cursor.take(_MESSAGE)
        return cursor.slice(start, cursor.at)
    if cursor.cut_off and (yield from cursor.only_space_is_left()):
        return ""
    raise Unreadable


@dataclass(frozen=True)
class HarmonyFormat(ToolFormat):
    reasoning: Tags = _ANALYSIS
    first_starts: tuple[str, ...] = (_TO_FUNCTION,)
    ends: tuple[str, ...] = (_END, _START)
    markers: tuple[str, ...] = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    headers: tuple[str, ...] = (_START, _CHANNEL, _END)

    def read_header(self, cursor: Cursor) -> Reading[Channel]:
        if (yield from cursor.take(_END)):
            return Channel.TEXT
        header = yield from _read_header(cursor)
        if _RECIPIENT.search(header):
            return Channel.CALL
        return Channel.REASONING if f"{_CHANNEL}analysis" in header else Channel.TEXT

    def read(self, calls: Calls) -> Reading[None]:
        recipient = _RECIPIENT.search((yield from _read_header(calls.cursor)))
        calls.enter()
        function = calls.function(recipient and recipient[1])
        yield from json_calls.read_arguments(calls, function, calls.cursor)
        yield from json_calls.end_call(calls, self.headers)

    def behind_start(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        """The model ends its answer with a call, so there is never a second."""
        body = f"{self._content_type(lark)} {lark.text(_MESSAGE)}"
        options = [f"{lark.text(name)} {body} {lark.json(schema)}" for name, schema in schemas.items()]
        return lark.rule(" | ".join(options))

    def required_grammar(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        start = lark.text(_CHANNEL, f"commentary {_TO_FUNCTION}")
        return f"{start} {self.behind_start(lark, schemas, several)}"

    def optional_grammar(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        preamble = f"{lark.text(_CHANNEL, 'commentary', _MESSAGE)} {lark.text_through(_END)}"
        call = self.required_grammar(lark, schemas, several)
        return f"({preamble} {self.behind_reasoning(lark)})? ({call} | {self.before_text(lark)} {ANY_TEXT})"

    def behind_reasoning(self, lark: Lark) -> str:
        return lark.text(_START, "assistant")

    def before_text(self, lark: Lark) -> str:
        return f"{lark.text(_CHANNEL, 'final')} {self._content_type(lark)} {lark.text(_MESSAGE)}"

    def _content_type(self, lark: Lark) -> str:
        return f'(" " {lark.text(_CONSTRAIN, "json")} | " json")?'

    def thinking_variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The model always reasons, so turning that off asks for as little as it can."""
        effort = given.get("reasoning_effort") or ("medium" if given.get("enable_thinking", True) else "low")
        return {"reasoning_effort": _NEAREST_EFFORT.get(str(effort), effort)}

    def tool_variables(self, tools: Sequence[Mapping[str, Any]], disguise: Disguise) -> dict[str, Any]:
        """The template drops the descriptions within a parameter, and writes most arrays as any[]."""
        functions = [declaration(tool, levels=0) for tool in tools]
        for function in functions:
            for parameter in function["parameters"].get("properties", {}).values():
                if "enum" in parameter and "default" in parameter:  # It fails unless that is a string.
                    parameter["default"] = as_text(parameter["default"])
        return {"tools": [{"type": "function", "function": function} for function in functions]}

    def for_template(
        self, chat: list[Message], tools: Sequence[Mapping[str, Any]], template: str, trust: Trust
    ) -> list[Message]:
        """The template refuses an earlier answer that still has its headers, as `result.text` does."""
        rewritten = []
        for message in chat:
            content = message["content"]
            if (
                message["role"] == "assistant"
                and isinstance(content, str)
                and content.startswith(trust(_CHANNEL))
            ):
                headers, _, body = content.rpartition(trust(_MESSAGE))
                is_final = headers.rpartition(trust(_CHANNEL))[2].startswith("final")
                message = {**message, "content": body if is_final else ""}
            rewritten.append(message)
        return with_preambles_as_reasoning(rewritten)
