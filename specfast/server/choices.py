"""Turns the chunks of one choice into its deltas, its message and its log-probabilities."""

from bisect import bisect_left

from specfast.engine.request import EngineRequest
from specfast.results import Chunk, Logprob, Result
from specfast.server.answer import Answer
from specfast.server.bodies import ChatBody
from specfast.server.replies import Json
from specfast.text.detokenizer import Detokenizer, Vocabulary
from specfast.text.events import Arguments, CallStart, Event, Parts, joined

_NEVER = -9999.0  # This stands for a log-probability of -inf, which JSON cannot hold.


class Choice:
    """Is a choice of /v1/completions, and the base of a chat's. With max_tokens=0 it has no request."""

    def __init__(
        self, index: int, request: EngineRequest | None, vocabulary: Vocabulary, logprobs: bool
    ) -> None:
        self._index = index
        self._request = request
        self._vocabulary = vocabulary
        self._logprobs = logprobs
        self.result: Result | None = None
        self.tokens = 0
        self._echo: str | None = None
        self._text = ""  # The answer's text so far.
        self._described = 0  # The number of the answer's tokens that have their entries.
        self._entries: list[Json] = []

    def echo(self, given: str | list[int], prompt: list[int], scores: list[Logprob]) -> None:
        """Puts the prompt before the answer. Its first token has no log-probability."""
        decoder = Detokenizer(self._vocabulary, [], skip_special=False)
        pieces = [decoder.add(token) for token in prompt]
        offset = 0
        self._echo = text = given if isinstance(given, str) else "".join(pieces) + decoder.flush()
        for token, piece, score in (
            zip(prompt, pieces, [None, *scores], strict=True) if self._logprobs else ()
        ):
            self._entries.append(self._entry(token, score, offset))
            # The tokenizer may have added a token or a space that the text does not have.
            offset += next(
                (len(shown) for shown in (piece, piece.lstrip()) if text.startswith(shown, offset)), 0
            )

    def echo_as(self, other: "Choice") -> None:
        """Shares the echo of another choice of the same prompt, which has no answer yet."""
        self._echo = other._echo
        self._entries = list(other._entries)

    def opening(self) -> Json | None:
        """Returns what a stream sends before the answer's first token."""
        if self._echo is None and self._request:
            return None
        return self._shape({"text": self._echo or ""}, self._entries)

    def add(self, chunk: Chunk, streaming: bool) -> Json | None:
        """Takes a chunk, and returns what a stream sends for it."""
        self.tokens += len(chunk.token_ids)
        self.result = chunk.result
        self._text += chunk.text
        entries = self._new_entries()
        delta, empty = self._delta(chunk)
        if not streaming:
            self._entries += entries
            return None
        return None if empty and not entries and not chunk.result else self._shape(delta, entries)

    def _delta(self, chunk: Chunk) -> tuple[Json, bool]:
        return {"text": chunk.text}, not chunk.text

    def whole(self) -> Json:
        return self._shape({"text": (self._echo or "") + self._text}, self._entries)

    def _new_entries(self) -> list[Json]:
        """Describes the tokens whose text has begun to appear. Those of a stop string never do."""
        request = self._request
        if not self._logprobs or not request:
            return []
        start = self._described
        self._described = self.tokens
        if not self.result or request.output.stops.found:
            self._described = bisect_left(request.output.offsets, len(self._text), start, self.tokens)
        new = slice(start, self._described)
        return [
            self._entry(logprob.token_id, logprob, len(self._echo or "") + offset)
            for logprob, offset in zip(request.output.logprobs[new], request.output.offsets[new], strict=True)
            # Harnesses that score a prompt count on an entry for the one token behind it.
            if logprob.token_id not in request.end_tokens or self._echo is not None
        ]

    def _entry(self, token: int, logprob: Logprob | None, offset: int) -> Json:
        def described(token: int, value: float | None) -> Json:
            data = self._vocabulary.bytes_of(token)
            value = None if value is None else max(_NEVER, value)
            return {"token": data.decode(errors="backslashreplace"), "logprob": value, "bytes": [*data]}

        top = logprob and [described(*pair) for pair in logprob.top.items()]
        return {
            **described(token, logprob.logprob if logprob else None),
            "top_logprobs": top,
            "offset": offset,
        }

    def _shape(self, content: Json, entries: list[Json]) -> Json:
        logprobs = self._listed(entries) if self._logprobs else None
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": self._finish_reason()}

    def _finish_reason(self) -> str | None:
        if self.result is None:
            return None if self._request else "length"
        return self.result.finish_reason

    @property
    def reasoning_tokens(self) -> int:
        return 0

    def _listed(self, entries: list[Json]) -> Json:
        """Returns log-probabilities in the older shape, whose alternatives include the chosen token."""
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                None
                if entry["logprob"] is None
                else {e["token"]: e["logprob"] for e in (*entry["top_logprobs"], entry)}
                for entry in entries
            ],
            "text_offset": [entry["offset"] for entry in entries],
        }


class ChatChoice(Choice):
    def __init__(self, index: int, request: EngineRequest, vocabulary: Vocabulary, body: ChatBody) -> None:
        super().__init__(index, request, vocabulary, body.logprobs)
        self._answer = Answer(request, body.stream)
        self._shows_reasoning = body.include_reasoning
        self._calls = 0  # The number of calls that have started.
        self._latest: Json = {}  # The latest delta. A whole reply's has all of its message.

    def opening(self) -> Json:
        return self._shape({"delta": {"role": "assistant", "content": ""}}, [])

    def _delta(self, chunk: Chunk) -> tuple[Json, bool]:
        events = joined(self._answer.add(chunk))
        parts = Parts.of(events)
        delta: Json = {"content": parts.content}
        if parts.reasoning and self._shows_reasoning:  # Clients know it under one name or the other.
            delta["reasoning"] = parts.reasoning
            delta["reasoning_content"] = parts.reasoning
        if calls := self._call_deltas(events):
            delta["tool_calls"] = calls
        self._latest = delta
        return {"delta": delta}, not any(delta.values())

    def _call_deltas(self, events: list[Event]) -> list[Json]:
        deltas: dict[int, Json] = {}
        for event in events:
            if isinstance(event, CallStart):
                deltas[self._calls] = {"id": event.id, "type": "function", "function": {"name": event.name}}
                self._calls += 1
            elif isinstance(event, Arguments):
                deltas.setdefault(self._calls - 1, {"function": {}})["function"]["arguments"] = event.text
        return [{"index": index, **delta} for index, delta in deltas.items()]

    def whole(self) -> Json:
        message = {"role": "assistant", **self._latest, "refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return self._shape({"message": message}, self._entries)

    def _finish_reason(self) -> str | None:
        return self._answer.ending

    @property
    def reasoning_tokens(self) -> int:
        return self._answer.reasoning_tokens

    def _listed(self, entries: list[Json]) -> Json:
        return {
            "content": [{key: entry[key] for key in entry if key != "offset"} for entry in entries],
            "refusal": None,
        }
