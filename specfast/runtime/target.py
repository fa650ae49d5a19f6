"""Runs the model whose text the user gets: it verifies drafts and scores text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specfast.backends.state import OFF_PATH, ForwardBatch, Row, Sampler
from specfast.backends.trees import TREE, DraftTrees
from specfast.errors import ModelError
from specfast.models.decoder import Decoder
from specfast.models.layers.moe import MoeConfig
from specfast.results import Logprob
from specfast.runtime.block_table import BlockTable
from specfast.runtime.kv_pool import KVPool
from specfast.runtime.model_runner import ModelRunner
from specfast.runtime.request_state import RequestState
from specfast.runtime.sampler import SamplerState
from specfast.settings import MAX_LOGPROBS

AuxHiddenStates = Mapping[int, Tensor]  # They are numbered as `Decoder.forward` says.

_TOKEN = Row._fields.index("token")


class TargetConfig(NamedTuple):
    """What the launcher and the planner need to know of the target's passes."""

    max_outputs: int  # The most rows of a pass that get logits.
    buckets: Sequence[int]  # A pass is captured for each of these row counts.
    cheap_rows: int  # About this many rows cost little more than one.
    bytes_per_pass: int  # The weights that a pass of one row reads.


class Verified(NamedTuple):
    """The outcome of a round for one request."""

    tokens: list[int]  # All but the last were drafted. The last is INVALID if its logits were not numbers.
    logprobs: Sequence[Logprob]  # It is empty unless the request asks for them.
    drafted: int
    # For each token, the index of the drafter's top-k list for it, or -1. It is empty if there was no tree.
    rankings: Sequence[int]


class Outcome(NamedTuple):
    requests: list[Verified]
    trees: np.ndarray | None  # If the round drafted, each request has a TREE.


def not_numbers(position: int) -> ModelError:
    return ModelError(
        f"the model's logits for position {position} are NaN or infinite: either its values overflow float16,"
        " which dtype='float32' cures, or its weights are damaged"
    )


def verification_ops(
    decoder: Decoder, pool: KVPool, sampler: Sampler | None, rows: int, aux: AuxHiddenStates | None = None
) -> None:
    """Runs the forward pass, samples, and commits the accepted paths. Only rank 0 has a sampler."""
    logits = decoder.forward(pool.cache, rows, aux)
    if sampler:
        decoder.backend.accept(logits, decoder.batch, sampler)
    if decoder.group:
        decoder.backend.collective(partial(decoder.group.broadcast, decoder.batch.chosen))
    if rows > 1:  # A single row is a root, which is already in its place.
        decoder.commit(pool.cache)


