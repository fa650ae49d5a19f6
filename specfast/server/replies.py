"""Builds responses and stream events in OpenAI's shapes."""

import secrets
import time

from specfast.results import Chunk, Logprob
from specfast.server.bodies import ChatBody, TextBody
from specfast.server.choices import ChatChoice, Choice, Json
from specfast.server.service import Job
from specfast.text.detokenizer import Vocabulary


class Reply:
    """Turns a job's chunks into the events of a stream, or collects them into one response."""

    def __init__(self, job: Job, model: str, vocabulary: Vocabulary, scores: list[list[Logprob]]) -> None:
        self._body = body = job.body
        self._chat, self._prompt_tokens = isinstance(body, ChatBody), sum(map(len, job.prompts))
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._choices: list[Choice] = []
        given, self._opened = body.prompts(), False
        for index in range(len(given) * body.n):
            request, own = job.requests[index] if job.requests else None, index // body.n
            if isinstance(body, ChatBody) and request:
                self._choices.append(ChatChoice(index, request, vocabulary, body.include_reasoning))
            elif isinstance(body, TextBody):
                self._choices.append(Choice(index, request, vocabulary, body.logprobs is not None))
                if body.echo and index % body.n:
                    self._choices[-1].echo_as(self._choices[-2])
                elif body.echo:
                    self._choices[-1].echo(given[own], job.prompts[own], scores[own])

    def _opening(self) -> list[Json | None]:
        """Opens the choices once, in their order, as OpenAI's client needs."""
        opened, self._opened = self._opened, True
        return [] if opened or not self._body.stream else [each.opening() for each in self._choices]

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        """Takes a chunk, and returns the events to send if the request streams."""
        parts = [*self._opening(), self._choices[index].add(chunk, self._body.stream)]
        return [self._event([part], None) for part in parts if part]

    def last_events(self) -> list[Json]:
        usage = [self._event([], self._usage())] if self._body.stream_options.include_usage else []
        return [self._event([part], None) for part in self._opening() if part] + usage

    def whole(self) -> Json:
        kind, choices = (
            "chat.completion" if self._chat else "text_completion",
            [each.whole() for each in self._choices],
        )
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    def summary(self) -> str:
        """Describes the reply for the log, without any of its text."""
        usage, ended = self._usage(), [each.result.stats for each in self._choices if each.result]
        cached, new = usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
        text = f"{self._head['id']}, {self._prompt_tokens} prompt tokens ({cached} cached), {new} new"
        if not ended:
            return text
        accepted, first = sum(s.accepted for s in ended), min(s.time_to_first_token for s in ended)
        return f"{text} ({accepted} from drafts), the first after {first:.2f} s"

    def _event(self, choices: list[Json], usage: Json | None) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        event = {**self._head, "object": kind, "choices": choices}
        return {**event, "usage": usage} if self._body.stream_options.include_usage else event

    def _usage(self) -> Json:
        """Returns the usage, in which a prompt counts once however many choices it has."""
        stats = [each.result.stats for each in self._choices if each.result]
        completion, accepted = (
            sum(each.tokens for each in self._choices),
            sum(each.accepted for each in stats),
        )
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion,
            "total_tokens": self._prompt_tokens + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(each.cached_prompt_tokens for each in stats[:: self._body.n])
            },
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(each.drafted for each in stats) - accepted,
            },
        }
