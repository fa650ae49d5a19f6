"""Ends a model's reasoning once it has had its number of tokens."""

import codecs
from collections.abc import Sequence

from specfast.settings import MAX_DRAFT
from specfast.text.detokenizer import Vocabulary
from specfast.text.tool_formats.base import Tags

# A model that is cut off by the tag alone tends to go on reasoning behind it, or to start a new turn.
_NOTICE = "\n\nTime is up, so I will answer now."


def closing_text(budget: int, tags: Tags) -> str:
    return f"{_NOTICE if budget else ''}\n{tags.end}"


class ReasoningBudget:
    """Decides from the tokens alone, so that a drafted path gets what plain decoding would."""

    def __init__(
        self,
        tokens: list[int],
        budget: int,
        vocabulary: Vocabulary,
        tags: Tags,
        closing: list[int],
        is_open: bool,
    ) -> None:
        """
        Args:
            tokens: The request's own list, so far its prompt.
            closing: The tokens of `closing_text`.
            is_open: Whether the prompt has opened the reasoning.
        """
        self._tokens = tokens
        self._limit = len(tokens) + budget
        self._vocabulary = vocabulary
        self._start = tags.start.encode()
        self._end = tags.end.encode()
        self._closing = closing
        self._text = self._start if is_open else b""  # The answer up to `_synced`, without leading space.
        self._synced = len(tokens)
        self._is_over = False  # Whether the reasoning has ended, or the answer has begun without any.

    @property
    def active(self) -> bool:
        """Whether it may force a token within the reach of a draft."""
        if self._is_over or len(self._tokens) + MAX_DRAFT < self._limit:
            return False
        self._text = self._text_behind(())
        self._synced = len(self._tokens)
        may_reason = self._start.startswith(self._text[: len(self._start)])
        self._is_over = not may_reason or self._end in self._text
        return not self._is_over

    def forced(self, path: Sequence[int]) -> list[int]:
        """Returns the tokens that must follow the request's tokens and this path."""
        if len(self._tokens) + len(path) < self._limit or not self.active:
            return []
        text = self._text_behind(path)
        if not text.startswith(self._start) or self._end in text or _ends_within_character(text):
            return []
        latest = [*self._tokens[self._limit :], *path[max(self._limit - len(self._tokens), 0) :]]
        for written in reversed(range(1, len(self._closing))):
            if latest[-written:] == self._closing[:written]:
                return self._closing[written:]
        return self._closing

    def _text_behind(self, path: Sequence[int]) -> bytes:
        new = (*self._tokens[self._synced :], *path)
        return (self._text + b"".join(map(self._vocabulary.bytes_of, new))).lstrip()


def _ends_within_character(text: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(text[-3:])
    return bool(decoder.getstate()[0])
