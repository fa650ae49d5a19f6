"""Feeds sequences to a decoder: whatever their caches lack, then the rows that want logits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from specfast.backends.base import Backend
from specfast.backends.state import Row
from specfast.cache import Holding, PagePool
from specfast.models.decoder import Decoder


def committed(tokens: Sequence[int], start: int, stop: int, lane: int = 0) -> list[Row]:
    return [Row(tokens[position], lane, position, position) for position in range(start, stop)]


@dataclass
class Feed:
    """One sequence's part in a pass."""

    holding: Holding
    tokens: Sequence[int]
    outputs: Sequence[Row]  # of one tree, whose root is at `stop`; or none
    lane: int
    stop: int  # the cache is to hold the tokens up to here
    first: int = 0  # afterwards, where its outputs start among those of the pass

    @classmethod
    def of(cls, holding: Holding, tokens: Sequence[int], outputs: Sequence[Row]) -> "Feed":
        return cls(holding, tokens, outputs, outputs[0].lane, outputs[0].base)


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

    def feed(self, feeds: Sequence[Feed]) -> None:
        """In as many passes as it takes. The last one has the outputs."""
        outputs: list[Row] = []
        others: list[Row] = []
        for feed in feeds:
            holding, last = feed.holding, feed.outputs[-1] if feed.outputs else None
            self._pool.adopt(holding, feed.tokens, feed.stop)
            self._pool.reserve(holding, last.base + last.node + 1 if last else feed.stop, feed.lane)
            others += committed(feed.tokens, holding.length, feed.stop, feed.lane)
            feed.first = len(outputs)
            outputs += feed.outputs
        assert len(outputs) <= len(self._step.chosen), "more outputs than logits"
        self.last_rows, room, start = len(others) + len(outputs), len(self._step.rows), 0
        while len(others) - start + len(outputs) > room:
            self._pass([], others[start : start + room])
            start = min(start + room, len(others))
        self._pass(outputs, others[start:])
        for feed in feeds:
            feed.holding.length = feed.stop + bool(feed.outputs)
            self._pool.publish(feed.holding, feed.tokens)

    def run(self, holding: Holding, tokens: Sequence[int], outputs: Sequence[Row]) -> None:
        self.feed([Feed.of(holding, tokens, outputs)])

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