class Target:
    def __init__(self, decoder: Decoder, pool: KVPool) -> None:
        self.decoder = decoder
        self.pool = pool
        self.backend = backend = decoder.backend
        self.batch = batch = decoder.batch
        self.config = TargetConfig(
            max_outputs=batch.max_outputs,
            buckets=backend.buckets,
            # With experts, each further row reads further weights.
            cheap_rows=2 if decoder.config.of_kind(MoeConfig) else backend.cheap_rows,
            bytes_per_pass=decoder.weights.bytes_per_pass,
        )
        self.sampler = SamplerState(decoder.config.vocabulary, batch.max_batch, backend.queue)
        self.trees = DraftTrees(batch)
        self.runner = ModelRunner(decoder, pool, partial(verification_ops, decoder, pool, self.sampler))
        self.aux_runner: ModelRunner | None = None  # Its passes also keep the auxiliary hidden states.
        self._feeds = torch.zeros(2 * batch.max_batch, dtype=torch.int64, device=backend.device)
        self._top = torch.zeros(batch.max_outputs, MAX_LOGPROBS, dtype=torch.int64, device=backend.device)
        self._values = decoder.logits.new_zeros(batch.max_outputs, 1 + MAX_LOGPROBS)
        self._logprobs = backend.capture(
            partial(backend.logprobs, decoder.logits, batch, self._top, self._values)
        )

    def keep_aux_hidden_states(
        self, numbers: Iterable[int], reader: Callable[[AuxHiddenStates], None]
    ) -> None:
        """Makes the passes of speculating requests keep these hidden states, for all their rows.

        `reader` gets them at the end of the pass and is captured with it, so it may only call the
        back end's ops.
        """
        # The closure holds these and not the target, which would then be in a reference cycle.
        verify = partial(verification_ops, self.decoder, self.pool, self.sampler)
        buffers = {number: torch.empty_like(self.decoder.hidden) for number in numbers}

        def ops(rows: int) -> None:
            aux = {number: buffer[:rows] for number, buffer in buffers.items()}
            verify(rows, aux)
            reader(aux)

        self.aux_runner = ModelRunner(self.decoder, self.pool, ops, number=1)

    def propose(self, logits: Tensor, batch: ForwardBatch, target_ids: Tensor | None = None) -> None:
        """Ends a drafter's pass: the op `propose` leaves the candidates where `grow` looks for them."""
        self.backend.propose(logits, batch, self.sampler, self.trees.tokens, self.trees.scores, target_ids)

    def feed_tokens(self, sources: Mapping[int, int]) -> None:
        """Copies sampled tokens into the staged batch, without the host.

        `sources` maps a row of that batch to the output row of the last pass that has its token.
        """
        self.backend.queue.upload(self._feeds, [*sources, *sources.values()])
        self.backend.queue.flush()
        rows, last_rows = self._feeds[: 2 * len(sources)].chunk(2)
        # INVALID is no index into the embedding. Its request fails, so that any token will do.
        self.batch.rows[:, _TOKEN].scatter_(0, rows, self.batch.chosen.gather(0, last_rows).clamp_(min=0))

    def collector(self, requests: Sequence[RequestState], rows: int, drafted: bool) -> Callable[[], Outcome]:
        """Starts to download what the pass that was just launched has sampled, in at most `rows` output rows.

        The function that it returns waits for that.
        """
        wanted = [self.batch.chosen[:rows], *([self.trees.state[: len(requests)]] if drafted else ())]
        if any(request.settings.logprobs is not None for request in requests):
            self._logprobs()
            wanted += self._top[:rows], self._values[:rows]
        arrays = self.backend.queue.download(*wanted)
        return lambda: self._outcome(requests, drafted, *arrays())

    def _outcome(self, requests: Sequence[RequestState], drafted: bool, *arrays: np.ndarray) -> Outcome:
        chosen = arrays[0].tolist()
        trees = arrays[1].view(TREE)[:, 0] if drafted else None
        sizes = [0] * len(requests) if trees is None else trees["selected"].tolist()
        rankings = None if trees is None else trees["rankings"]
        results = []
        first = 0
        for index, (request, size) in enumerate(zip(requests, sizes, strict=True)):
            path = [row for row in range(first, first + size + 1) if row == first or chosen[row] != OFF_PATH]
            logprobs = []
            if request.settings.logprobs is not None:
                tops, values = arrays[-2:]
                logprobs = [self._logprob(request, chosen[row], tops[row], values[row]) for row in path]
            on_path = [] if rankings is None else [rankings.item(index, row - first) for row in path]
            results.append(Verified([chosen[row] for row in path], logprobs, size, on_path))
            first += size + 1
        return Outcome(results, trees)

    def warm_up(self) -> None:
        for runner in filter(None, (self.runner, self.aux_runner)):
            runner.warm_up()
        if not self._feeds.is_meta:  # In a dry run, its arithmetic would take a second to import dynamo.
            self.feed_tokens({0: 0})
        self._logprobs()

    def score(self, request: RequestState, table: BlockTable, positions: range) -> list[Logprob]:
        """Runs a pass over these positions of a prompt. Returns the log-probability of each next token."""
        queue = self.backend.queue
        self.sampler.prepare(request, rejection=False)
        self.sampler.set_masks({})
        self.runner.run_committed(table, request.tokens, positions, request.req_index)
        following = request.tokens[positions.start + 1 : positions.stop + 1]
        queue.upload(self.batch.chosen, following)
        queue.flush()
        self._logprobs()
        tops, values = queue.download(self._top[: len(following)], self._values[: len(following)])()
        return [self._logprob(request, *row) for row in zip(following, tops, values, strict=True)]

    def _logprob(self, request: RequestState, token: int, top: np.ndarray, values: np.ndarray) -> Logprob:
        """Reads one row of the op `logprobs`, whose values start with that of the token itself."""
        count = min(request.settings.logprobs or 0, self.decoder.config.vocabulary)
        logprob, *alternatives = values.tolist()
        return Logprob(token, logprob, dict(zip(top[:count].tolist(), alternatives, strict=False)))
