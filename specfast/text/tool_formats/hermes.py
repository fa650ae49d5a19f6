"""The format of Hermes, Qwen2.5 and Qwen3: a JSON object between <tool_call> tags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specfast.text.calls import Calls
from specfast.text.cursor import Reading, Unreadable
from specfast.text.lark import Lark
from specfast.text.messages import Message
from specfast.text.tool_formats import json_calls
from specfast.text.tool_formats.base import Schemas, ToolFormat, Trust

START = "<tool_call>"
END = "</tool_call>"


def between_tags(lark: Lark, call: str, several: bool) -> str:
    """Returns the grammar of calls that each have both tags, without the first tag of all."""
    rest = lark.rule(f'"\\n" {call} "\\n" {lark.text(END)}')
    # A line break behind a call must not force another.
    return f'{rest} ("\\n" {lark.text(START)} {rest})* "\\n"?' if several else rest


@dataclass(frozen=True)
class HermesFormat(ToolFormat):
    starts: tuple[str, ...] = (START, '{"name"')
    first_starts: tuple[str, ...] = ("{", "[", *json_calls.FENCES)
    ends: tuple[str, ...] = (END,)
    markers: tuple[str, ...] = (START, END)

    def read(self, calls: Calls) -> Reading[None]:
        """A call needs only one of its tags, and none if it is the whole answer."""
        cursor = calls.cursor
        if (yield from cursor.take(START)):
            yield from self.read_behind_start(calls)
            return
        calls.hold()
        yield from json_calls.read_calls(calls, (START, END), tagged=False)
        if not (yield from cursor.take_behind_space(END)) and not (yield from calls.is_whole_answer()):
            raise Unreadable

    def read_behind_start(self, calls: Calls) -> Reading[None]:
        yield from json_calls.read_calls(calls, (START, END))
        yield from calls.cursor.take_behind_space(END)

    def behind_start(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        return between_tags(lark, json_calls.call_rule(lark, schemas), several)

    def for_template(
        self, chat: list[Message], tools: Sequence[Mapping[str, Any]], template: str, trust: Trust
    ) -> list[Message]:
        return chat if "tool_calls" in template else self.with_calls_in_content(chat, trust)

    def with_calls_in_content(self, chat: list[Message], trust: Trust) -> list[Message]:
        def write(calls: list[str]) -> str:
            return "\n".join(f"{trust(START)}\n{call}\n{trust(END)}" for call in calls)

        return json_calls.with_calls_in_content(chat, write)
