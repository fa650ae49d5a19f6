"""Turns one request's chunks into the events that its client gets, in any protocol."""

from bisect import bisect_left
from typing import Literal

from specfast.engine.request import EngineRequest
from specfast.results import Chunk, Result
from specfast.text.answers import AnswerReader
from specfast.text.events import CallBroken, CallEnd, Event, without_broken_calls


class Answer:
    def __init__(self, request: EngineRequest, streaming: bool) -> None:
        self.request = request
        self.result: Result | None = None
        self._streaming = streaming
        self._reader = AnswerReader(request.output.answer)
        self._holds_back = not streaming
        self._held: list[Event] = []
        self._has_broken_call = False

    def add(self, chunk: Chunk) -> list[Event]:
        """Returns a stream's new events. A whole reply gets all of them with the last chunk.

        A stream cannot take back a call that breaks, so that is its last event. In a whole reply it is text.
        """
        self.result = chunk.result
        if chunk.result:
            cut_off = self.request.output.is_cut_off(chunk.result.finish_reason)
            events = self._reader.finish(chunk.text, cut_off)
        else:
            events = self._reader.add(chunk.text)
        events = self._release(events)
        if not self._streaming:
            return without_broken_calls(events)
        if self._has_broken_call:
            return []
        if CallBroken() in events:
            self._has_broken_call = True
            return events[: events.index(CallBroken()) + 1]
        return events

    def _release(self, events: list[Event]) -> list[Event]:
        """Returns those of the held and the new events that may be sent.

        A client runs a call as soon as it is whole. So under a constraint, the first call's last brace and
        all that follows it wait until the answer has been validated.
        """
        if self.result:
            return self._held + events
        ready = 0 if self._holds_back else len(events)
        if self.request.check_result:
            for index, event in enumerate(events[:ready]):
                if isinstance(event, CallEnd):
                    self._holds_back = True
                    ready = index - 1
                    break
        self._held += events[ready:]
        return events[:ready]

    @property
    def ending(self) -> Literal["stop", "length", "tool_calls"] | None:
        """Why the answer has ended. "length" also tells a client that it must not run a broken call."""
        if self.result is None:
            return None
        if self._has_broken_call or self.result.finish_reason == "length":
            return "length"
        return "tool_calls" if self.result.tool_calls else "stop"

    @property
    def reasoning_tokens(self) -> int:
        return bisect_left(self.request.output.offsets, self._reader.reasoning_end)
