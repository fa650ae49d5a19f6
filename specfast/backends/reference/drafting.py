"""The reference back end's ops that only trained drafters need."""

import math
from collections.abc import Iterator

from torch import Tensor

from specfast.backends.state import OFF_PATH, PAGE, ForwardBatch, HiddenCache, Row


def _entry(cache: HiddenCache, row: Row, index: int) -> Tensor:
    return cache.states[int(cache.block_tables[row.req_index, index // PAGE]) * PAGE + index % PAGE]


def _sources(starts: Tensor | None, batch: ForwardBatch) -> Iterator[tuple[int, int]]:
    """Yields each output row's index, and that of its logits."""
    for r, row in enumerate(batch.read()[: int(batch.outputs)]):
        yield r, r if starts is None else int(starts[row.req_index]) + row.position - row.base


class DraftingOps:
    def store_hidden(self, x: Tensor, cache: HiddenCache, batch: ForwardBatch, drafted: bool) -> None:
        outputs = int(batch.outputs)
        for r, row in enumerate(batch.read()):
            if drafted and r < outputs:
                _entry(cache, row, row.base + 1 + row.node).copy_(x[r])
            elif not drafted and (r >= outputs or batch.chosen[r] != OFF_PATH):
                _entry(cache, row, row.position).copy_(x[r])

    def load_hidden(self, cache: HiddenCache, batch: ForwardBatch, out: Tensor) -> None:
        for r, row in enumerate(batch.read()):
            out[r] = _entry(cache, row, row.base + (row.ancestors ^ 1 << row.node).bit_length())

    def convolve(
        self,
        x: Tensor,
        static: Tensor,
        dynamic: Tensor,
        side: int,
        previous: Tensor,
        out: Tensor,
        count: Tensor,
    ) -> None:
        _, taps, channels = static.shape
        for r in range(int(count)):
            by_group = dynamic[r].view(2, taps, -1)[side]
            kernel = static[side] + by_group.repeat_interleave(channels // by_group.shape[1], 1)
            total = 0
            source = r
            for tap in kernel:
                if source >= 0:
                    total = total + tap * x[source]
                    source = int(previous[source])
            out[r] = total

    def gather_logits(
        self,
        logits: Tensor,
        starts: Tensor | None,
        bias: Tensor | None,
        columns: Tensor | None,
        batch: ForwardBatch,
        out: Tensor,
    ) -> None:
        for r, source in _sources(starts, batch):
            biased = logits[source] if bias is None else logits[source] + bias[r]
            out[r] = biased if columns is None else biased[columns].masked_fill(columns < 0, -math.inf)

    def rescore(
        self,
        logits: Tensor,
        gates: Tensor,
        starts: Tensor,
        predecessor: Tensor,
        successors: Tensor,
        top_k: int,
        batch: ForwardBatch,
        out: Tensor,
    ) -> None:
        for r, source in _sources(starts, batch):
            best, tokens = (each[:top_k] for each in logits[source].sort(descending=True, stable=True))
            out[r] = -math.inf
            out[r, tokens] = best + successors[tokens].float() @ (
                predecessor[r].float() * gates[source].float()
            )
