"""Builds responses and stream events in OpenAI's shapes."""

import secrets
import time

from specfast.results import Chunk, Logprob, Stats
from specfast.server.bodies import ChatBody, TextBody
from specfast.server.choices import ChatChoice, Choice, Json
from specfast.server.service import Job
from specfast.text.detokenizer import Vocabulary


class Reply:
    """Turns a job's chunks into the events of a stream, or collects them into one response."""

    def __init__(self, job: Job, model: str, vocabulary: Vocabulary, scores: list[list[Logprob]]) -> None:
        self._body = body = job.body
        self._chat = isinstance(body, ChatBody)
        self._prompt_tokens = sum(map(len, job.prompts))
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._choices: list[Choice] = []
        given = body.prompts()
        self._opened = False
        for index in range(len(given) * body.n):
            request = job.requests[index] if job.requests else None
            prompt = index // body.n
            if isinstance(body, ChatBody) and request:
                self._choices.append(ChatChoice(index, request, vocabulary, body.include_reasoning))
            elif isinstance(body, TextBody):
                self._choices.append(Choice(index, request, vocabulary, body.logprobs is not None))
                if body.echo and index % body.n:
                    self._choices[-1].echo_as(self._choices[-2])
                elif body.echo:
                    self._choices[-1].echo(given[prompt], job.prompts[prompt], scores[prompt])

    def _opening(self) -> list[Json | None]:
        """Opens the choices once, in their order, as OpenAI's client needs."""
        opened = self._opened
        self._opened = True
        return [] if opened or not self._body.stream else [choice.opening() for choice in self._choices]

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        """Takes a chunk, and returns the events to send if the request streams."""
        parts = [*self._opening(), self._choices[index].add(chunk, self._body.stream)]
        return [self._event([part], None) for part in parts if part]

    def last_events(self) -> list[Json]:
        usage = [self._event([], self._usage())] if self._body.stream_options.include_usage else []
        return [self._event([part], None) for part in self._opening() if part] + usage

    def whole(self) -> Json:
        kind = "chat.completion" if self._chat else "text_completion"
        choices = [choice.whole() for choice in self._choices]
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    def summary(self) -> str:
        """Describes the reply for the log, without any of its text."""
        usage = self._usage()
        ended = self._ended()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        new = usage["completion_tokens"]
        text = f"{self._head['id']}, {self._prompt_tokens} prompt tokens ({cached} cached), {new} new"
        if not ended:
            return text
        accepted = sum(stats.accepted for stats in ended)
        first = min(stats.time_to_first_token for stats in ended)
        return f"{text} ({accepted} from drafts), the first after {first:.2f} s"

    def _event(self, choices: list[Json], usage: Json | None) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        event = {**self._head, "object": kind, "choices": choices}
        return {**event, "usage": usage} if self._body.stream_options.include_usage else event

    def _ended(self) -> list[Stats]:
        return [choice.result.stats for choice in self._choices if choice.result]

    def _usage(self) -> Json:
        """Returns the usage, in which a prompt counts once however many choices it has."""
        ended = self._ended()
        completion = sum(choice.tokens for choice in self._choices)
        accepted = sum(stats.accepted for stats in ended)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion,
            "total_tokens": self._prompt_tokens + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(stats.cached_prompt_tokens for stats in ended[:: self._body.n])
            },
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(stats.drafted for stats in ended) - accepted,
            },
        }
