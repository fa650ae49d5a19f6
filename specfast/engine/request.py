"""Follows one request's output: its text, its end and its statistics."""

import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from specfast.backends.state import INVALID
from specfast.engine.pass_times import PassTimes
from specfast.errors import SettingError, SpecfastError
from specfast.results import Chunk, FinishReason, Logprob, Result, Stats, ToolCall
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import Verified, not_numbers
from specfast.settings import Settings
from specfast.text.answers import AnswerFormat
from specfast.text.detokenizer import Detokenizer
from specfast.text.prompts import ChatTokens
from specfast.text.stop_strings import StopStrings
from specfast.utils.sequences import common_start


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
    generates = True

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        text: Detokenizer,
        eos: frozenset[int],
        context: int,
        drafter: str,
        answer: AnswerFormat,
    ) -> None:
        super().__init__(prompt, settings, eos)
        self.max_new_tokens = settings.length_limit(context - len(prompt), isinstance(prompt, ChatTokens))
        self._limit = len(prompt) + self.max_new_tokens
        self._text, self._stops = text, StopStrings(settings.stop, text.skipped)
        self.answer = answer
        # Raises if a result fails its constraint. That can take long, so the reader runs it, not a round.
        self.check_result: Callable[[Result], None] | None = None
        self._pieces: list[str] = []
        self.logprobs: list[Logprob] = []
        # Each token's text starts at this character. A stop string's tokens lie beyond the result's text.
        self.offsets: list[int] = []
        self._characters = 0
        self._stats, self._drafter = Stats(prompt_tokens=len(prompt)), drafter
        self.finish_reason: FinishReason | None = None
        self.ending = False  # It has taken its last token, though that may not be text yet.

    def start(self, clock: Stopwatch, arrival: float) -> None:
        self._clock, self._arrival = clock, arrival

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.prompt)

    @property
    def next_position(self) -> int:
        """The first position whose logits it still needs. The tokens before it only need their keys."""
        return len(self.tokens) - 1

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

    def take(self, verified: Verified, looked_up: tuple[str, Sequence[int]]) -> None:
        """Appends a round's tokens up to one that ends the request. The next round needs no more.

        `looked_up` has the source of the guess beside the drafter's, and its tokens.
        """
        if self.constraint:
            self.constraint.check()
        tokens, self._verified, self._looked_up = self.tokens, verified, looked_up
        for token in verified.tokens:
            if token != INVALID:
                tokens.append(token)
            if token == INVALID or token in self.end_tokens or len(tokens) == self._limit:
                self.ending = True
                break

    def extend(self, times: PassTimes) -> Chunk:
        """Turns the tokens that it last took into text, and drops those behind a stop string."""
        verified, before = self._verified, len(self._pieces)
        tokens = self.tokens[len(self.prompt) + before :]
        for token in tokens:
            self._append(token)
            if self.finish_reason:
                del tokens[len(self._pieces) - before :], self.tokens[len(self.prompt) + len(self._pieces) :]
                break
        else:
            if self.ending:  # Logits that are not numbers are only an error if the text gets that far.
                raise self._no_token()
        self.logprobs += verified.logprobs[: len(tokens)]
        from_draft = [True] * len(tokens)
        from_draft[-1] = len(tokens) < len(verified.tokens)
        self._time(len(tokens), times)
        self._count(tokens[: sum(from_draft)], verified.drafted)
        return Chunk(tokens, self._pieces[before:], from_draft, self._result())

    def _no_token(self) -> SpecfastError:
        """Returns the reason why the sampler has found no token."""
        bias = self.settings.logit_bias
        if self.constraint and all(
            bias.get(token) == -math.inf for token in self.constraint.allowed_tokens()
        ):
            return SettingError(
                "logit_bias forbids every token that the constraint or min_new_tokens allows next"
            )
        return not_numbers(len(self.tokens))

    def _append(self, token: int) -> None:
        ends = token in self.end_tokens
        last = ends or len(self.prompt) + len(self._pieces) + 1 == self._limit
        text = ("" if ends else self._text.add(token)) + (self._text.flush() if last else "")
        self.offsets.append(self._characters)
        self._characters += len(text)
        early = len(self._pieces) < self.settings.min_new_tokens
        self._pieces.append(text if early else self._stops.add(token, text, last))
        if last or self._stops.found:
            self.finish_reason = "stop" if ends or self._stops.found else "length"

    def _time(self, gained: int, times: PassTimes) -> None:
        stats, now = self._stats, self._clock.now() - self._arrival
        if stats.target_calls == 0:
            stats.time_to_first_token, self._earlier_times = now, times.totals()
            return
        stats.round_lengths.append(gained)
        if self.finish_reason:
            seconds, (draft, verify) = now - stats.time_to_first_token, times.totals()
            stats.tokens_per_second = (len(self._pieces) - 1) / seconds
            stats.draft_seconds, stats.verify_seconds = (
                draft - self._earlier_times[0],
                verify - self._earlier_times[1],
            )
            stats.host_seconds = max(seconds - stats.draft_seconds - stats.verify_seconds, 0)

    def _count(self, accepted: list[int], drafted: int) -> None:
        """A token that both lookup and the drafter proposed counts for lookup, whose guess was free."""
        stats, found = self._stats, common_start(accepted, self._looked_up[1])
        for source, tokens in ((self._looked_up[0], found), (self._drafter, len(accepted) - found)):
            if tokens:
                stats.accepted_by[source] = stats.accepted_by.get(source, 0) + tokens
        stats.target_calls += 1
        stats.drafted += drafted
        stats.accepted += len(accepted)

    def _result(self) -> Result | None:
        if self.finish_reason is None:
            return None
        reasoning, content, calls = self.answer.split(text := "".join(self._pieces))
        return Result(
            text=text,
            token_ids=self.tokens[len(self.prompt) :],
            prompt_token_ids=list(self.prompt),
            finish_reason=self.finish_reason,
            logprobs=None if self.settings.logprobs is None else self.logprobs,
            seed=self.seed,
            stats=self._stats,
            # Mistral's templates demand ids of nine letters and digits.
            tool_calls=[
                ToolCall(secrets.token_hex(5)[:9], *call)
                for call in calls[: None if self.settings.parallel_tool_calls else 1]
            ],
            reasoning=reasoning,
            content=content,
        )


class ScoreRequest(Request):
    """Writes nothing. Its result's `logprobs` are those of the prompt's tokens after the first."""

    generates = False

    @property
    def next_position(self) -> int:
        return len(self.logprobs)

    @property
    def num_unscored(self) -> int:
        return len(self.prompt) - 1 - len(self.logprobs)

    def take_scores(self, logprobs: list[Logprob]) -> None:
        for logprob in logprobs:
            if math.isnan(logprob.logprob):
                raise not_numbers(len(self.logprobs) + 1)
            self.logprobs.append(logprob)

    def finish(self) -> Chunk:
        self.finish_reason = "length"
        return Chunk([], [], [], self._result())
