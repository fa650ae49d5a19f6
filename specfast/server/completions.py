"""Writes the replies of /v1/completions and /v1/chat/completions."""

import json
import time

from specfast.results import Chunk
from specfast.server.bodies import ChatBody, TextBody
from specfast.server.choices import ChatChoice, Choice
from specfast.server.errors import ApiError
from specfast.server.replies import Json, Reply
from specfast.server.service import Job


class TextReply(Reply):
    id_prefix = "cmpl-"
    end_of_stream = "data: [DONE]\n\n"
    whole_kind = "text_completion"
    event_kind = "text_completion"

    def __init__(self, job: Job, model: str) -> None:
        super().__init__(job, model)
        self._body = job.body
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._choices: list[Choice] = []
        self._opened = False

    def opening(self) -> list[Json]:
        """Sends nothing, so that clients can time the first token by the first event."""
        self._choices = self._make_choices()
        return []

    def _make_choices(self) -> list[Choice]:
        job = self._job
        body = job.body
        assert isinstance(body, TextBody)
        given = body.prompts()
        choices: list[Choice] = []
        for index in range(len(given) * body.n):
            request = job.requests[index] if job.requests else None
            prompt = index // body.n
            choices.append(Choice(index, request, job.vocabulary, body.logprobs is not None))
            if body.echo and index % body.n:
                choices[-1].echo_as(choices[-2])
            elif body.echo:
                choices[-1].echo(given[prompt], job.prompts[prompt], job.scores[prompt])
        return choices

    def _open_choices(self) -> list[Json | None]:
        """Opens the choices once, in their order, as OpenAI's client needs."""
        opened = self._opened
        self._opened = True
        return [] if opened or not self._body.stream else [choice.opening() for choice in self._choices]

    def _events(self, index: int, chunk: Chunk) -> list[Json]:
        parts = [*self._open_choices(), self._choices[index].add(chunk, self._body.stream)]
        return [self._event([part], None) for part in parts if part]

    def closing(self) -> list[Json]:
        usage = [self._event([], self._usage())] if self._body.stream_options.include_usage else []
        return [self._event([part], None) for part in self._open_choices() if part] + usage

    def failure(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def whole(self) -> Json:
        choices = [choice.whole() for choice in self._choices]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def frame(self, event: Json) -> str:
        return f"data: {json.dumps(event)}\n\n"

    def _event(self, choices: list[Json], usage: Json | None) -> Json:
        event = {**self._head, "object": self.event_kind, "choices": choices}
        return {**event, "usage": usage} if self._body.stream_options.include_usage else event

    def _usage(self) -> Json:
        accepted = sum(stats.accepted for stats in self._ended.values())
        drafted = sum(stats.drafted for stats in self._ended.values())
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": self._prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
                "reasoning_tokens": sum(choice.reasoning_tokens for choice in self._choices),
            },
        }


class ChatReply(TextReply):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    event_kind = "chat.completion.chunk"

    def _make_choices(self) -> list[Choice]:
        job = self._job
        assert isinstance(job.body, ChatBody)
        return [
            ChatChoice(index, request, job.vocabulary, job.body) for index, request in enumerate(job.requests)
        ]
