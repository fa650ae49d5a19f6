"""Builds a decoder's forward batches: the tokens that the cache lacks, and the rows that need logits."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from specfast.backends.state import ForwardBatch, Row, table_of
from specfast.models.decoder import Decoder
from specfast.runtime.block_table import BlockTable
from specfast.runtime.graph_runner import GraphRunner
from specfast.runtime.kv_pool import KVPool
from specfast.runtime.tree import committed_rows


@dataclass(slots=True)
class SequenceInput:
    """Describes one request's part in a forward batch."""

    block_table: BlockTable
    tokens: Sequence[int]
    outputs: Sequence[Row]  # These are nodes of one tree, whose root is at `stop`. Prefill has none.
    req_index: int
    stop: int  # The cache is to hold the tokens before this position.
    room: int = 0  # The device may add this many nodes behind the outputs.
    first: int = 0  # The runner sets this to the index of the first output in the batch.

    @classmethod
    def of(
        cls, block_table: BlockTable, tokens: Sequence[int], outputs: Sequence[Row], room: int = 0
    ) -> "SequenceInput":
        return cls(block_table, tokens, outputs, outputs[0].req_index, outputs[0].base, room)


def pass_inputs(decoder: Decoder, pool: KVPool) -> list[Tensor]:
    """Returns the tensors that another rank needs in order to run the same pass."""
    side_tables = [side_pool.device_table for side_pool in pool.side_pools]
    return [decoder.batch.table, decoder.batch.drafts, pool.cache.block_tables, *side_tables]


class ModelRunner:
    def __init__(self, decoder: Decoder, pool: KVPool, ops: Callable[[int], None], number: int = 0) -> None:
        """`ops` calls the decoder's forward pass for a bucket of rows, and the ops that use its logits.

        `number` tells the runners of one decoder apart, for the other ranks.
        """
        self.decoder = decoder
        self._pool = pool
        group = decoder.group
        broadcast = partial(group.broadcast_inputs, pass_inputs(decoder, pool), number) if group else None
        self._graphs = GraphRunner(
            decoder.backend, ops, before_run=broadcast, after_run=group.end_pass if group else None
        )

    def run(self, inputs: Sequence[SequenceInput]) -> int:
        """Runs the inputs in as many passes as they need. The last pass has the outputs.

        Returns the rows of all passes.
        """
        total = sum(
            sequence.stop + len(sequence.outputs) - sequence.block_table.num_computed for sequence in inputs
        )
        self.replay(self.stage(inputs, self.decoder.batch))
        self.mark_computed(inputs)
        return total

    def stage(self, inputs: Sequence[SequenceInput], batch: ForwardBatch, added: int = 0) -> int:
        """Uploads the last pass's rows to `batch`, and returns their number.

        The op `grow` may add `added` rows to that pass. Prefill rows for which this leaves no room run
        at once, in passes of their own.
        """
        if group := self.decoder.group:
            group.live_slots = 1 + max(sequence.req_index for sequence in inputs)
        outputs: list[Row] = []
        others: list[Row] = []
        for sequence in inputs:
            entries = sequence.stop
            if sequence.block_table.num_computed < sequence.stop:
                self._pool.match_prefix(sequence.block_table, sequence.tokens, sequence.stop)
                others += committed_rows(
                    sequence.tokens, sequence.block_table.num_computed, sequence.stop, sequence.req_index
                )
            if sequence.outputs:
                entries = sequence.outputs[-1].base + sequence.outputs[-1].node + 1
            self._pool.reserve(sequence.block_table, entries + sequence.room, sequence.req_index)
            sequence.first = len(outputs)
            outputs += sequence.outputs
        assert len(outputs) + added <= batch.max_outputs, "more outputs than logits"
        while len(outputs) + added + len(others) > batch.max_rows:
            self._prepare(inputs, others[: batch.max_rows])
            self.replay(self.upload(self.decoder.batch, [], others[: batch.max_rows]))
            del others[: batch.max_rows]
        self._prepare(inputs, others, outputs)
        return self.upload(batch, outputs, others)

    def _prepare(
        self, inputs: Sequence[SequenceInput], others: Sequence[Row], outputs: Sequence[Row] = ()
    ) -> None:
        """Tells the side pools which positions of each request the next pass has."""
        if not self._pool.side_pools:
            return
        spans: dict[int, range] = {}
        for row in (*others, *outputs):
            start = spans[row.req_index].start if row.req_index in spans else row.base
            spans[row.req_index] = range(start, row.base + row.node + 1)
        for sequence in inputs:
            if rows := spans.get(sequence.req_index):
                self._pool.prepare(
                    sequence.block_table, sequence.req_index, rows, sequence.room, len(sequence.tokens)
                )

    def upload(self, batch: ForwardBatch, outputs: Sequence[Row], others: Sequence[Row]) -> int:
        self.decoder.backend.queue.upload(batch.table, table_of(outputs, others))
        return len(outputs) + len(others)

    def replay(self, rows: int) -> None:
        """Runs a pass over the batch's at most `rows` rows."""
        self._graphs.run(rows)

    def expand(self, rows: int) -> None:
        """Runs a drafter's later pass, over the at most `rows` nodes that the op `grow` has laid out."""
        self.replay(rows)

    def mark_computed(self, inputs: Sequence[SequenceInput]) -> None:
        for sequence in inputs:
            sequence.block_table.num_computed = sequence.stop + 1 if sequence.outputs else sequence.stop
            self._pool.cache_blocks(sequence.block_table, sequence.tokens)

    def run_committed(
        self, table: BlockTable, tokens: Sequence[int], positions: range, req_index: int = 0
    ) -> None:
        """Computes the logits of these positions of a given text."""
        rows = committed_rows(tokens, positions.start, positions.stop, req_index)
        self.run([SequenceInput.of(table, tokens, rows)])
        table.num_computed = positions.stop
        self._pool.cache_blocks(table, tokens)

    def teacher_force(self, tokens: Sequence[int], start: int = 0) -> Generator[tuple[int, int], None, None]:
        """Computes the logits of a given text from position `start` on.

        After each pass, it yields the range of the positions whose logits the decoder holds.
        """
        table = BlockTable()
        room = self.decoder.batch.max_outputs
        try:
            for first in range(start, len(tokens), room):
                stop = min(first + room, len(tokens))
                self.run_committed(table, tokens, range(first, stop))
                yield first, stop
        finally:
            self._pool.release(table)

    def warm_up(self) -> None:
        """Runs every bucket with no live row."""
        self.upload(self.decoder.batch, [], [])
        self._graphs.warm_up()
