"""Runs the model whose text the user gets: it verifies drafts and scores text."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specfast.backends.state import INVALID, OFF_PATH, Row, Sampler, read, write
from specfast.errors import ModelError
from specfast.models.decoder import Decoder
from specfast.results import Logprob
from specfast.runtime.kv_pool import BlockTable, KVPool
from specfast.runtime.model_runner import ModelRunner, SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.sampler import SamplerState
from specfast.runtime.tree import Draft
from specfast.settings import MAX_LOGPROBS

AuxHiddenStates = Mapping[int, Tensor]  # They are numbered as `Decoder.forward` says.


class SampledToken(NamedTuple):
    token: int
    from_draft: bool
    logprob: Logprob | None


def _not_numbers(position: int) -> ModelError:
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
        backend.host(partial(decoder.group.broadcast_sampled, batch.chosen))
    backend.commit(pool.cache, batch)


class Target:
    def __init__(self, decoder: Decoder, pool: KVPool) -> None:
        backend, batch, logits = decoder.backend, decoder.batch, decoder.logits
        self.decoder, self.pool = decoder, pool
        self.sampler = SamplerState(decoder.config.vocabulary, batch.max_batch, backend.device)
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

        self.aux_runner = ModelRunner(decoder, pool, ops)

    def verify(
        self,
        runner: ModelRunner,
        drafts: Sequence[tuple[RequestState, BlockTable, Draft]],
        prefills: Sequence[SequenceInput],
    ) -> list[Iterator[SampledToken]]:
        """Runs the drafts and the prefill chunks in one pass, and returns each draft's new tokens."""
        inputs, batch = [], self.decoder.batch
        for request, block_table, draft in drafts:
            inputs.append(SequenceInput.of(block_table, request.tokens, draft.rows(request.root)))
            if draft.tokens:
                write(batch.drafts[request.req_index], draft.tokens, start=1)
        if inputs or prefills:
            runner.run([*inputs, *prefills])
        if not inputs:
            return []
        results = [batch.chosen]
        if any(request.settings.logprobs is not None for request, *_ in drafts):
            self._logprobs()
            results += [self._top, self._values]
        tables = read(*(result[: inputs[-1].first + len(inputs[-1].outputs)] for result in results))
        found = []
        for (request, *_), each in zip(drafts, inputs, strict=True):
            chosen, *own = (table[each.first : each.first + len(each.outputs)] for table in tables)
            path = [node for node, token in enumerate(chosen) if token != OFF_PATH]
            each.block_table.num_computed += len(path) - 1
            found.append(self._sampled(each.outputs, path, chosen, own, request.settings.logprobs))
        return found

    def _sampled(
        self,
        rows: Sequence[Row],
        path: list[int],
        chosen: list[int],
        tables: list[Any],
        alternatives: int | None,
    ) -> Iterator[SampledToken]:
        """Yields the token after each accepted node. It is lazy, since NaN past the end is no error."""
        for node in path:
            if chosen[node] == INVALID:
                raise _not_numbers(rows[node].noise_position)
            logprob = None
            if alternatives is not None:
                top, (own, *others) = (table[node] for table in tables)
                count = min(alternatives, self.decoder.config.vocabulary)
                logprob = Logprob(chosen[node], own, dict(zip(top[:count], others, strict=False)))
            yield SampledToken(chosen[node], node != path[-1], logprob)

    def warm_up(self) -> None:
        for runner in filter(None, (self.runner, self.aux_runner)):
            runner.warm_up()
        self._logprobs()

    def score(self, tokens: list[int]) -> list[float]:
        scores: list[float] = []
        with closing(self.runner.teacher_force(tokens[:-1])) as passes:
            for start, stop in passes:
                write(self.decoder.batch.chosen, tokens[start + 1 : stop + 1])
                self._logprobs()
                scores += self._values[: stop - start, 0].tolist()
        for position, score in enumerate(scores, start=1):
            if math.isnan(score):
                raise _not_numbers(position)
        return scores
