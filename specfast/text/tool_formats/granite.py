"""The format of Granite 3: a JSON list behind <|tool_call|>."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specfast.text.calls import Calls
from specfast.text.cursor import Reading, Unreadable
from specfast.text.lark import Lark
from specfast.text.messages import Message
from specfast.text.tool_formats import hermes, json_calls
from specfast.text.tool_formats.base import Schemas, Tags, ToolFormat, Trust

START = "<|tool_call|>"


@dataclass(frozen=True)
class GraniteFormat(ToolFormat):
    wrapper: Tags | None = Tags("<response>", "</response>")  # noqa: RUF009 (It is a tuple.)
    thinking_switch: str = "thinking"
    starts: tuple[str, ...] = (START, hermes.START)  # Granite 3.3 also writes Hermes's tag, as plain text.
    first_starts: tuple[str, ...] = ("[", "{", *json_calls.FENCES)
    ends: tuple[str, ...] = (START,)
    markers: tuple[str, ...] = (START,)

    def read(self, calls: Calls) -> Reading[None]:
        """A call needs no tag if it is the whole answer."""
        opened = yield from calls.cursor.take(*self.starts)
        if not opened:
            calls.hold()
        yield from json_calls.read_calls(calls, (*self.starts, hermes.END), tagged=bool(opened))
        yield from calls.cursor.take_behind_space(hermes.END)
        if not opened and not (yield from calls.is_whole_answer()):
            raise Unreadable

    def behind_start(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        return json_calls.list_of(json_calls.call_rule(lark, schemas), several)

    def text_and_call(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        """To call nothing, it may write an empty list."""
        starts = " | ".join(map(lark.text_through, self.starts))
        return f'({starts}) ({self.behind_start(lark, schemas, several)} | "[" "]")'

    def for_template(
        self, chat: list[Message], tools: Sequence[Mapping[str, Any]], template: str, trust: Trust
    ) -> list[Message]:
        if "tool_calls" in template:
            return chat
        return json_calls.with_calls_in_content(chat, lambda calls: f"{trust(START)}[{', '.join(calls)}]")
