"""Turns one request's tokens into text, chunks, statistics and a result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from specfast.backends.state import INVALID
from specfast.engine.clock import EngineClock
from specfast.errors import SettingError, SpecfastError
from specfast.results import Chunk, FinishReason, Logprob, Result, Stats
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import Verified, not_numbers
from specfast.text.answers import AnswerFormat, AnswerReader
from specfast.text.detokenizer import Detokenizer
from specfast.text.events import Parts
from specfast.text.stop_strings import StopStrings
from specfast.utils.sequences import common_start


class NewTokens(NamedTuple):
    """What a request has gained in one round."""

    tokens: list[int]  # The verified tokens, up to one that ends the request or is INVALID.
    finish_reason: FinishReason | None  # Why the last of them ends the request, if it does.
    verified: Verified
    guess: Sequence[int]  # The tokens that lookup proposed.
    guess_source: str  # Where lookup found them, as a key of `Stats.accepted_by`.


class OutputProcessor:
    def __init__(self, request: RequestState, text: Detokenizer, answer: AnswerFormat, drafter: str) -> None:
        self.answer = answer
        self.stats = Stats(prompt_tokens=len(request.prompt))
        self.stops = StopStrings(request.settings.stop, text.skipped, answer)
        self.logprobs: list[Logprob] = []
        # Where each token starts in the text. A stop string's tokens lie beyond the result's text.
        self.offsets: list[int] = []
        self.arrival = 0.0  # The engine clock's time when the request was submitted.
        self._text = text
        self._drafter = drafter
        self._pieces: list[str] = []
        self._characters = 0
        self._totals_at_first_token = (0.0, 0.0)

    def process(self, request: RequestState, new: NewTokens, clock: EngineClock) -> Chunk:
        """Returns the chunk of a round. Tokens behind a stop string are dropped, from the request too."""
        first = len(self._pieces)
        finish_reason = None
        for count, token in enumerate(new.tokens, start=1):
            if token == INVALID:  # Logits that are not numbers are only an error if the text gets that far.
                raise _no_token(request)
            finish_reason = new.finish_reason if count == len(new.tokens) else None
            self._add_text(token, finish_reason, request.settings.min_new_tokens)
            if self.stops.found:
                finish_reason = "stop"
                del request.tokens[len(request.prompt) + len(self._pieces) :]
                break
        tokens = new.tokens[:count]
        self.logprobs += new.verified.logprobs[:count]
        accepted = tokens[: len(new.verified.tokens) - 1]  # The last verified token is the target's own.
        self._record_time(count, clock, finished=finish_reason is not None)
        self._record_draft(accepted, new)
        from_draft = [index < len(accepted) for index in range(count)]
        result = self.result(request, finish_reason) if finish_reason else None
        return Chunk(tokens, self._pieces[first:], from_draft, result)

    def _add_text(self, token: int, finish_reason: FinishReason | None, min_new_tokens: int) -> None:
        text = "" if finish_reason == "stop" else self._text.add(token)  # An end token has no text.
        if finish_reason:
            text += self._text.flush()
        self.offsets.append(self._characters)
        self._characters += len(text)
        may_stop = len(self._pieces) >= min_new_tokens
        self._pieces.append(self.stops.add(token, text, last=finish_reason is not None, counts=may_stop))

    def _record_time(self, gained: int, clock: EngineClock, finished: bool) -> None:
        stats = self.stats
        now = clock.now() - self.arrival
        if stats.target_calls == 0:
            stats.time_to_first_token = now
            self._totals_at_first_token = clock.totals()
            return
        stats.round_lengths.append(gained)
        if finished:
            seconds = now - stats.time_to_first_token
            draft_seconds, target_seconds = clock.totals()
            stats.tokens_per_second = (len(self._pieces) - 1) / seconds
            stats.draft_seconds = draft_seconds - self._totals_at_first_token[0]
            stats.verify_seconds = target_seconds - self._totals_at_first_token[1]
            stats.host_seconds = max(seconds - stats.draft_seconds - stats.verify_seconds, 0)

    def _record_draft(self, accepted: list[int], new: NewTokens) -> None:
        """A token that both lookup and the drafter proposed counts for lookup, whose guess was free."""
        stats = self.stats
        guessed = common_start(accepted, new.guess)
        for source, tokens in ((new.guess_source, guessed), (self._drafter, len(accepted) - guessed)):
            if tokens:
                stats.accepted_by[source] = stats.accepted_by.get(source, 0) + tokens
        stats.target_calls += 1
        stats.drafted += new.verified.drafted
        stats.accepted += len(accepted)

    def is_cut_off(self, finish_reason: FinishReason) -> bool:
        """Says whether a limit or a stop string has ended the answer, where the model would have gone on."""
        return finish_reason == "length" or bool(self.stops.found)

    def result(self, request: RequestState, finish_reason: FinishReason) -> Result:
        text = "".join(self._pieces)
        reader = AnswerReader(self.answer)
        parts = Parts.of(reader.finish(text, self.is_cut_off(finish_reason)))
        return Result(
            text=text,
            token_ids=request.tokens[len(request.prompt) :],
            prompt_token_ids=list(request.prompt),
            finish_reason=finish_reason,
            logprobs=None if request.settings.logprobs is None else self.logprobs,
            seed=request.seed,
            stats=self.stats,
            tool_calls=parts.calls,
            reasoning=parts.reasoning if reader.has_reasoning else None,
            content=parts.content,
        )


def _no_token(request: RequestState) -> SpecfastError:
    """Returns the reason why the sampler has found no token."""
    bias = request.settings.logit_bias
    if request.constraint and all(
        bias.get(token) == -math.inf for token in request.constraint.allowed_tokens()
    ):
        return SettingError(
            "logit_bias forbids every token that the constraint or min_new_tokens allows next"
        )
    return not_numbers(len(request.tokens))
