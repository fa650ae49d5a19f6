"""Reads a text that arrives in pieces.

A parser is a generator that calls the cursor with `yield from`. It is suspended wherever the next step
depends on text that has not arrived, so what it finds cannot depend on how the text was cut.
"""

import io
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Value = TypeVar("Value")
Reading = Generator[None, None, Value]  # It yields to wait for more text.
Write = Callable[[str], object]

_WINDOW = 256  # The most characters that are fetched at once.


class Unreadable(ValueError):
    """The text is not what the parser expects there."""


def discard(text: str) -> None:
    """Is the `Write` for text that is not needed."""


class Cursor:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.at = 0
        self.ended = ended  # Whether all of the text has arrived.
        self.cut_off = False  # Whether it has ended where its writer would have gone on.
        self._buffer = io.StringIO(text, newline="")

    def add(self, text: str) -> None:
        self._buffer.seek(0, io.SEEK_END)
        self._buffer.write(text)

    def slice(self, start: int, end: int) -> str:
        self._buffer.seek(start)
        return self._buffer.read(end - start)

    def next_character(self) -> Reading[str]:
        """Returns it without moving, or "" at the end."""
        while not (character := self.slice(self.at, self.at + 1)) and not self.ended:
            yield
        return character

    def peek(self, *options: str) -> Reading[str]:
        """Returns the first of the options with which the text goes on, or ""."""
        for option in options:
            while (ahead := self.slice(self.at, self.at + len(option))) != option:
                if self.ended or not option.startswith(ahead):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Reading[str]:
        """Works like `peek`, and moves behind what it returns."""
        found = yield from self.peek(*options)
        self.at += len(found)
        return found

    def copy_run(self, characters: str, write: Write) -> Reading[None]:
        """Moves over all characters of a regular expression's class, and writes them as they arrive."""
        pattern = re.compile(f"{characters}+")
        while True:
            if found := pattern.match(window := self.slice(self.at, self.at + _WINDOW)):
                self.at += found.end()
                write(found[0])
            elif window or self.ended:
                return
            else:
                yield

    def take_run(self, characters: str) -> Reading[str]:
        start = self.at
        yield from self.copy_run(characters, discard)
        return self.slice(start, self.at)

    def copy_until(self, stops: tuple[str, ...], write: Write) -> Reading[str]:
        """Writes the text before the next stop, and returns that stop without taking it, or "" at the end."""
        initials = re.escape("".join(stop[0] for stop in stops))
        while True:
            yield from self.copy_run(f"[^{initials}]" if stops else r"[\s\S]", write)
            if stop := (yield from self.peek(*stops)):
                return stop
            if not (character := (yield from self.next_character())):
                return ""
            self.at += 1
            write(character)

    def skip_space(self) -> Reading[None]:
        yield from self.copy_run(r"\s", discard)

    def take_behind_space(self, *options: str) -> Reading[str]:
        """Works like `take` behind any white space. If it finds no option, it leaves that space too."""
        start = self.at
        yield from self.skip_space()
        if not (found := (yield from self.take(*options))):
            self.at = start
        return found

    def peek_behind_space(self, *options: str) -> Reading[str]:
        start = self.at
        found = yield from self.take_behind_space(*options)
        self.at = start
        return found

    def expect(self, *options: str) -> Reading[str]:
        if found := (yield from self.take_behind_space(*options)):
            return found
        raise Unreadable

    def only_space_is_left(self) -> Reading[bool]:
        start = self.at
        yield from self.skip_space()
        character = yield from self.next_character()
        self.at = start
        return not character


def complete(reading: Reading[Value]) -> Value:
    """Runs a parser whose cursor has all of its text."""
    try:
        next(reading)
    except StopIteration as stop:
        value: Value = stop.value
        return value
    raise AssertionError("a parser waits for a text that has ended")
