"""Runs the model whose text the user gets: it verifies drafts and scores text."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specfast.backends.state import OFF_PATH, ForwardBatch, Sampler, write
from specfast.backends.trees import TREE, DraftTrees
from specfast.errors import ModelError
from specfast.models.decoder import Decoder
from specfast.results import Logprob
from specfast.runtime.kv_pool import KVPool
from specfast.runtime.model_runner import ModelRunner
from specfast.runtime.request_state import RequestState
from specfast.runtime.sampler import SamplerState
from specfast.settings import MAX_LOGPROBS

AuxHiddenStates = Mapping[int, Tensor]  # They are numbered as `Decoder.forward` says.


class Verified(NamedTuple):
    """The outcome of a round for one request."""

    tokens: list[int]  # All but the last were drafted. That one is INVALID if its logits were not numbers.
    logprobs: Sequence[Logprob]  # It is empty unless the request asks for them.
    drafted: int
    rankings: Sequence[int]  # Each token followed a node with this ranking, or -1. It is empty with no tree.


class Outcome(NamedTuple):
    requests: list[Verified]
    trees: np.ndarray | None  # If the round drafted, each request has a TREE.


def not_numbers(position: int) -> ModelError:
    return ModelError(
        f"the model's logits for position {position} are NaN or infinite: its weights are damaged,"
        " or overflow in this dtype; try dtype='float32'"
    )


def verification_ops(
    decoder: Decoder, pool: KVPool, sampler: Sampler | None, rows: int, aux: AuxHiddenStates | None = None
) -> None:
    """Runs the forward pass, samples, and commits the accepted paths. Only rank 0 has a sampler."""
    backend, batch = decoder.backend, decoder.batch
    logits = decoder.forward(pool.cache, rows, aux)
    if sampler:
        backend.accept(logits, batch, sampler)
    if decoder.group:
        backend.collective(partial(decoder.group.broadcast, batch.chosen))
    decoder.commit(pool.cache)


class Target:
    def __init__(self, decoder: Decoder, pool: KVPool) -> None:
        backend, batch, logits = decoder.backend, decoder.batch, decoder.logits
        self.decoder, self.pool = decoder, pool
        self.sampler = SamplerState(decoder.config.vocabulary, batch.max_batch, backend.queue)
        self.trees = DraftTrees(batch)
        self.runner = ModelRunner(decoder, pool, partial(verification_ops, decoder, pool, self.sampler))
        self.aux_runner: ModelRunner | None = None  # Its passes also keep the auxiliary hidden states.
        top = self._top = torch.zeros(len(logits), MAX_LOGPROBS, dtype=torch.int64, device=backend.device)
        values = self._values = torch.zeros(
            len(logits), 1 + MAX_LOGPROBS, dtype=torch.float32, device=backend.device
        )
        self._logprobs = backend.capture(lambda: backend.logprobs(logits, batch, top, values))

    def keep_aux_hidden_states(
        self, numbers: Iterable[int], reader: Callable[[AuxHiddenStates], None]
    ) -> None:
        """Makes the passes of speculating requests keep these hidden states, for all their rows.

        `reader` gets them at the end of the pass and is captured with it, so it may only call the
        back end's ops.
        """
        decoder, pool, sampler = self.decoder, self.pool, self.sampler
        buffers = {number: torch.empty_like(decoder.hidden) for number in numbers}

        def ops(rows: int) -> None:
            aux = {number: buffer[:rows] for number, buffer in buffers.items()}
            verification_ops(decoder, pool, sampler, rows, aux)
            reader(aux)

        self.aux_runner = ModelRunner(decoder, pool, ops, number=1)

    def propose(self, logits: Tensor, batch: ForwardBatch, target_ids: Tensor | None = None) -> None:
        """Ends a drafter's pass: the op `propose` leaves the candidates where `grow` looks for them."""
        self.decoder.backend.propose(
            logits, batch, self.sampler, self.trees.tokens, self.trees.scores, target_ids
        )

    def collector(self, requests: Sequence[RequestState], rows: int, drafted: bool) -> Callable[[], Outcome]:
        """Starts to download what the pass that was just launched has sampled, in at most `rows` output rows.

        The function that it returns waits for that.
        """
        wanted = [self.decoder.batch.chosen[:rows], *([self.trees.state[: len(requests)]] if drafted else ())]
        if any(request.settings.logprobs is not None for request in requests):
            self._logprobs()
            wanted += self._top[:rows], self._values[:rows]
        arrays = self.decoder.backend.queue.download(*wanted)
        return lambda: self._outcome(requests, drafted, *arrays())

    def _outcome(self, requests: Sequence[RequestState], drafted: bool, *arrays: np.ndarray) -> Outcome:
        chosen, trees, found = arrays[0].tolist(), arrays[1].view(TREE)[:, 0] if drafted else None, []
        sizes = [0] * len(requests) if trees is None else trees["selected"].tolist()
        rankings, first = None if trees is None else trees["rankings"], 0
        for index, (request, size) in enumerate(zip(requests, sizes, strict=True)):
            path = (
                [row for row in range(first, first + size + 1) if chosen[row] != OFF_PATH]
                if size
                else [first]
            )
            tokens, logprobs = [chosen[row] for row in path], []
            if (count := request.settings.logprobs) is not None:
                count = min(count, self.decoder.config.vocabulary)
                for row in path:
                    top, (own, *others) = (table[row].tolist() for table in arrays[-2:])
                    logprobs.append(Logprob(chosen[row], own, dict(zip(top[:count], others, strict=False))))
            ranked = [] if rankings is None else [rankings.item(index, row - first) for row in path]
            found.append(Verified(tokens, logprobs, size, ranked))
            first += size + 1
        return Outcome(found, trees)

    def warm_up(self) -> None:
        for runner in filter(None, (self.runner, self.aux_runner)):
            runner.warm_up()
        self._logprobs()

    def score(self, tokens: list[int], alternatives: int = 0) -> list[Logprob]:
        """Returns the log-probability of each token after the first, with so many of the likeliest."""
        found: list[Logprob] = []
        count = min(alternatives, self.decoder.config.vocabulary)
        self.sampler.forget(0)  # Its passes sample in that slot.
        with closing(self.runner.teacher_force(tokens[:-1])) as passes:
            for start, stop in passes:
                write(self.decoder.batch.chosen, chosen := tokens[start + 1 : stop + 1])
                self._logprobs()
                tops, values = (
                    self._top[: len(chosen), :count].tolist(),
                    self._values[: len(chosen), : count + 1].tolist(),
                )
                for token, top, (own, *others) in zip(chosen, tops, values, strict=True):
                    if math.isnan(own):
                        raise not_numbers(len(found) + 1)
                    found.append(Logprob(token, own, dict(zip(top, others, strict=True))))
        return found
