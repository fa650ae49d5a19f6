"""Feeds a sequence to a decoder: whatever its cache lacks, then the rows that want logits."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from specfast.backends.state import Row
from specfast.cache import LANE, Holding, PagePool
from specfast.models.decoder import Decoder


def committed(tokens: Sequence[int], start: int, stop: int) -> list[Row]:
    return [Row(tokens[position], LANE, position, position) for position in range(start, stop)]


class Runner:
    def __init__(self, decoder: Decoder, pool: PagePool, then: Callable[[Tensor], None]) -> None:
        """`then` calls the ops that use the logits. They are captured with the forward pass."""

        def ops(rows: int) -> None:
            then(decoder.forward(pool.cache, rows))

        self._step, self._pool = decoder.step, pool
        self._replays = {
            rows: decoder.backend.capture(partial(ops, rows)) for rows in decoder.backend.buckets
        }

    def run(self, holding: Holding, tokens: Sequence[int], outputs: Sequence[Row]) -> None:
        """Afterwards the cache holds `tokens` up to and including the first output row's root."""
        base, room = outputs[0].base, len(self._step.rows)
        self._pool.reserve(holding, outputs[-1].base + outputs[-1].node + 1)
        while base - holding.length + len(outputs) > room:
            stop = min(base, holding.length + room)
            self._pass([], committed(tokens, holding.length, stop))
            holding.length = stop
        self._pass(outputs, committed(tokens, holding.length, base))
        holding.length = base + 1

    def warm_up(self) -> None:
        """Runs every bucket with no live row."""
        self._step.write([])
        for replay in reversed(self._replays.values()):  # the largest first: the others reuse its scratch
            replay()

    def _pass(self, outputs: Sequence[Row], others: Sequence[Row]) -> None:
        self._step.write(outputs, others)
        next(replay for rows, replay in self._replays.items() if rows >= len(outputs) + len(others))()
