"""Shows a person an answer that has channels, whose headers are meant for a parser."""

from specfast.text.answers import AnswerFormat, AnswerReader, Thinking
from specfast.text.events import Event, Reasoning, Text
from specfast.text.tool_formats.base import THINK, ToolFormat


class ReadableAnswer:
    """Rewrites an answer piece by piece as other models write theirs: its reasoning is within <think>."""

    def __init__(self, format: ToolFormat) -> None:
        self._reader = AnswerReader(AnswerFormat(Thinking.MAYBE, format))
        self._in_reasoning = False

    def add(self, piece: str) -> str:
        return "".join(map(self._text_of, self._reader.add(piece)))

    def finish(self) -> str:
        """Returns the text that was held back because it could have begun a header."""
        return "".join(map(self._text_of, self._reader.finish("", cut_off=True)))

    def _text_of(self, event: Event) -> str:
        assert isinstance(event, Reasoning | Text), "a call needs a function, and none is offered"
        if isinstance(event, Reasoning) == self._in_reasoning:
            return event.text
        self._in_reasoning = not self._in_reasoning
        tag = f"{THINK.start}\n" if self._in_reasoning else f"\n{THINK.end}\n\n"
        return tag + event.text
