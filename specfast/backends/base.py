"""The protocol through which the engine calls its kernels, and what its back ends share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from specfast.backends.formats import WeightFormat
from specfast.backends.queue import Queue
from specfast.backends.state import PAGE, ForwardBatch, HiddenCache, KVCache, Sampler, StateCache
from specfast.backends.trees import DraftTrees

# GELU is in its tanh form. "softcap" is SOFTCAP * tanh(y / SOFTCAP). "clamped_swiglu" is for gated weights.
# It is g * sigmoid(SWIGLU_ALPHA * g) * (u + 1), with g = min(gate, SWIGLU_LIMIT) and u = up within ± that.
Activation = Literal["none", "silu", "gelu", "relu", "sigmoid", "softcap", "clamped_swiglu"]
SOFTCAP = 30.0
SWIGLU_LIMIT = 7.0
SWIGLU_ALPHA = 1.702
# An expert's weight is its share of a softmax over all experts or over the chosen ones, or a sigmoid.
Scoring = Literal["all", "chosen", "sigmoid"]


@dataclass(frozen=True)
class Weight:
    """A matrix that a back end has packed. The layout of the tensors is that back end's own."""

    format: WeightFormat
    channels: int
    columns: int
    gated: bool  # A gated weight has two parts of this shape: the gate and the up projection.
    values: Tensor
    bias: Tensor | None
    scales: Tensor | None = None  # A back end may keep these among the values instead.
    table: Tensor | None = None
    order: Tensor | None = None  # Each column then multiplies the input with this index, or 0 for -1.
    rest: "Weight | None" = None  # This has further channels, in another format.
    factors: Tensor | None = None  # float32 [parts, channels], which multiply the sums before the bias

    def pieces(self, first: int = 0) -> Iterator[tuple[int, "Weight"]]:
        """Yields this weight and its rest, each with the first channel of the output that it writes."""
        yield first, self
        if self.rest:
            yield from self.rest.pieces(first + self.channels)


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or with a bias a layer norm. The tensors are float32."""

    gain: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class DeltaRule:
    """The constants of a gated DeltaNet layer (arXiv 2412.06464), in float32."""

    key_heads: int
    key_dim: int
    taps: Tensor  # [taps, channels of the queries, keys and values]. The last is for the token itself.
    decay: Tensor  # [2, value heads]: A_log and dt_bias
    norm: Norm  # This is over a value head.


class Source(Protocol):
    """A matrix, [channels, columns], that can be read a few rows at a time. A tensor is one."""

    @property
    def shape(self) -> Sequence[int]: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


class QuantizedSource(Source, Protocol):
    """A matrix that the checkpoint has already quantised."""

    @property
    def table(self) -> Tensor | None:
        """The float32 value of each code, if the format has a table."""

    @property
    def order(self) -> Tensor | None:
        """Is as in `Weight`, in int32. It brings the columns that share a scale together."""

    @property
    def factors(self) -> Tensor | None:
        """A float32 factor for each channel, if the format is `factored`."""

    def codes(self, rows: slice, /) -> tuple[Tensor, Sequence[Tensor]]:
        """Returns the rows' codes in that order, a byte each, and a matrix for each plane of the format."""


