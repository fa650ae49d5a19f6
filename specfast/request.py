"""One request: its tokens and text so far, when it ends, and its statistics."""

import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from specfast.results import Chunk, FinishReason, Logprob, Result, Stats
from specfast.settings import Settings
from specfast.text import Detokenizer, StopStrings


class Gain(NamedTuple):
    token: int
    from_draft: bool
    logprob: Logprob | None


class Stopwatch:
    """Runs only during rounds, so the time that a stream's reader takes does not count."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = 0.0, None  # the time before, and this round's start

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


class Request:
    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        text: Detokenizer,
        end_tokens: frozenset[int],
        context: int,
    ) -> None:
        self.prompt, self.settings = prompt, settings
        self.tokens = list(prompt)  # then the output
        self.seed = secrets.randbits(32) if settings.seed is None else settings.seed
        self._limit = min(len(prompt) + settings.max_new_tokens, context)
        self.end_tokens = {*settings.stop_token_ids, *(() if settings.ignore_eos else end_tokens)}
        self._text, self._stops = text, StopStrings(settings.stop)
        self._pieces: list[str] = []
        self.logprobs: list[Logprob] = []
        self._stats = Stats(prompt_tokens=len(prompt))
        self.lane = 0  # while it runs
        self.finish_reason: FinishReason | None = None

    def start(self, clock: Stopwatch) -> None:
        self._clock, self._arrival = clock, clock.now()

    @property
    def started(self) -> bool:
        return bool(self._pieces)

    def count_cached(self, tokens: int) -> None:
        if not self.started:
            self._stats.cached_prompt_tokens += tokens

    @property
    def room(self) -> int:
        """How many draft tokens the next round could use. The prompt's own pass drafts none."""
        return self._limit - len(self.tokens) - 1 if self.started else 0

    def extend(self, gains: Iterable[Gain], drafted: int) -> Chunk:
        """Takes a round's tokens until one of them ends the request, and never asks for the next."""
        kept, before = [], len(self._pieces)
        for gain in gains:
            kept.append(gain)
            self._append(gain)
            if self.finish_reason:
                break
        from_draft = [gain.from_draft for gain in kept]
        self._count(from_draft, drafted)
        return Chunk([gain.token for gain in kept], self._pieces[before:], from_draft, self._result())

    def _append(self, gain: Gain) -> None:
        self.tokens.append(gain.token)
        if gain.logprob:
            self.logprobs.append(gain.logprob)
        ends = gain.token in self.end_tokens
        last = ends or len(self.tokens) == self._limit
        text = ("" if ends else self._text.add(gain.token)) + (self._text.held() if last else "")
        self._pieces.append(self._stops.add(text, last))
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
