"""Keeps the turns of `specfast chat` within the context, and streams each answer to the terminal."""

import sys
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from specfast.cli.terminal import Printer, readable_answer, say, summary
from specfast.errors import PromptError, PromptTooLong
from specfast.results import Result

if TYPE_CHECKING:
    from specfast.engine.core import EngineCore


class _Turn(NamedTuple):
    message: str
    answer: str
    cut_after: int = 0  # If the context filled up, the tokens that the answer had by then.


class ChatSession:
    def __init__(self, engine: "EngineCore", system: str | None, settings: dict[str, Any]) -> None:
        self.system = system
        self.settings = settings
        self._engine = engine
        self._turns: list[_Turn] = []
        self._unanswered: str | None = None  # The last message, if it met an error.

    def change_setting(self, name: str, value: Any) -> None:
        changed = {**self.settings, name: value}
        self._engine.check_settings(changed)
        self.settings = changed

    def reset(self) -> None:
        self._turns = []
        self._unanswered = None

    def send(self, message: str) -> None:
        self._unanswered = message
        self._answer(self._turns, message)
        self._unanswered = None

    def retry(self) -> None:
        """Replaces the last answer. One that the context cut off gets twice the room."""
        if self._unanswered:
            self.send(self._unanswered)
            return
        if not self._turns:
            raise PromptError("there is no message to answer again")
        last = self._turns[-1]
        self._answer(self._turns[:-1], last.message, room=2 * last.cut_after)
        if self._turns[-1].answer == last.answer:
            say("the answer is the same: it can differ with a temperature above 0 and no fixed seed")

    def _answer(self, earlier: list[_Turn], message: str, room: int = 0) -> None:
        """Streams an answer, and keeps as much of it as was given. An error leaves the turns as they were."""
        kept = earlier
        printer = Printer(sys.stdout, readable_answer(self._engine.encoder, self.settings))
        answer = ""
        result = None
        try:
            kept = self._fitting(earlier, message, room)
            if dropped := len(earlier) - len(kept):
                say(f"the context is full: forgetting the oldest {dropped} of {len(earlier)} earlier turns")
            with closing(self._engine.stream(self._messages(kept, message), **self.settings)) as chunks:
                for chunk in chunks:
                    answer += chunk.text
                    printer.show(chunk)
                    result = chunk.result
        except KeyboardInterrupt:
            result = None
        finally:
            printer.end_line()

        sampled = self.settings.get("temperature", 0) > 0
        print(summary(result, sampled) if result else "stopped", file=sys.stderr)
        cut_after = len(result.token_ids) if result and self._filled_context(result) else 0
        if cut_after:
            remedy = "; /retry makes more room by forgetting turns" if kept else ""
            say(f"the answer has filled the context of {self._engine.max_context} tokens{remedy}")
        self._turns = [*kept, _Turn(message, answer, cut_after)]

    def _filled_context(self, result: Result) -> bool:
        length = len(result.prompt_token_ids) + len(result.token_ids)
        return result.finish_reason == "length" and length == self._engine.max_context

    def _fitting(self, turns: list[_Turn], message: str, room: int) -> list[_Turn]:
        """Returns the latest turns that leave the answer a quarter of the context, and at least `room`."""
        context = self._engine.max_context
        settings = self._engine.check_settings(self.settings)
        room = settings.length_limit(max(room, context // 4, 1), chat=True)

        def fits(kept: list[_Turn], free: int) -> bool:
            try:
                prompt = self._engine.factory.encode(self._messages(kept, message), settings)
            except PromptTooLong:
                return False
            return len(prompt) + free <= context

        if fits(turns, room):
            return turns
        # If the message is too long by itself, this raises, and no turn is dropped for it.
        self._engine.factory.encode(self._messages([], message), settings)
        # Dropping a turn loses the cached prefix. Freeing half the context at once makes that rare.
        while len(turns) > 1 and not fits(turns, max(room, context // 2)):
            turns = turns[1:]
        return turns if fits(turns, room) else []

    def _messages(self, turns: list[_Turn], message: str) -> list[dict[str, str]]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for turn in turns:
            messages.append({"role": "user", "content": turn.message})
            messages.append({"role": "assistant", "content": turn.answer})
        return [*messages, {"role": "user", "content": message}]
