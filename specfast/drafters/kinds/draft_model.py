"""Drafts with a smaller language model."""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

from torch import Tensor

from specfast.backends.state import NODES
from specfast.drafters.acceptance_head import AcceptanceHead, HeadRunner
from specfast.drafters.base import Proposer, Speculator
from specfast.drafters.recurrent import RecurrentRunner
from specfast.models.decoder import Decoder
from specfast.runtime.block_table import BlockTable
from specfast.runtime.kv_pool import KVPool
from specfast.runtime.model_runner import ModelRunner, SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import Target
from specfast.runtime.tree import root_row
from specfast.utils.sequences import common_start

_SINK = 4  # The draft model always sees this many first tokens, which are its attention sink.


class DraftModel(Speculator):
    samples = True

    def __init__(
        self, decoder: Decoder, pool: KVPool, target: Target, target_ids: Tensor | None = None
    ) -> None:
        """`target_ids` are those of the op `propose`, for a model with a tokenizer of its own."""
        self.decoder = decoder
        self.pool = pool
        self.heads = HeadRunner(decoder)
        self.bytes_per_pass = decoder.weights.bytes_per_pass
        self.trees = target.trees

        def ops(decoder: Decoder, rows: int) -> None:
            target.propose(decoder.forward(pool.cache, rows), decoder.batch, target_ids)

        if decoder.config.is_recurrent:
            self.runner = RecurrentRunner(decoder, pool, ops)
        else:
            self.runner = ModelRunner(decoder, pool, partial(ops, decoder))
        self.draft_model = self.runner

    def proposer(self, request: RequestState, block_table: BlockTable) -> "DraftModelProposer":
        return DraftModelProposer(request, self, block_table)

    def warm_up(self) -> None:
        super().warm_up()
        if self.draft_model:
            self.heads.warm_up()


class AutoregressiveProposer(Proposer):
    """Serves a drafter that keeps the request's text in a pool of its own, and reads a node in each row."""

    first_pass_rows = 2

    def __init__(self, request: RequestState, pool: KVPool, salt: bytes) -> None:
        super().__init__(request)
        self._pool = pool
        self._block_table = BlockTable(salt)
        self._seen: list[int] = []  # The part of the text that the drafter gets.

    def _reserve(self) -> bool:
        """Takes the pages for its text and a tree. Without room, it leaves its own to the other requests."""
        if self._pool.try_reserve(self._block_table, len(self._seen) + NODES, self.request.req_index):
            return True
        self.release()
        return False

    def first_pass(self, depth: int, nodes: int) -> SequenceInput:
        root = root_row(self._seen[-1], len(self._seen) - 1, len(self.request.tokens), self.request.req_index)
        return SequenceInput.of(self._block_table, self._seen, [root], nodes)

    def release(self) -> None:
        self._pool.release(self._block_table)


class DraftModelProposer(AutoregressiveProposer):
    """Keeps the draft model's own view of the text, which has gaps where it could not afford to read."""

    def __init__(self, request: RequestState, model: DraftModel, targets_table: BlockTable) -> None:
        super().__init__(request, model.pool, request.scope.pages)
        self._block_table.in_tool_loop = targets_table.in_tool_loop
        self._recurrent = model.runner if isinstance(model.runner, RecurrentRunner) else None
        self._model = model
        self._context = model.decoder.context
        self._text = request.tokens  # The whole text, in the draft model's tokens.
        self._synced = 0  # The length of the text at the last `sync`.
        self._all_accepted = 1.0  # A head's probability that all of this round's chain so far is accepted.

    def sync(self) -> None:
        self._seen += self._text[self._synced :]
        self._synced = len(self._text)
        self._pool.match_prefix(self._block_table, self._seen, min(len(self._seen), self._context) - 1)

    @property
    def pending_rows(self) -> int:
        return len(self._seen) - self._block_table.num_computed

    def prefill_chunk(self, rows: int) -> SequenceInput | None:
        if self.pending_rows <= rows or len(self._seen) > self._context or not self._reserve():
            return None
        table = self._block_table
        return SequenceInput(table, self._seen, [], self.request.req_index, table.num_computed + rows)

    def begin(self, depth: int, rows: float = math.inf) -> int:
        self._all_accepted = 1.0
        # Once `rows` would give it twice the context that it has, it reads the text again.
        if 2 * len(self._seen) <= min(len(self._text), rows) and len(self._text) < self._context:
            self._restart(list(self._text))
        # It skips the oldest unread tokens that `rows` has no room for, except for the attention sink.
        if self.pending_rows > rows:
            kept = max(self._block_table.num_computed, min(_SINK, int(rows) - 1))
            del self._seen[kept : kept + self.pending_rows - int(rows)]
        # At the end of its own context, it goes on from the latest half.
        if len(self._seen) + depth - 1 > self._context:
            depth = min(depth, max(self._context // 2, 1))
        if len(self._seen) + depth - 1 > self._context:
            self._restart(self._seen[-((self._context + 1) // 2) :])
        # A state cannot read its last token again, and a root at position 0 would reset it in each pass.
        if self._recurrent and (not self.pending_rows or len(self._seen) == 1):
            return 0
        return depth if self._reserve() else 0

    def _restart(self, text: list[int]) -> None:
        self.release()
        self._seen = text
        self.sync()

    def ends_chain(self, row: int, drafted: int) -> bool:
        """Applies SpecDec++'s rule. A token is judged by the pass that reads it, so the last never is."""
        model = self._model
        head = cast(AcceptanceHead, self.request.settings.speculate)
        wait = model.decoder.backend.queue.download(model.trees.tokens[row, :1], model.heads.run(head, row))
        (token,), (no, yes) = (array.tolist() for array in wait())
        risky = False
        if drafted > 1:
            self._all_accepted *= (1 + math.tanh((yes - no) / 2)) / 2
            risky = no > yes if head.stop_threshold is None else 1 - self._all_accepted > head.stop_threshold
        return token in self.request.end_tokens or (risky and drafted >= head.bound[0])

    def advance(self, top_ks: Sequence[int]) -> None:
        """Keeps the cache entries of the accepted nodes that already lie at their positions."""
        self._keep_nodes(common_start(top_ks[1:], range(1, NODES)))

    def _keep_nodes(self, count: int) -> None:
        if self._recurrent and count:
            self._recurrent.accept(self._block_table, self.request.req_index, count)
        self._block_table.num_computed += count

    def release(self) -> None:
        if self._recurrent:
            self._recurrent.forget(self._block_table)
        super().release()
