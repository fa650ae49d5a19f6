"""Joins a matmul and the op that follows it into one launch, within a pass."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from torch import Tensor

from specfast.backends.base import Activation, Norm, Weight
from specfast.backends.state import ForwardBatch, KVCache
from specfast.kernels import add_norm, fused, rope_store, tiles
from specfast.kernels.common import Scratch
from specfast.kernels.linear import Linear
from specfast.kernels.reorder import reordered

P = ParamSpec("P")


class Fusion:
    """Holds each matmul of a pass back until the next op is known. Outside a pass, it is launched at once."""

    def __init__(self, scratch: Scratch, most_rows: int) -> None:
        self._scratch = scratch
        self._most_rows = most_rows
        self._in_pass = False
        self._held: Linear | None = None

    def run(self, ops: Callable[[], None]) -> None:
        self._in_pass = True
        try:
            ops()
            self.flush()
        finally:
            self._in_pass = False
            self._held = None

    def flush(self) -> None:
        """Launches the matmul that is held back, alone."""
        if self._held:
            self._held.run(self._scratch)
        self._held = None

    def apart(self, op: Callable[P, None]) -> Callable[P, None]:
        """Returns an op that joins no matmul, and so is launched after the one that is held back."""

        @wraps(op)
        def flush_and_run(*arguments: P.args, **more: P.kwargs) -> None:
            self.flush()
            op(*arguments, **more)

        return flush_and_run

    def linear(
        self, x: Tensor, weight: Weight, out: Tensor, count: Tensor, activation: Activation = "none"
    ) -> None:
        for first, piece in weight.pieces():
            self.flush()
            inputs = (
                x if piece.order is None else reordered(self._scratch, x, piece.order, count, self._most_rows)
            )
            self._held = Linear(inputs, piece, out, first, count, activation)
        # A joined op needs whole rows from one launch.
        if not self._in_pass or weight.channels != out.shape[1]:
            self.flush()

    def add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        norm: Norm | None,
        out: Tensor,
        count: Tensor,
        scale: Tensor | None = None,
    ) -> None:
        held = self._held
        most_rows = min(tiles.FUSED_ROWS["add_norm"], fused.MOST_NORM_ROWS)
        small = len(out) <= most_rows and out.shape[1] <= fused.MOST_NORM_WIDTH
        # It is done once the whole matmul is, so it may read and write any tensors of that shape.
        if small and held and held.count is count and held.out.shape == out.shape:
            self._held = None
            fused.linear_add_norm(
                self._scratch, held, *add_norm.arguments_of(residual, delta, norm, out, scale)
            )
        else:
            self.flush()
            add_norm.add_norm(residual, delta, norm, out, count, scale)

    def rope_store(
        self,
        qkv: Tensor,
        rope: Tensor | None,
        cache: KVCache,
        layer: int,
        batch: ForwardBatch,
        norm: Norm | None = None,
        query_scales: Tensor | None = None,
        queries_only: bool = False,
    ) -> None:
        call = qkv, rope, cache, layer, batch, norm, query_scales, queries_only
        held = self._held
        small = len(qkv) <= tiles.FUSED_ROWS["rope_store"]
        if small and held and held.count is batch.count and held.out is qkv:
            self._held = None
            fused.linear_rope_store(self._scratch, self._most_rows, held, *rope_store.arguments_of(*call))
        else:
            self.flush()
            rope_store.rope_store(*call)
