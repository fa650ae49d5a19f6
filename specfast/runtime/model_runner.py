"""Builds a decoder's forward batches: the tokens that the cache lacks, and the rows that need logits."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from specfast.backends.state import Row
from specfast.models.decoder import Decoder
from specfast.runtime.graph_runner import GraphRunner
from specfast.runtime.kv_pool import BlockTable, KVPool
from specfast.runtime.tree import committed_rows


@dataclass
class SequenceInput:
    """Describes one request's part in a forward batch."""

    block_table: BlockTable
    tokens: Sequence[int]
    outputs: Sequence[Row]  # These are nodes of one tree, whose root is at `stop`. Prefill has none.
    req_index: int
    stop: int  # The cache is to hold the tokens before this position.
    first: int = 0  # The runner sets this to the index of the first output in the batch.

    @classmethod
    def of(cls, block_table: BlockTable, tokens: Sequence[int], outputs: Sequence[Row]) -> "SequenceInput":
        return cls(block_table, tokens, outputs, outputs[0].req_index, outputs[0].base)


def pass_inputs(decoder: Decoder, pool: KVPool) -> list[Tensor]:
    """Returns the tensors that another rank needs in order to run the same pass."""
    return [decoder.batch.table, decoder.batch.drafts, pool.cache.block_tables]


class ModelRunner:
    def __init__(self, decoder: Decoder, pool: KVPool, ops: Callable[[int], None]) -> None:
        """`ops` calls the decoder's forward pass for a bucket of rows, and the ops that use its logits."""
        self.decoder, self._batch, self._pool, group = decoder, decoder.batch, pool, decoder.group
        broadcast = partial(group.broadcast_inputs, pass_inputs(decoder, pool)) if group else None
        self._graphs = GraphRunner(decoder.backend, ops, before_run=broadcast)
        self.last_rows = 0  # The last run had this many rows. It is 0 if that run may have compiled.

    def run(self, inputs: Sequence[SequenceInput]) -> None:
        """Runs the inputs in as many passes as they need. The last pass has the outputs."""
        outputs: list[Row] = []
        others: list[Row] = []
        for each in inputs:
            table, last = each.block_table, each.outputs[-1] if each.outputs else None
            self._pool.match_prefix(table, each.tokens, each.stop)
            self._pool.reserve(table, last.base + last.node + 1 if last else each.stop, each.req_index)
            others += committed_rows(each.tokens, table.num_computed, each.stop, each.req_index)
            each.first = len(outputs)
            outputs += each.outputs
        assert len(outputs) <= self._batch.max_outputs, "more outputs than logits"
        self.last_rows, room, start = len(others) + len(outputs), self._batch.max_rows, 0
        while len(others) - start + len(outputs) > room:
            self.forward([], others[start : start + room])
            start = min(start + room, len(others))
        self.forward(outputs, others[start:])
        for each in inputs:
            each.block_table.num_computed = each.stop + bool(each.outputs)
            self._pool.cache_blocks(each.block_table, each.tokens)

    def forward(self, outputs: Sequence[Row], others: Sequence[Row]) -> None:
        """Runs one pass over rows whose pages have been reserved."""
        self._batch.write(outputs, others)
        if not self._graphs.run(len(outputs) + len(others)):
            self.last_rows = 0

    def teacher_force(self, tokens: Sequence[int], start: int = 0) -> Generator[tuple[int, int], None, None]:
        """Computes the logits of a given text from position `start` on.

        After each pass, it yields the range of the positions whose logits the decoder holds.
        """
        table, room = BlockTable(), self._batch.max_outputs
        try:
            for first in range(start, len(tokens), room):
                stop = min(first + room, len(tokens))
                self.run([SequenceInput.of(table, tokens, committed_rows(tokens, first, stop))])
                table.num_computed = stop
                yield first, stop
        finally:
            self._pool.release(table)

    def warm_up(self) -> None:
        """Runs every bucket with no live row."""
        self._batch.write([])
        self._graphs.warm_up()
