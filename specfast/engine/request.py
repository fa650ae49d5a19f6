"""Follows one request's output: its text, its end and its statistics."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from specfast.results import Chunk, FinishReason, Logprob, Result, Stats
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import SampledToken
from specfast.settings import Settings
from specfast.text.detokenizer import Detokenizer
from specfast.text.stop_strings import StopStrings


class Stopwatch:
    """Runs only during rounds, so the time that a stream's reader takes does not count."""

    def __init__(self) -> None:
        # These are the time of the earlier rounds, and the start of the running one.
        self._state: tuple[float, float | None] = 0.0, None

    def now(self) -> float:
        before, started = self._state
        return before if started is None else before + time.perf_counter() - started

    @contextmanager
    def running(self) -> Iterator[None]:
        self._state = self.now(), time.perf_counter()
        try:
            yield
        finally:
            self._state = self.now(), None


class Request(RequestState):
    def __init__(
        self, prompt: list[int], settings: Settings, text: Detokenizer, eos: frozenset[int], context: int
    ) -> None:
        super().__init__(prompt, settings, eos)
        self._limit = min(len(prompt) + settings.max_new_tokens, context)
        self._text, self._stops = text, StopStrings(settings.stop, text.skipped)
        self._pieces: list[str] = []
        self.logprobs: list[Logprob] = []
        # Each token's text starts at this character. A stop string's tokens lie beyond the result's text.
        self.offsets: list[int] = []
        self._characters = 0
        self._stats = Stats(prompt_tokens=len(prompt))
        self.finish_reason: FinishReason | None = None

    def start(self, clock: Stopwatch) -> None:
        self._clock, self._arrival = clock, clock.now()

    @property
    def has_output(self) -> bool:
        return bool(self._pieces)

    @property
    def met_stop_string(self) -> bool:
        return self._stops.found

    def count_cached(self, tokens: int) -> None:
        if not self.has_output:
            self._stats.cached_prompt_tokens += tokens

    @property
    def max_draft(self) -> int:
        """The most draft tokens that the next round could use. Prefill drafts none."""
        return self._limit - len(self.tokens) - 1 if self.has_output else 0

    def extend(self, sampled: Iterable[SampledToken], drafted: int) -> Chunk:
        """Takes a round's tokens until one of them ends the request, and never asks for the next."""
        kept, before = [], len(self._pieces)
        for each in sampled:
            kept.append(each)
            self._append(each)
            if self.finish_reason:
                break
        from_draft = [each.from_draft for each in kept]
        self._count(from_draft, drafted)
        return Chunk([each.token for each in kept], self._pieces[before:], from_draft, self._result())

    def _append(self, sampled: SampledToken) -> None:
        self.tokens.append(sampled.token)
        if sampled.logprob:
            self.logprobs.append(sampled.logprob)
        ends = sampled.token in self.end_tokens
        last = ends or len(self.tokens) == self._limit
        text = ("" if ends else self._text.add(sampled.token)) + (self._text.flush() if last else "")
        self.offsets.append(self._characters)
        self._characters += len(text)
        self._pieces.append(self._stops.add(sampled.token, text, last))
        if last or self._stops.found:
            self.finish_reason = "stop" if ends or self._stops.found else "length"

    def _count(self, from_draft: list[bool], drafted: int) -> None:
        stats, now = self._stats, self._clock.now() - self._arrival
        if stats.target_calls == 0:
            stats.time_to_first_token = now
        else:
            stats.round_lengths.append(len(from_draft))
            stats.tokens_per_second = (len(self._pieces) - 1) / (now - stats.time_to_first_token)
        stats.target_calls += 1
        stats.drafted += drafted
        stats.accepted += sum(from_draft)

    def _result(self) -> Result | None:
        if self.finish_reason is None:
            return None
        return Result(
            text="".join(self._pieces),
            token_ids=self.tokens[len(self.prompt) :],
            prompt_token_ids=self.prompt,
            finish_reason=self.finish_reason,
            logprobs=None if self.settings.logprobs is None else self.logprobs,
            seed=self.seed,
            stats=self._stats,
        )
