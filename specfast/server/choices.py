"""Turns the chunks of one choice into its deltas, its message and its log-probabilities."""

import json
from bisect import bisect_left
from typing import Any

from specfast.engine.request import EngineRequest
from specfast.results import Chunk, Logprob, Result
from specfast.text.answers import AnswerFormat
from specfast.text.detokenizer import Detokenizer, Vocabulary
from specfast.text.grammars import needs_grammar

Json = dict[str, Any]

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
        if not streaming:
            self._entries += entries
            return None
        delta, empty = self._delta(chunk)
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
        return (
            "tool_calls"
            if self.result.tool_calls and self.result.finish_reason == "stop"
            else self.result.finish_reason
        )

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
    def __init__(
        self, index: int, request: EngineRequest, vocabulary: Vocabulary, include_reasoning: bool | None
    ) -> None:
        """Unless the client says what it wants, reasoning stays in a content that no program is to parse."""
        super().__init__(index, request, vocabulary, request.settings.logprobs is not None)
        splits = (
            include_reasoning is not None or request.output.answer.tools or needs_grammar(request.settings)
        )
        self._format = request.output.answer if splits else AnswerFormat()
        self._reasons = include_reasoning is not False
        self._sent = {"reasoning": 0, "content": 0}

    def opening(self) -> Json:
        return self._shape({"delta": {"role": "assistant", "content": ""}}, [])

    def _message(self) -> Json:
        reasoning, content, _ = self._format.split(self._text, finished=self.result is not None)
        message: Json = {"content": content} | (
            {"reasoning": reasoning} if reasoning and self._reasons else {}
        )
        if self.result and self.result.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {
                        "name": call.name,
                        "arguments": json.dumps(call.arguments, ensure_ascii=False),
                    },
                }
                for call in self.result.tool_calls
            ]
        return message

    def _delta(self, chunk: Chunk) -> tuple[Json, bool]:
        delta = self._message()
        for key in self._sent.keys() & delta.keys():
            delta[key] = delta[key][self._sent[key] :]
            self._sent[key] += len(delta[key])
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        return {"delta": {key: value for key, value in delta.items() if value or key == "content"}}, not any(
            delta.values()
        )

    def whole(self) -> Json:
        message = {"role": "assistant", **self._message(), "refusal": None}
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return self._shape({"message": message}, self._entries)

    def _listed(self, entries: list[Json]) -> Json:
        return {
            "content": [{key: entry[key] for key in entry if key != "offset"} for entry in entries],
            "refusal": None,
        }
