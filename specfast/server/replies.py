"""Builds responses and stream events in OpenAI's shapes."""

import re
import secrets
import time
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from specfast.engine.request import Request
from specfast.results import Chunk, Logprob, Result
from specfast.server.bodies import Body, ChatBody

Json = dict[str, Any]

_BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}  # Byte-level BPE spells bytes so.
_NEVER = -9999.0  # This stands for a log-probability of -inf, which JSON cannot hold.


def _token_bytes(tokenizer: Any, token: int) -> bytes:
    """Returns a token's bytes, which need not be whole characters."""
    if not (piece := tokenizer.convert_ids_to_tokens(token)):  # The id only pads the vocabulary.
        return b""
    text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    if found := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(found[1])
    if "\ufffd" in text and all(letter in _BYTES for letter in piece):
        return bytes(_BYTES[letter] for letter in piece)
    return str(piece.replace("▁", " ") if piece.startswith("▁") else text).encode()


class Reply:
    """Turns a request's chunks into the events of a stream, or collects them into one response."""

    def __init__(self, body: Body, requests: list[Request], model: str, tokenizer: Any) -> None:
        self._body, self._requests, self._tokenizer = body, requests, tokenizer
        self._chat = isinstance(body, ChatBody)
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._results: dict[int, Result] = {}
        self._tokens, self._characters = [0] * len(requests), [0] * len(requests)
        self._entries: list[list[Json]] = [[] for _ in requests]

    def add(self, index: int, chunk: Chunk) -> Json | None:
        """Takes a chunk, and returns its event if the request streams and there is anything to send."""
        request, first, entries = self._requests[index], self._tokens[index], []
        for logprob, piece in zip(
            request.logprobs[first : first + len(chunk.pieces)], chunk.pieces, strict=False
        ):
            if logprob.token_id not in request.end_tokens:
                entries.append(self._entry(logprob, self._characters[index]))
            self._characters[index] += len(piece)
        self._tokens[index] += len(chunk.token_ids)
        if chunk.result:
            self._results[index] = chunk.result
        if not self._body.stream:
            self._entries[index] += entries
            return None
        if first and not (chunk.text or entries or chunk.result):
            return None
        delta = {"content": chunk.text} if first else {"role": "assistant", "content": chunk.text}
        choice = self._choice(index, {"delta": delta} if self._chat else {"text": chunk.text}, entries)
        return self._event([choice], None)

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
            data = _token_bytes(self._tokenizer, token)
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
