"""Turns what a format's parser finds into the events of calls."""

import json
import secrets
from collections.abc import Callable

from specfast.results import ToolCall
from specfast.text.cursor import Cursor, Reading, Unreadable
from specfast.text.events import Arguments, CallBroken, CallEnd, CallStart, Event
from specfast.text.functions import Function, Functions
from specfast.text.lenient_json import dumps


class Calls:
    """Is one attempt to read calls at the cursor. The parser reports each call's parts in their order."""

    def __init__(
        self,
        cursor: Cursor,
        functions: Functions,
        emit: Callable[[Event], object],
        opens_answer: bool = False,
    ) -> None:
        self.cursor = cursor
        self.functions = functions
        self.unread = cursor.at  # If the attempt fails, the text from here on is no call.
        self.entered = False
        self._opens_answer = opens_answer  # Whether only reasoning and white space come before it.
        self._emit = emit
        self._held: list[Event] | None = None
        self._started: CallStart | None = None
        self._pieces: list[str] = []

    def function(self, name: object) -> Function:
        if not isinstance(name, str) or name not in self.functions:
            raise Unreadable
        return self.functions[name]

    def is_whole_answer(self) -> Reading[bool]:
        """Says whether the answer has no text beside what has been read."""
        return (
            self._opens_answer and (yield from self.cursor.only_space_is_left()) and not self.cursor.cut_off
        )

    def enter(self) -> None:
        """Says that the text is surely meant as a call, so that one which it quotes is not taken for one."""
        self.entered = True

    def hold(self) -> None:
        """Keeps all events back until `succeed`, for a text that may yet prove to be no call at all."""
        self._held = []

    def start(self, function: Function) -> None:
        # Mistral's templates demand ids of nine letters and digits.
        self._started = CallStart(secrets.token_hex(5)[:9], function.name)
        self._send(self._started)
        self.entered |= self._held is None
        self._pieces = []
        self.write("{")

    def key(self, key: str) -> None:
        self.write(f"{', ' if len(self._pieces) > 1 else ''}{dumps(key)}: ")

    def write(self, text: str) -> None:
        """Adds JSON text to the value of the last key."""
        if text:
            self._pieces.append(text)
            self._send(Arguments(text))

    def end(self) -> None:
        assert self._started
        self.write("}")
        arguments = json.loads("".join(self._pieces))
        self._send(CallEnd(ToolCall(self._started.id, self._started.name, arguments)))
        self._started = None
        self.entered = False
        if self._held is None:
            self.unread = self.cursor.at

    def succeed(self) -> None:
        for event in self._held or ():
            self._emit(event)

    def fail(self) -> None:
        if self._started:
            self._send(CallBroken())

    def _send(self, event: Event) -> None:
        if self._held is None:
            self._emit(event)
        else:
            self._held.append(event)
