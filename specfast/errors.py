"""The errors that specfast raises. Each message is one line that names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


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


class CapacityError(SpecfastError):
    """A model or its cache does not fit in memory."""


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Makes an error say which of several prompts it is about."""
    try:
        yield
    except SpecfastError as error:
        if count == 1:
            raise
        raise type(error)(f"the prompt at index {index}: {error}") from error


def one_line(error: BaseException) -> str:
    """Returns another library's error as one short line, to be quoted in a message."""
    return " ".join(str(error).split())[:300] or type(error).__name__