class Backend(Protocol):
    """Ops write into buffers that the caller owns and return nothing to the host.

    `count` is a one-element tensor that holds the number of live rows. Whatever changes between
    passes must be in a tensor: a capture freezes every other argument.
    """

    name: str
    device: torch.device
    dtype: torch.dtype  # This is the type of the activations. Logits are always float32.
    buckets: Sequence[int]  # A pass is captured for each of these row counts, which ascend.
    max_head_dim: int
    cheap_rows: int  # About this many rows cost little more than one. It is the planner's prior.
    queue: Queue

    def weight_bytes(self, channels: int, columns: int, format: WeightFormat) -> int:
        """Returns the memory that `pack` takes for such a matrix."""

    def cache_bytes(self, head_dim: int) -> int:
        """Returns the memory that one token's key and value take in one head of one layer."""

    def pack(
        self,
        parts: Sequence[Source],
        format: WeightFormat,
        bias: Tensor | None = None,
        importance: Tensor | None = None,
    ) -> Weight:
        """Lays a matrix out for `linear` and `embed`. Two parts, gate and up, make a gated weight.

        The bias is [parts, channels]. `importance` weighs each column's rounding error in int4.
        For an imported format, each part is a `QuantizedSource`, and all have the same table and order.
        """

    def new_cache(self, layers: int, heads: int, head_dim: int, pages: int, block_tables: Tensor) -> KVCache:
        """Allocates a pool. Its pages may hold anything."""

    def capture(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that runs the ops that `ops` calls."""

    def collective(self, exchange: Callable[[], None]) -> None:
        """Runs an exchange with other ranks as an op. On a GPU, a replay does not call `exchange` again."""

    def close(self) -> None:
        """Frees the captures that hold a collective. Destroying their process group would hang otherwise."""

    def embed(self, weight: Weight, batch: ForwardBatch, out: Tensor, by_position: bool = False) -> None:
        """Looks up each row's token, or its position. One that the weight lacks gives zeros."""

    def add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        norm: Norm | None,
        out: Tensor,
        count: Tensor,
        scale: Tensor | None = None,
    ) -> None:
        """Adds `delta` to `residual`, and writes the sum's norm, or without a norm the sum, to `out`.

        `out` may be the residual. Several deltas, stacked, are added in their order.
        `scale` is one float32, which multiplies the sum before it is stored as the residual.
        """

    def norm_columns(self, x: Tensor, first: int, norm: Norm, count: Tensor) -> None:
        """Applies an RMS norm in place to the columns of x from `first` on, as many as it has gains.

        With gains [groups, width], each group of neighbouring columns is normed apart.
        """

    def linear(
        self, x: Tensor, weight: Weight, out: Tensor, count: Tensor, activation: Activation = "none"
    ) -> None:
        """Computes out = activation(x Wᵀ + bias), or for a gated weight activation(gate) * up."""

    def experts(
        self,
        x: Tensor,
        router: Tensor,
        top_k: int,
        scoring: Scoring,
        up: Weight,
        down: Weight,
        out: Tensor,
        count: Tensor,
        activation: Activation,
        gains: Tensor | None = None,
    ) -> None:
        """Runs each row through the `top_k` MLPs with its highest logits in `router`, which is float32.

        The weights and their biases have all experts' channels, one after the other. The results are weighed,
        and added in the order of the experts. Ties go to the lowest. The float32 `gains` multiply each
        expert's share.
        """

    def multiply(self, x: Tensor, other: Tensor, first: int, count: Tensor) -> None:
        """Multiplies x in place by the columns of `other` from `first` on."""

    def recur(
        self,
        x: Tensor,
        rule: DeltaRule,
        cache: StateCache,
        layer: int,
        batch: ForwardBatch,
        out: Tensor,
        commit: bool = False,
    ) -> None:
        """Runs the convolution, the delta rule and the gated norm, token by token.

        A row of x has the queries, keys, values and output gates, and the logits of each value head's
        write strength and decay. Roots advance their request's state, and the other nodes continue from
        their parents without changing it. With `commit`, the accepted ones advance it, and `out` stays.
        """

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
        """Norms and rotates the queries in place, and stores keys so treated and the values.

        `rope` is float32 [positions, head_dim]: the cosines, then the sines. With None, nothing is
        rotated. `qkv` may lack the queries, and with `queries_only` it has nothing else.
        The norm is over each head. Its gain has a row for the queries, one for the keys, and may have a
        third for the values. The float32 `query_scales` multiply the rotated queries of each position.
        """

    def attend(
        self,
        qkv: Tensor,
        cache: KVCache,
        layer: int,
        batch: ForwardBatch,
        out: Tensor,
        window: int | None = None,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """Attends from each row's queries to the cache entries that the row may see.

        Entries that lie `window` or more positions before the row are left out. The scores are
        multiplied by `scale`, which by default is 1 / sqrt(head_dim). `sinks` has a float32 score for each
        head, which takes its share of the softmax and has no value. `qkv` may have the queries alone.
        """

    def store_hidden(self, x: Tensor, cache: HiddenCache, batch: ForwardBatch, drafted: bool) -> None:
        """Stores the hidden states of the target's pass at their positions, but not a rejected row's.

        With `drafted`, the pass is a drafter's, and each output row goes to entry `base + 1 + node`.
        """

    def load_hidden(self, cache: HiddenCache, batch: ForwardBatch, out: Tensor) -> None:
        """Gives each root the entry `base`, and each other node what was stored for its drafted parent."""

    def as_roots(self, batch: ForwardBatch, out: ForwardBatch) -> None:
        """Copies a batch's counts and rows, and puts each row in the place of its tree's root, at `base`."""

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
        """Applies one of two causal convolutions, whose taps are the sum of a static and a dynamic part.

        `static` is float32 [2, taps, channels], and `dynamic` [rows, 2 * taps * groups of channels].
        `previous` has the index of the row before each row, or -1.
        """

    def gather_logits(
        self,
        logits: Tensor,
        starts: Tensor | None,
        bias: Tensor | None,
        columns: Tensor | None,
        batch: ForwardBatch,
        out: Tensor,
    ) -> None:
        """Gives each output row its logits plus its row of `bias`, in the target's vocabulary.

        With `starts`, a node takes the logits in row `starts[req_index] + depth`, and else in its own.
        `columns` is int32, and has each token's place among the logits, or -1 for a logit of -inf.
        """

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
        """Scores the `top_k` best tokens at each output row's depth as its children, and others as -inf.

        Row `starts[req_index] + depth` has the node's logits and gates. A token's logit is raised by the
        sum of the products of those gates, the node's row of `predecessor` and the token's of `successors`.
        """

    def propose(
        self,
        logits: Tensor,
        batch: ForwardBatch,
        sampler: Sampler,
        tokens: Tensor,
        scores: Tensor,
        target_ids: Tensor | None = None,
    ) -> None:
        """Ranks a drafter's candidates for the token after each output row, best first.

        A score is the filtered logit plus noise, and -inf where the candidates have run out.
        The logits may be narrower than the vocabulary. If they are not numbers, token 0 is certain.
        A drafter with a tokenizer of its own ranks its own ids. The int32 `target_ids` then say whose
        bias, count and noise each of them gets. Such a drafter cannot draw for rejection sampling.
        """

    def grow(self, trees: DraftTrees, batch: ForwardBatch, sampler: Sampler, last: bool) -> None:
        """Adds the drafter's fresh candidates to the trees, and makes `batch` that of the next pass.

        That is the target's if `last`, and else the drafter's, which may have no row. A node's probability
        is its parent's times a softmax over the candidates and "none of them". A share of it goes to
        the host's guess while the path follows that.
        """

    def accept(self, logits: Tensor, batch: ForwardBatch, sampler: Sampler) -> None:
        """Walks down each tree. `batch.chosen` gets the target's token after each row on the way.

        A row with a mask in the sampler gets only a token that it allows. `sampler.seen` then counts them.
        """

    def commit(self, cache: KVCache, batch: ForwardBatch) -> None:
        """Moves the cache entries of the rows on the accepted path to their positions."""

    def logprobs(self, logits: Tensor, batch: ForwardBatch, tokens: Tensor, values: Tensor) -> None:
        """Finds the N likeliest tokens of each row that has a chosen token.

        `values` gets N + 1 log-probabilities, the chosen token's first.
        """


class TorchBackend:
    """Is the base of a back end whose cache is a PyTorch tensor in the type of the activations."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def cache_bytes(self, head_dim: int) -> int:
        return 2 * head_dim * self.dtype.itemsize

    def new_cache(self, layers: int, heads: int, head_dim: int, pages: int, block_tables: Tensor) -> KVCache:
        pool = torch.empty(2, layers, heads, pages, PAGE * head_dim, dtype=self.dtype, device=self.device)
        return KVCache(pool[0], pool[1], block_tables, head_dim)

    def collective(self, exchange: Callable[[], None]) -> None:
        exchange()  # In a CUDA graph, NCCL's kernels are captured with ours.
