"""What the writers of all protocols share."""

import json
import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from specfast.results import Chunk, Stats
from specfast.server.answer import Answer
from specfast.server.errors import ApiError
from specfast.server.service import Job
from specfast.text.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text, joined

Json = dict[str, Any]


class Reply(ABC):
    """Turns a job's chunks into the events of a stream, or collects them into one response."""

    id_prefix: str
    keep_alive = ": keep-alive\n\n"  # A stream sends this when it has nothing else to send.
    end_of_stream = ""

    def __init__(self, job: Job, model: str) -> None:
        self.id = self.id_prefix + secrets.token_hex(12)
        self._job = job
        self._model = model
        self._prompt_tokens = sum(map(len, job.prompts))
        self._new_tokens = 0
        self._ended: dict[int, Stats] = {}  # By the index of the choice.

    @abstractmethod
    def opening(self) -> list[Json]:
        """Returns the first events. It is called once the job's prompts are scored, streamed or not."""

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        """Takes a chunk of a choice, and returns the events to send if the request streams."""
        self._new_tokens += len(chunk.token_ids)
        if chunk.result:
            self._ended[index] = chunk.result.stats
        return self._events(index, chunk)

    @abstractmethod
    def _events(self, index: int, chunk: Chunk) -> list[Json]: ...

    @abstractmethod
    def closing(self) -> list[Json]:
        """Returns the last events of a stream that has not failed."""

    @abstractmethod
    def failure(self, error: ApiError) -> list[Json]:
        """Returns the last events of a stream that has."""

    @abstractmethod
    def whole(self) -> Json: ...

    def frame(self, event: Json) -> str:
        """Returns an event as it is sent."""
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    @property
    def _cached_tokens(self) -> int:
        """A prompt counts once, however many choices it has."""
        n = self._job.body.n
        return sum(stats.cached_prompt_tokens for index, stats in self._ended.items() if index % n == 0)

    def summary(self) -> str:
        """Describes the reply for the log, without any of its text."""
        prompt = f"{self._prompt_tokens} prompt tokens ({self._cached_tokens} cached)"
        text = f"{self.id}, {prompt}, {self._new_tokens} new"
        if not self._ended:
            return text
        accepted = sum(stats.accepted for stats in self._ended.values())
        first = min(stats.time_to_first_token for stats in self._ended.values())
        return f"{text} ({accepted} from drafts), the first after {first:.2f} s"


@dataclass
class Block:
    """A run of reasoning or of text, or one call with the JSON text of its arguments."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """Is the base of the protocols whose one answer is a list of blocks, each with a start and a stop."""

    def __init__(self, job: Job, model: str) -> None:
        super().__init__(job, model)
        (request,) = job.requests
        self._answer = Answer(request, job.body.stream)
        self._blocks: list[Block] = []
        self._open: Block | None = None

    @abstractmethod
    def _start(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _stop(self, block: Block) -> list[Json]: ...

    def _events(self, index: int, chunk: Chunk) -> list[Json]:
        sent = [each for event in joined(self._answer.add(chunk)) for each in self._translate(event)]
        if chunk.result:
            sent += self._close(is_complete=self._answer.ending != "length")
        return sent

    def _translate(self, event: Event) -> list[Json]:
        if isinstance(event, CallStart):
            return self._begin(Block(len(self._blocks), "call", event.id, event.name))
        if not isinstance(event, Reasoning | Text | Arguments):
            return self._close(is_complete=isinstance(event, CallEnd))
        sent = []
        if not isinstance(event, Arguments):
            kind: Literal["reasoning", "text"] = "text" if isinstance(event, Text) else "reasoning"
            if self._open is None or self._open.kind != kind:
                sent = self._begin(Block(len(self._blocks), kind))
        assert self._open
        self._open.pieces.append(event.text)
        return [*sent, self._delta(self._open, event.text)]

    def _begin(self, block: Block) -> list[Json]:
        closed = self._close(is_complete=True)
        self._blocks.append(block)
        self._open = block
        return closed + self._start(block)

    def _close(self, is_complete: bool) -> list[Json]:
        block = self._open
        if block is None:
            return []
        block.is_complete = is_complete
        self._open = None
        return self._stop(block)
