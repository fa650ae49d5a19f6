"""Feeds a sequence to a decoder: whatever its cache lacks, then the rows that want logits."""

from collections.abc import Callable, Sequence

from specfast.backends.state import Row
from specfast.cache import LANE, Holding, PagePool
from specfast.models.decoder import Decoder


def committed(tokens: Sequence[int], start: int, stop: int) -> list[Row]:
    return [Row(tokens[position], LANE, position, position) for position in range(start, stop)]


class Runner:
    def __init__(self, decoder: Decoder, pool: PagePool, then: Callable[[], None]) -> None:
        """`then` calls the ops that use the logits. They are captured with the forward pass."""

        def ops() -> None:
            decoder.forward(pool.cache)
            then()

        self._step, self._pool = decoder.step, pool
        self._replay = decoder.backend.capture(ops)

    def run(self, holding: Holding, tokens: Sequence[int], outputs: Sequence[Row]) -> None:
        """Afterwards the cache holds `tokens` up to and including the first output row's root."""
        base, room = outputs[0].base, len(self._step.rows)
        self._pool.reserve(holding, outputs[-1].base + outputs[-1].node + 1)
        while base - holding.length + len(outputs) > room:
            stop = min(base, holding.length + room)
            self._step.write([], committed(tokens, holding.length, stop))
            self._replay()
            holding.length = stop
        self._step.write(outputs, committed(tokens, holding.length, base))
        self._replay()
        holding.length = base + 1
