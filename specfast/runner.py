"""Feeds a sequence to a decoder: whatever its cache lacks, then the rows that want logits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from functools import partial

from torch import Tensor

from specfast.backends.base import Backend
from specfast.backends.state import Row
from specfast.cache import LANE, Holding, PagePool
from specfast.models.decoder import Decoder


def committed(tokens: Sequence[int], start: int, stop: int) -> list[Row]:
    return [Row(tokens[position], LANE, position, position) for position in range(start, stop)]


def pass_inputs(decoder: Decoder, pool: PagePool) -> list[Tensor]:
    """All that another rank has to know."""
    return [decoder.step.table, decoder.step.drafts, pool.cache.table]


class Passes:
    """A pass, captured for each bucket of rows."""

    def __init__(
        self,
        backend: Backend,
        ops: Callable[[int], None],
        most: float = math.inf,
        announce: Callable[[int], object] | None = None,
    ) -> None:
        """`ops` takes the bucket, as does `announce` before each run. No pass has more than `most` rows."""
        buckets = backend.buckets[: bisect_left(backend.buckets, most) + 1]
        self._replays = {rows: backend.capture(partial(ops, rows)) for rows in buckets}
        self._cold, self._announce = set(buckets), announce

    def run(self, rows: int) -> bool:
        """False on a bucket's first run, which may have had to compile and capture."""
        bucket = next(bucket for bucket in self._replays if bucket >= rows)
        if self._announce:
            self._announce(bucket)
        self._replays[bucket]()
        warm = bucket not in self._cold
        self._cold.discard(bucket)
        return warm

    def warm_up(self) -> None:
        for bucket in reversed(self._replays):  # the largest first: the others reuse its scratch
            self.run(bucket)


class Runner:
    def __init__(self, decoder: Decoder, pool: PagePool, ops: Callable[[int], None]) -> None:
        """`ops` is the decoder's forward pass for a bucket of rows, and what uses the logits."""
        announce = partial(decoder.group.announce, pass_inputs(decoder, pool)) if decoder.group else None
        self._step, self._pool, self._passes = (
            decoder.step,
            pool,
            Passes(decoder.backend, ops, announce=announce),
        )
        self.last_rows = 0  # that the last run fed, or 0 if it met a bucket for the first time

    def run(self, holding: Holding, tokens: Sequence[int], outputs: Sequence[Row]) -> None:
        """Afterwards the cache holds `tokens` up to and including the first output row's root."""
        base, room = outputs[0].base, len(self._step.rows)
        self._pool.reserve(holding, outputs[-1].base + outputs[-1].node + 1)
        self.last_rows = max(base - holding.length, 0) + len(outputs)
        while base - holding.length + len(outputs) > room:
            stop = min(base, holding.length + room)
            self._pass([], committed(tokens, holding.length, stop))
            holding.length = stop
        self._pass(outputs, committed(tokens, holding.length, base))
        holding.length = base + 1

    def sweep(self, tokens: Sequence[int], start: int = 0) -> Generator[tuple[int, int], None, None]:
        """Feeds a whole text. After each pass, gives the range of the tokens from `start` on whose
        logits the decoder holds."""
        holding, room = Holding(), len(self._step.chosen)
        try:
            for first in range(start, len(tokens), room):
                stop = min(first + room, len(tokens))
                self.run(holding, tokens, committed(tokens, first, stop))
                holding.length = stop
                yield first, stop
        finally:
            self._pool.release(holding)

    def warm_up(self) -> None:
        """Runs every bucket with no live row."""
        self._step.write([])
        self._passes.warm_up()

    def _pass(self, outputs: Sequence[Row], others: Sequence[Row]) -> None:
        self._step.write(outputs, others)
        if not self._passes.run(len(outputs) + len(others)):
            self.last_rows = 0
