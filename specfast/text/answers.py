"""Splits an answer into its reasoning, its content and its tool calls."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from specfast.text.tool_formats import Call, Functions, ToolFormat

THINK = "<think>"
END_THINK = "</think>"
_MOST_MALFORMED = 16  # After so many calls that cannot be read, the rest is text. Each may cost a scan of it.


class Thinking(Enum):
    NEVER = auto()  # The model does not reason, or the prompt has closed its reasoning.
    MAYBE = auto()  # The answer may open with the tag.
    OPEN = auto()  # The prompt has opened it.


class Parts(NamedTuple):
    reasoning: str | None
    content: str
    calls: list[Call]


def _settled(text: str, tags: tuple[str, ...]) -> str:
    """Returns the text without an end that may yet become one of the tags, or white space before one."""
    held = (size for tag in tags for size in range(1, len(tag)) if text.endswith(tag[:size]))
    return text[: len(text) - max(held, default=0)].rstrip()


@dataclass(frozen=True)
class AnswerFormat:
    """Says what one request's answer may hold."""

    thinking: Thinking = Thinking.NEVER
    tools: ToolFormat | None = None
    functions: Functions = field(default_factory=dict)

    def split(self, text: str, finished: bool = True) -> Parts:
        """Of an unfinished text, it returns as much as is certain, and no call."""
        reasoning = None
        opened = text.lstrip().startswith(THINK)
        if self.thinking == Thinking.MAYBE and not finished and THINK.startswith(text.lstrip()):
            return Parts(None, "", [])
        if self.thinking == Thinking.OPEN or (self.thinking == Thinking.MAYBE and opened):
            inner = text.lstrip().removeprefix(THINK) if self.thinking == Thinking.MAYBE else text
            reasoning, closed, text = inner.partition(END_THINK)
            reasoning = (reasoning if closed or finished else _settled(reasoning, (END_THINK,))).strip()
            text = text.lstrip("\n")
        if self.tools is None:
            return Parts(reasoning, text, [])
        starts = "|".join(map(re.escape, self.tools.starts))
        start = re.compile(rf"\A\s*({starts})" if self.tools.whole_answer else starts)
        if finished:
            return Parts(reasoning, *self._calls(self.tools, text, start))
        found = start.search(text)
        return Parts(
            reasoning, text[: found.start()].rstrip() if found else _settled(text, self.tools.starts), []
        )

    def _calls(self, tools: ToolFormat, text: str, start: re.Pattern[str]) -> tuple[str, list[Call]]:
        """Returns the text outside the calls, and the calls. One that is cut off or malformed stays text."""
        content = []
        calls = list[Call]()
        at = 0
        malformed = 0
        while malformed < _MOST_MALFORMED and (found := start.search(text, at)):
            try:
                some, end = tools.read(text, found.start(), self.functions)
                content.append(text[at : found.start()])
                calls += some
            except (ValueError, RecursionError):
                content.append(text[at : (end := found.end())])
                malformed += 1
            at = end
        whole = "".join(content) + text[at:]
        return whole.rstrip() if calls else whole, calls
