"""What a model's format has to say: how it marks reasoning, and how to read and to enforce its calls."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from specfast.text.calls import Calls
from specfast.text.cursor import Cursor, Reading
from specfast.text.functions import Schema
from specfast.text.lark import ANY_TEXT, Lark
from specfast.text.messages import REASONING_KEYS, Message

Schemas = Mapping[str, Schema]  # The functions that a grammar allows, by name.
Trust = Callable[[str], str]  # It lets the format's tags in a text be tokens, as the model wrote them.
Disguise = Callable[[str], str]  # It makes a name equal to no other for the template, but not for the model.


class Tags(NamedTuple):
    start: str
    end: str


THINK = Tags("<think>", "</think>")


class Channel(Enum):
    """What follows a header."""

    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(frozen=True)
class ToolFormat(ABC):
    reasoning: Tags = THINK
    wrapper: Tags | None = None  # These enclose the text behind the reasoning, and are no part of it.
    thinking_switch: str = "enable_thinking"  # The template's variable that turns reasoning on or off.
    # The prompt ends with this behind a tool's result, unless the template opens or closes the reasoning.
    reasoning_behind_result: str = ""
    starts: tuple[str, ...] = ()  # A call may start with any of these. A grammar uses the first.
    first_starts: tuple[str, ...] = ()  # As the first thing in an answer, it may start with these too.
    # Behind a broken call, the next is looked for only from one of these on, since an argument may quote one.
    ends: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()  # These stay in the answer's text even if they are special tokens.
    # A model with channels may change to another anywhere in its answer, by a header that starts like these.
    headers: tuple[str, ...] = ()
    has_grammar: bool = True

    def pieces(self, text: str) -> list[str]:
        """Cuts a text into its markers and what lies between them."""
        markers = "|".join(map(re.escape, self.markers)) or "(?!)"
        return [piece for piece in re.split(f"({markers})", text) if piece]

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags of reasoning, of the wrapper around the text, and of calls and headers."""
        return (*self.reasoning, *(self.wrapper or ()), *self.markers)

    @property
    def reasoning_pieces(self) -> tuple[str, ...]:
        return tuple(piece for tag in self.reasoning for piece in self.pieces(tag))

    def read_header(self, cursor: Cursor) -> Reading[Channel]:
        """Moves over the header at the cursor, or raises Unreadable."""
        yield from cursor.take(*self.headers)
        return Channel.TEXT

    @abstractmethod
    def read(self, calls: Calls) -> Reading[None]:
        """Reads the calls at the cursor, which is before one of the starts, or raises Unreadable."""

    @abstractmethod
    def behind_start(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        """Returns the grammar of one call or of several, without the start of the first."""

    def required_grammar(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        """Returns the grammar of an answer that is only calls."""
        return f"{lark.text(self.starts[0])} {self.behind_start(lark, schemas, several)}"

    def optional_grammar(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        """Returns the grammar of any text with calls in it.

        Text may follow a call. A model that could only write another call there would do so without end.
        """
        return f"({self.text_and_call(lark, schemas, several)}){'*' if several else '?'} {ANY_TEXT}"

    def text_and_call(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        """Returns the grammar of any text that ends with one call or with several."""
        return f"{lark.text_through(self.starts[0])} {self.behind_start(lark, schemas, several)}"

    def behind_reasoning(self, lark: Lark) -> str:
        """Returns the grammar of what lies between the reasoning and the rest of the answer."""
        return r"/\n{0,2}/"

    def before_text(self, lark: Lark) -> str:
        """Returns the grammar of what announces the text of a new turn."""
        return ""

    def thinking_variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the template's own variables for a request's `enable_thinking` and `reasoning_effort`."""
        if "enable_thinking" not in given or self.thinking_switch in given:
            return {}
        return {self.thinking_switch: given["enable_thinking"]}

    def tool_variables(self, tools: Sequence[Mapping[str, Any]], disguise: Disguise) -> dict[str, Any]:
        """Returns the template's variables that offer the tools."""
        return {"tools": list(tools)}

    def for_template(
        self, chat: list[Message], tools: Sequence[Mapping[str, Any]], template: str, trust: Trust
    ) -> list[Message]:
        """Returns the chat with its calls and results in the form that the template needs."""
        return chat


def with_preambles_as_reasoning(chat: list[Message]) -> list[Message]:
    """Makes the text beside the calls of the current turn a part of their reasoning.

    That serves a template which has no other place for such text before the calls.
    """
    turn = max((index for index, message in enumerate(chat) if message["role"] == "user"), default=0)
    rewritten = chat[:turn]
    for message in chat[turn:]:
        if message.get("tool_calls") and message["content"]:
            reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
            joined = f"{reasoning}\n\n{message['content']}".lstrip()
            message = {**message, "content": "", **dict.fromkeys(REASONING_KEYS, joined)}
        rewritten.append(message)
    return rewritten
