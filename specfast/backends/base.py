"""The seam between the engine and its kernels."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from specfast.backends.state import Cache, Sampler, Step

Format = Literal["float32", "float16", "bfloat16", "int8", "int4"]
FLOATS: dict[Format, torch.dtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
FORMATS = {dtype: name for name, dtype in FLOATS.items()}

Weight = Any  # whatever the back end's `pack` returns


class HeadNorm(NamedTuple):
    """An RMS norm over each head of the queries and the keys."""

    gains: Tensor  # float32 [2, head_dim]: the queries', then the keys'
    eps: float


class Source(Protocol):
    """A matrix, [channels, columns], that can be read a few rows at a time. A tensor is one."""

    @property
    def shape(self) -> Sequence[int]: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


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
        """

    def new_cache(self, layers: int, heads: int, head_dim: int, pages: int, table: Tensor) -> Cache:
        """Allocates a pool. Its pages may hold anything."""

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that runs the ops that `ops` calls."""

    def embed(self, weight: Weight, step: Step, out: Tensor) -> None:
        """Looks up each row's token. One that the weight lacks gives zeros."""

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, gain: Tensor, eps: float, out: Tensor, count: Tensor
    ) -> None:
        """residual += delta; out = its RMS norm times the gain."""

    def linear(self, x: Tensor, weight: Weight, out: Tensor, count: Tensor) -> None:
        """out = x Wᵀ + bias, or for a gated weight silu(gate) * up."""

    def rope_store(
        self, qkv: Tensor, rope: Tensor, cache: Cache, layer: int, step: Step, norm: HeadNorm | None = None
    ) -> None:
        """Norms and rotates the queries in place, and stores keys so treated and the values.

        `rope` is float32 [positions, head_dim]: the cosines, then the sines. There may be no queries.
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
