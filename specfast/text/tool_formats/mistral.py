"""Mistral's formats, whose calls follow [TOOL_CALLS]."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specfast.text.calls import Calls
from specfast.text.cursor import Reading
from specfast.text.lark import Lark
from specfast.text.messages import Message
from specfast.text.tool_formats import json_calls
from specfast.text.tool_formats.base import Schemas, Tags, ToolFormat, Trust

START = "[TOOL_CALLS]"
_ID = "[CALL_ID]"
_ARGUMENTS = "[ARGS]"


def _with_valid_id(entry: Message, key: str) -> Message:
    """The templates demand nine letters and digits."""
    if key not in entry or re.fullmatch(r"[0-9A-Za-z]{9}", old := str(entry[key])):
        return entry
    return {**entry, key: hashlib.sha256(old.encode(errors="replace")).hexdigest()[:9]}


@dataclass(frozen=True)
class MistralFormat(ToolFormat):
    """Is the format of Mistral 7B and Nemo, which is one JSON list."""

    reasoning: Tags = Tags("[THINK]", "[/THINK]")  # noqa: RUF009 (It is a tuple.)
    starts: tuple[str, ...] = (START,)
    ends: tuple[str, ...] = (START,)
    markers: tuple[str, ...] = (START, _ID, _ARGUMENTS)

    def read(self, calls: Calls) -> Reading[None]:
        yield from calls.cursor.take(START)
        yield from json_calls.read_calls(calls, (START,))

    def behind_start(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        return json_calls.list_of(json_calls.call_rule(lark, schemas), several)

    def for_template(
        self, chat: list[Message], tools: Sequence[Mapping[str, Any]], template: str, trust: Trust
    ) -> list[Message]:
        rewritten = []
        for message in chat:
            if calls := message.get("tool_calls"):
                message = {**message, "tool_calls": [_with_valid_id(call, "id") for call in calls]}
            rewritten.append(_with_valid_id(message, "tool_call_id"))
        return rewritten


@dataclass(frozen=True)
class NewMistralFormat(MistralFormat):
    """Is the format of Mistral Small 3.2 and later, with a marker before each part of a call."""

    def read(self, calls: Calls) -> Reading[None]:
        cursor = calls.cursor
        yield from cursor.take(START)
        yield from cursor.skip_space()
        function = calls.function((yield from cursor.take_run(r"[\w.:-]")))
        if (yield from cursor.take_behind_space(_ID)):
            yield from cursor.take_run(r"\w")
        yield from cursor.take_behind_space(_ARGUMENTS)
        yield from json_calls.read_arguments(calls, function, cursor)
        yield from json_calls.end_call(calls, (START,))

    def behind_start(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        own_id = f"({lark.text(_ID)} /[0-9A-Za-z]{{9}}/)?"
        options = [
            f"{lark.text(name)} {own_id} {lark.text(_ARGUMENTS)} {lark.json(schema)}"
            for name, schema in schemas.items()
        ]
        call = lark.rule(" | ".join(options))
        return f"{call} ({lark.text(START)} {call})*" if several else call
