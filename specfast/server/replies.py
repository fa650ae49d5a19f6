"""Builds responses and stream events in OpenAI's shapes."""

import secrets
import time
from bisect import bisect_left
from typing import Any

from specfast.engine.request import Request
from specfast.results import Chunk, Logprob, Result
from specfast.server.bodies import Body, ChatBody
from specfast.text.detokenizer import Vocabulary

Json = dict[str, Any]

_NEVER = -9999.0  # This stands for a log-probability of -inf, which JSON cannot hold.


class Reply:
    """Turns a request's chunks into the events of a stream, or collects them into one response."""

    def __init__(self, body: Body, requests: list[Request], model: str, vocabulary: Vocabulary) -> None:
        self._body, self._requests, self._vocabulary = body, requests, vocabulary
        self._chat = isinstance(body, ChatBody)
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._results: dict[int, Result] = {}
        # Each choice has its tokens and characters so far, and the number of tokens that have been described.
        self._tokens, self._characters, self._described = ([0] * len(requests) for _ in range(3))
        self._entries: list[list[Json]] = [[] for _ in requests]

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        """Takes a chunk, and returns the events to send if the request streams."""
        events = []
        if self._chat and not any(self._tokens):
            # OpenAI's client needs the choices to open in their order, and with no log-probabilities.
            role = {"delta": {"role": "assistant", "content": ""}}
            events = [
                self._event([self._choice(each, role, [])], None) for each in range(len(self._requests))
            ]
        self._tokens[index] += len(chunk.token_ids)
        self._characters[index] += len(chunk.text)
        if chunk.result:
            self._results[index] = chunk.result
        entries = self._new_entries(index)
        if not self._body.stream:
            self._entries[index] += entries
            return []
        if chunk.text or entries or chunk.result:
            content: Json = {"delta": {"content": chunk.text}} if self._chat else {"text": chunk.text}
            events.append(self._event([self._choice(index, content, entries)], None))
        return events

    def _new_entries(self, index: int) -> list[Json]:
        """Describes the tokens whose text has begun to appear. Those of a stop string never do."""
        request, start = self._requests[index], self._described[index]
        if request.settings.logprobs is None:
            return []
        stop = self._tokens[index]
        if index not in self._results or request.met_stop_string:
            stop = bisect_left(request.offsets, self._characters[index], start, stop)
        self._described[index] = stop
        return [
            self._entry(request.logprobs[token], request.offsets[token])
            for token in range(start, stop)
            if request.logprobs[token].token_id not in request.end_tokens
        ]

    def last_event(self) -> Json | None:
        return self._event([], self._usage()) if self._body.stream_options.include_usage else None

    def whole(self) -> Json:
        choices = []
        for index, result in sorted(self._results.items()):
            message = {"role": "assistant", "content": result.text, "refusal": None}
            content: Json = {"message": message} if self._chat else {"text": result.text}
            choices.append(self._choice(index, content, self._entries[index]))
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    def _event(self, choices: list[Json], usage: Json | None) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        event = {**self._head, "object": kind, "choices": choices}
        return {**event, "usage": usage} if self._body.stream_options.include_usage else event

    def _choice(self, index: int, content: Json, entries: list[Json]) -> Json:
        result, logprobs = self._results.get(index), None
        if self._requests[index].settings.logprobs is not None:
            logprobs = {"content": entries, "refusal": None} if self._chat else _columns(entries)
        return {
            "index": index,
            **content,
            "logprobs": logprobs,
            "finish_reason": result and result.finish_reason,
        }

    def _entry(self, logprob: Logprob, offset: int) -> Json:
        def described(token: int, value: float) -> Json:
            data = self._vocabulary.bytes_of(token)
            return {
                "token": data.decode(errors="backslashreplace"),
                "logprob": max(_NEVER, value),
                "bytes": [*data],
            }

        entry = described(logprob.token_id, logprob.logprob)
        entry["top_logprobs"] = [described(*pair) for pair in logprob.top.items()]
        return entry if self._chat else {**entry, "offset": offset}

    def _usage(self) -> Json:
        """Returns the usage, in which a prompt counts once however many choices it has."""
        stats = [result.stats for _, result in sorted(self._results.items())]
        prompts, accepted = stats[:: self._body.n], sum(each.accepted for each in stats)
        prompt, completion = sum(each.prompt_tokens for each in prompts), sum(self._tokens)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_prompt_tokens for each in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(each.drafted for each in stats) - accepted,
            },
        }


def _columns(entries: list[Json]) -> Json:
    """Returns log-probabilities in the older shape, whose alternatives include the chosen token."""
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {e["token"]: e["logprob"] for e in (*entry["top_logprobs"], entry)} for entry in entries
        ],
        "text_offset": [entry["offset"] for entry in entries],
    }
