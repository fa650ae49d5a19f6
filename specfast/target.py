"""The model whose text the user gets: it verifies drafts and scores text."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from specfast.backends.state import INVALID, OFF_PATH, LaneSettings, Row, Sampler, read, write
from specfast.cache import Holding, PagePool
from specfast.drafters.base import Draft, root_row
from specfast.errors import ModelError
from specfast.models.decoder import Decoder, Tap
from specfast.request import Gain, Request
from specfast.results import Logprob
from specfast.runner import Feed, Runner
from specfast.settings import MAX_LOGPROBS

Gains = Iterator[Gain]


def _not_numbers(position: int) -> ModelError:
    return ModelError(
        f"the model's logits for position {position} are NaN or infinite: its weights are damaged,"
        " or overflow in this dtype; try dtype='float32'"
    )


def verification(decoder: Decoder, pool: PagePool, sampler: Sampler | None) -> Callable[..., None]:
    """Of several ranks only the first has a sampler."""
    backend, step = decoder.backend, decoder.step

    def ops(rows: int, tap: Tap | None = None) -> None:
        logits = decoder.forward(pool.cache, rows, tap)
        if sampler:
            backend.accept(logits, step, sampler)
        if decoder.group:
            backend.host(partial(decoder.group.conclude, step.chosen))
        backend.commit(pool.cache, step)

    return ops


class Target:
    def __init__(self, decoder: Decoder, pool: PagePool, sampler: Sampler) -> None:
        backend, step, logits = decoder.backend, decoder.step, decoder.logits
        self.decoder, self.pool, self.sampler, self._step = decoder, pool, sampler, step
        self.ops = verification(decoder, pool, sampler)
        self.runner = Runner(decoder, pool, self.ops)
        top = self._top = torch.zeros(len(logits), MAX_LOGPROBS, dtype=torch.int64, device=backend.device)
        values = self._values = torch.zeros(
            len(logits), 1 + MAX_LOGPROBS, dtype=torch.float32, device=backend.device
        )
        self._logprobs = backend.capture(lambda: backend.logprobs(logits, step, top, values))
        self._sampling: dict[int, tuple[Request, int]] = {}  # whom each lane is set for, up to which token

    def prepare_sampler(self, request: Request, rejection: bool) -> None:
        """Brings the lane's sampling state up to date with the request, for drafter and target alike."""
        settings, sampler = request.settings, self.sampler
        current = self._sampling.pop(request.lane, None)
        counted = current[1] if current and current[0] is request else self._reset_sampler(request, rejection)
        if settings.repetition_penalty != 1 or settings.presence_penalty or settings.frequency_penalty:
            for token in request.tokens[counted:]:
                sampler.seen[request.lane, token] += 2
        self._sampling[request.lane] = request, len(request.tokens)

    def _reset_sampler(self, request: Request, rejection: bool) -> int:
        settings, sampler, vocabulary = request.settings, self.sampler, self.decoder.config.vocabulary
        row = LaneSettings(
            temperature=settings.temperature,
            top_k=min(settings.top_k, vocabulary),
            top_p=settings.top_p and max(settings.top_p, 1e-30),  # too small for float32 must not mean off
            min_p=settings.min_p,
            repetition=settings.repetition_penalty,
            presence=settings.presence_penalty,
            frequency=settings.frequency_penalty,
            rejection=rejection,
        )
        bias, seen = np.zeros(vocabulary, dtype=np.float32), np.zeros(vocabulary, dtype=np.int32)
        bias[list(settings.logit_bias)] = list(settings.logit_bias.values())
        seen[request.prompt] = 1
        write(sampler.settings[request.lane], np.array(row, dtype=np.float32))
        write(sampler.seeds, np.array([request.seed], dtype=np.uint64).view(np.int64), start=request.lane)
        write(sampler.bias[request.lane], bias)
        write(sampler.seen[request.lane], seen)
        return len(request.prompt)

    def verify(
        self, runner: Runner, drafts: Sequence[tuple[Request, Holding, Draft]], prompts: Sequence[Feed]
    ) -> list[Gains]:
        """One pass over the drafts and some prompts' parts. Gives the token after each accepted node."""
        feeds = []
        for request, holding, draft in drafts:
            tokens = request.tokens
            root = root_row(tokens[-1], len(tokens) - 1, len(tokens), request.lane)
            feeds.append(Feed.of(holding, tokens, draft.rows(root)))
            if draft.tokens:
                write(self._step.drafts[request.lane], draft.tokens, start=1)
        if feeds or prompts:
            runner.feed([*feeds, *prompts])
        if not feeds:
            return []
        results = [self._step.chosen]
        if any(request.settings.logprobs is not None for request, *_ in drafts):
            self._logprobs()
            results += [self._top, self._values]
        tables = read(*(result[: feeds[-1].first + len(feeds[-1].outputs)] for result in results))
        found = []
        for (request, *_), feed in zip(drafts, feeds, strict=True):
            chosen, *own = (table[feed.first : feed.first + len(feed.outputs)] for table in tables)
            path = [node for node, token in enumerate(chosen) if token != OFF_PATH]
            feed.holding.length += len(path) - 1
            found.append(self._gains(feed.outputs, path, chosen, own, request.settings.logprobs))
        return found

    def _gains(
        self,
        rows: Sequence[Row],
        path: list[int],
        chosen: list[int],
        tables: list[Any],
        alternatives: int | None,
    ) -> Gains:
        """Lazy, since logits beyond the request's end are no error whatever they hold."""
        for node in path:
            if chosen[node] == INVALID:
                raise _not_numbers(rows[node].draws_at)
            logprob = None
            if alternatives is not None:
                top, (own, *others) = (table[node] for table in tables)
                count = min(alternatives, self.decoder.config.vocabulary)
                logprob = Logprob(chosen[node], own, dict(zip(top[:count], others, strict=False)))
            yield Gain(chosen[node], node != path[-1], logprob)

    def warm_up(self) -> None:
        self.runner.warm_up()
        self._logprobs()

    def score(self, tokens: list[int]) -> list[float]:
        scores: list[float] = []
        with closing(self.runner.sweep(tokens[:-1])) as passes:
            for start, stop in passes:
                write(self._step.chosen, tokens[start + 1 : stop + 1])
                self._logprobs()
                scores += self._values[: stop - start, 0].tolist()
        for position, score in enumerate(scores, start=1):
            if math.isnan(score):
                raise _not_numbers(position)
        return scores
