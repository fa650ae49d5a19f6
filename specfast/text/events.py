"""The events of an answer. They are the same for every model's format, and for every protocol."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from specfast.results import ToolCall


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    """Is followed by `Arguments`, and then by a `CallEnd` or a `CallBroken`."""

    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    """A piece of a JSON object. The last brace comes only once the call is known to be whole."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    call: ToolCall


@dataclass(frozen=True)
class CallBroken:
    """The call that has started is cut off or unreadable. What the model wrote for it follows as `Text`."""


Event = Reasoning | Text | CallStart | Arguments | CallEnd | CallBroken


def joined(events: Iterable[Event]) -> list[Event]:
    """Returns the events with each run of pieces of one kind as a single one."""
    found: list[Event] = []
    for kind, run in groupby(events, type):
        if issubclass(kind, Reasoning | Text | Arguments):
            found.append(kind("".join(vars(event)["text"] for event in run)))
        else:
            found += run
    return found


def without_broken_calls(events: Iterable[Event]) -> list[Event]:
    kept: list[Event] = []
    call_start = 0
    for event in events:
        if isinstance(event, CallStart):
            call_start = len(kept)
        kept.append(event)
        if isinstance(event, CallBroken):
            del kept[call_start:]
    return kept


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]

    @classmethod
    def of(cls, events: list[Event]) -> "Parts":
        return cls(
            reasoning="".join(event.text for event in events if isinstance(event, Reasoning)),
            content="".join(event.text for event in events if isinstance(event, Text)),
            calls=[event.call for event in events if isinstance(event, CallEnd)],
        )
