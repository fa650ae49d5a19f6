"""The seam between the engine and its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from specfast.backends.state import Cache, Sampler, Step

Format = Literal["float32", "float16", "bfloat16", "int8", "int4", "table4"]
Activation = Literal["none", "silu", "gelu", "relu"]  # GELU in its tanh form
FLOATS: dict[Format, torch.dtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
FORMATS = {dtype: name for name, dtype in FLOATS.items()}

TABLE_GROUP = 64  # columns that share a scale in table4

Weight = Any  # whatever the back end's `pack` returns


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or with a bias a layer norm. The tensors are float32."""

    gain: Tensor
    eps: float
    bias: Tensor | None = None


class Source(Protocol):
    """A matrix, [channels, columns], that can be read a few rows at a time. A tensor is one."""

    @property
    def shape(self) -> Sequence[int]: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


class Coded(Source, Protocol):
    """The source of a table4 weight, which came quantised: a weight is table[code] * scale."""

    @property
    def table(self) -> Tensor:
        """float32 [16]."""

    def codes(self, rows: slice, /) -> tuple[Tensor, Tensor]:
        """Bytes of two codes, the earlier column's high, and a float32 scale for each TABLE_GROUP."""


class Backend(Protocol):
    """Ops write into buffers that the caller owns and return nothing to the host.

    `count` is a one-element tensor that holds the number of live rows. Whatever changes between
    steps must be in a tensor: a capture freezes every other argument.
    """

    name: str
    device: torch.device
    dtype: torch.dtype  # of activations; logits are always float32
    buckets: Sequence[int]  # ascending; a pass is captured for each, and runs in the first with room
    max_head_dim: int
    cheap_rows: int  # about how many rows cost little more than one: the planner's first guess

    def weight_bytes(self, channels: int, columns: int, format: Format) -> int:
        """The memory that `pack` takes for such a matrix."""

    def cache_bytes(self, head_dim: int) -> int:
        """The memory that one token's key and value take in one head of one layer."""

    def pack(
        self,
        parts: Sequence[Source],
        format: Format,
        bias: Tensor | None = None,
        importance: Tensor | None = None,
    ) -> Weight:
        """Lays a matrix out for `linear` and `embed`. Two parts, gate and up, make a gated weight.

        The bias is [parts, channels]. `importance` weighs each column's rounding error in int4.
        For table4 the parts are `Coded`, with one table.
        """

    def new_cache(self, layers: int, heads: int, head_dim: int, pages: int, table: Tensor) -> Cache:
        """Allocates a pool. Its pages may hold anything."""

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that runs the ops that `ops` calls."""

    def host(self, work: Callable[[], None]) -> None:
        """An op in Python, such as an exchange with other ranks. It splits a capture."""

    def embed(self, weight: Weight, step: Step, out: Tensor, by_position: bool = False) -> None:
        """Looks up each row's token, or its position. One that the weight lacks gives zeros."""

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, norm: Norm | None, out: Tensor, count: Tensor
    ) -> None:
        """residual += delta; out = its norm, or without one a copy. `out` may be the residual.

        Several deltas, stacked, are added in their order.
        """

    def linear(
        self, x: Tensor, weight: Weight, out: Tensor, count: Tensor, activation: Activation = "none"
    ) -> None:
        """out = activation(x Wᵀ + bias), or for a gated weight activation(gate) * up."""

    def rope_store(
        self, qkv: Tensor, rope: Tensor, cache: Cache, layer: int, step: Step, norm: Norm | None = None
    ) -> None:
        """Norms and rotates the queries in place, and stores keys so treated and the values.

        `rope` is float32 [positions, head_dim]: the cosines, then the sines. There may be no queries.
        The norm is over each head, and its gain [2, head_dim]: the queries', then the keys'.
        """

    def attend(
        self, qkv: Tensor, cache: Cache, layer: int, step: Step, out: Tensor, window: int | None = None
    ) -> None:
        """Each row's queries attend to the cache entries that the row may see, less those that lie
        `window` or more positions before it."""

    def propose(self, logits: Tensor, step: Step, sampler: Sampler, tokens: Tensor, scores: Tensor) -> None:
        """Ranks a drafter's candidates for the token after each output row, best first.

        A score is the filtered logit plus noise, and -inf where the candidates have run out. The
        best one also becomes the token of node `node + 1`, so a chain grows without the host.
        The logits may be narrower than the vocabulary. If they are not numbers, token 0 is certain.
        """

    def accept(self, logits: Tensor, step: Step, sampler: Sampler) -> None:
        """Walks down each tree. `step.chosen` gets the target's token after each row on the way."""

    def commit(self, cache: Cache, step: Step) -> None:
        """Moves the cache entries of the rows on the accepted path to their positions."""

    def logprobs(self, logits: Tensor, step: Step, tokens: Tensor, values: Tensor) -> None:
        """For each row with a chosen token: the N likeliest tokens, and N + 1 log-probabilities,
        the chosen token's first."""


def in_turn(parts: Sequence[Callable[[], None]]) -> Callable[[], None]:
    """The replay of a capture that host ops have split."""

    def replay() -> None:
        for part in parts:
            part()

    return replay
