"""The errors that specfast raises. Each message is one line that names the cause and the remedy."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specfast.results import Result


class SpecfastError(Exception):
    """The base of every error that specfast raises on purpose."""


class ModelError(SpecfastError):
    """A checkpoint cannot be found, read or run."""


class SettingError(SpecfastError, ValueError):
    """An argument is out of range, or does not go with another."""


class PromptError(SpecfastError, ValueError):
    """A prompt is empty, malformed or too long."""


class PromptTooLong(PromptError):
    """A prompt does not fit in the context."""

    tokens: int  # For a huge prompt, this is an estimate.
    context: int


class CapacityError(SpecfastError):
    """A model or its cache does not fit in memory."""


class ConstraintError(SpecfastError):
    """A finished answer does not fit its schema. The message quotes none of it.

    Attributes:
        result: The answer, whose text is also in `text`.
        results: For a list of prompts, each one's `Result` or `ConstraintError`.
    """

    def __init__(self, message: str, result: "Result") -> None:
        super().__init__(message)
        self.result = result
        self.text = result.text
        self.results: list[Result | ConstraintError] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.result), vars(self)


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Makes an error say which of several prompts it is about."""
    try:
        yield
    except SpecfastError as error:
        if count == 1:
            raise
        named = copy.copy(error)
        named.args = (f"the prompt at index {index}: {error}",)
        raise named from error


def one_line(error: BaseException) -> str:
    """Returns another library's error as one short line, to be quoted in a message."""
    return " ".join(str(error).split())[:300] or type(error).__name__
