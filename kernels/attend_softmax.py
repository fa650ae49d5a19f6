"""The online softmax of attention, in base 2."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from specfast.kernels.common import dot, narrow

LOG2_E = tl.constexpr(math.log2(math.e))
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a difference of two is a number


class Softmax(NamedTuple):
    peak: tl.tensor  # [queries]: the highest score
    total: tl.tensor  # [queries]: the sum of the weights
    sums: tl.tensor  # [queries, SPAN]: the weighted sum of the values


class Partials(NamedTuple):
    """Points to the scratch for the states of many queries."""

    sums: tl.tensor  # [states, SPAN]
    norms: tl.tensor  # [states, 2]: the peak and the total


@triton.jit
def empty(QUERIES: tl.constexpr, SPAN: tl.constexpr) -> Softmax:
    """Returns the state that has seen no key."""
    peak = tl.full([QUERIES], _NO_PEAK, tl.float32)
    return Softmax(peak, tl.full([QUERIES], 0, tl.float32), tl.full([QUERIES, SPAN], 0, tl.float32))


@triton.jit
def _row_sums(x: tl.tensor) -> tl.tensor:
    """Adds the columns in pairs. The order of a longer `tl.sum` would depend on the tile and its warps."""
    ROWS: tl.constexpr = x.shape[0]
    # Neighbours, and columns that are 8 apart, lie in one thread's registers. So they go first.
    x = tl.sum(tl.reshape(x, ROWS, x.shape[1] // 2, 2), 2)
    for _ in tl.static_range(3):
        if x.shape[1] > 4:
            x = tl.reshape(tl.sum(tl.reshape(x, ROWS, x.shape[1] // 8, 2, 4), 2), ROWS, x.shape[1] // 2)
    return tl.sum(tl.sum(tl.reshape(x, ROWS, 2, 2), 2), 1)


@triton.jit
def absorb(state: Softmax, scores: tl.tensor, v: tl.tensor) -> Softmax:
    """Adds a tile of keys. A query whose scores are all -inf keeps its bits, if the values are finite."""
    peak = tl.maximum(state.peak, tl.max(scores, 1))
    weights = tl.exp2(scores - peak[:, None])
    fade = tl.exp2(state.peak - peak)
    total = state.total * fade + _row_sums(weights)
    return Softmax(peak, total, dot(narrow(weights, v.dtype), v, state.sums * fade[:, None]))


@triton.jit
def merge(state: Softmax, later: Softmax) -> Softmax:
    """Joins two states. One that has seen no key leaves the other's bits as they are."""
    peak = tl.maximum(state.peak, later.peak)
    fade = tl.exp2(state.peak - peak)
    share = tl.exp2(later.peak - peak)
    total = state.total * fade + later.total * share
    return Softmax(peak, total, state.sums * fade[:, None] + later.sums * share[:, None])


@triton.jit
def only(state: Softmax, kept: tl.tensor) -> Softmax:
    """Returns the state in which the other queries have seen no key."""
    peak = tl.where(kept, state.peak, _NO_PEAK)
    return Softmax(peak, tl.where(kept, state.total, 0), tl.where(kept[:, None], state.sums, 0))


@triton.jit
def store(partials: Partials, at: tl.tensor, state: Softmax, mask: tl.tensor) -> None:
    SPAN: tl.constexpr = state.sums.shape[1]
    tl.store(partials.sums + at[:, None] * SPAN + tl.arange(0, SPAN)[None, :], state.sums, mask[:, None])
    tl.store(partials.norms + at * 2, state.peak, mask)
    tl.store(partials.norms + at * 2 + 1, state.total, mask)


@triton.jit
def load(partials: Partials, at: tl.tensor, mask: tl.tensor, SPAN: tl.constexpr) -> Softmax:
    """Loads what other programs have stored, past the L1 cache. A masked query has seen no key."""
    sums = partials.sums + at[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    return Softmax(
        tl.load(partials.norms + at * 2, mask, other=_NO_PEAK, cache_modifier=".cg"),
        tl.load(partials.norms + at * 2 + 1, mask, other=0, cache_modifier=".cg"),
        tl.load(sums, mask[:, None], other=0, cache_modifier=".cg"),
    )
