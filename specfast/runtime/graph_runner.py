"""Captures a pass once for each bucket of rows, and replays it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

from specfast.backends.base import Backend


def paid_rows(buckets: Sequence[int], most: int) -> range:
    """Returns the row counts of the bucket that a pass of at most `most` rows runs in.

    With fewer live rows, the pass still costs as much as with the first of them.
    """
    index = min(bisect_left(buckets, most), len(buckets) - 1)
    return range(buckets[index - 1] + 1 if index else 1, buckets[index] + 1)


class GraphRunner:
    """Replays a pass in the smallest bucket that has room for its rows.

    Args:
        ops: Calls the ops of the pass, given a bucket.
        max_rows: No pass has more rows, so larger buckets are not captured.
        before_run: Is called with the bucket before each replay.
        after_run: Is called after each replay that has not failed.
    """

    def __init__(
        self,
        backend: Backend,
        ops: Callable[[int], None],
        max_rows: float = math.inf,
        before_run: Callable[[int], object] | None = None,
        after_run: Callable[[], object] | None = None,
    ) -> None:
        self._buckets = backend.buckets[: bisect_left(backend.buckets, max_rows) + 1]
        self._replays = {rows: backend.capture(partial(ops, rows)) for rows in self._buckets}
        self._queue = backend.queue
        self._before_run = before_run
        self._after_run = after_run

    def run(self, rows: int) -> None:
        bucket = self._buckets[bisect_left(self._buckets, rows)]
        self._queue.flush()
        if self._before_run:
            self._before_run(bucket)
        self._replays[bucket]()
        if self._after_run:
            self._after_run()

    def warm_up(self) -> None:
        for bucket in reversed(self._replays):  # The largest goes first, and the others reuse its scratch.
            self.run(bucket)
