"""Finds the best of a row of scores, and the cut below the best few, without a sort.

A score and its token id make one 64-bit key. No two keys are equal, and of equal scores the lowest
id has the largest.
"""

import triton
import triton.language as tl

from specfast.kernels.common import INF

NO_KEY = tl.constexpr(-(2**63) + 1)
LANES = tl.constexpr(256)  # Token ids that differ by a multiple of this are in one lane.
_LAST_ID = tl.constexpr(2**31 - 1)


def row_tiling(size: int) -> dict[str, int]:
    """Returns the launch options of a kernel whose programs each walk over `size` scores."""
    block = min(max(triton.next_power_of_2(size), LANES.value), 4096)
    return {"BLOCK": block, "num_warps": max(block // 256, 1), "num_stages": 1}


@triton.jit
def key_of(score: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << 32) + (_LAST_ID - ids)


@triton.jit
def least_key_of(score: tl.tensor) -> tl.tensor:
    return key_of(score, _LAST_ID)


@triton.jit
def _id_of(key: tl.tensor) -> tl.tensor:
    return _LAST_ID - (key & _LAST_ID)


@triton.jit
def _keys(x: tl.tensor, ids: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(ids < size, key_of(tl.load(x + ids, ids < size), ids), NO_KEY)


@triton.jit
def argmax(x: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    best = tl.full([BLOCK], NO_KEY, tl.int64)
    for start in range(0, size, BLOCK):
        best = tl.maximum(best, _keys(x, start + tl.arange(0, BLOCK), size))
    return _id_of(tl.max(best))


@triton.jit
def rank(
    x: tl.tensor,
    size: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    shift: tl.tensor,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Stores the best ids, and their scores less `shift`. Where they run out: token 0 and -inf.

    It keeps each block's best key, so that a rank costs a second look at one block only.
    """
    blocks = tl.arange(0, BLOCKS)
    leaders = tl.full([BLOCKS], NO_KEY, tl.int64)
    for block in range((size + BLOCK - 1) // BLOCK):
        leader = tl.max(_keys(x, block * BLOCK + tl.arange(0, BLOCK), size))
        leaders = tl.where(blocks == block, leader, leaders)
    for place in range(RANKS):
        best = tl.max(leaders)
        token = tl.where(best == NO_KEY, 0, _id_of(best)).to(tl.int32)
        score = tl.load(x + token, best != NO_KEY, other=-INF)
        tl.store(tokens + place, tl.where(score == -INF, 0, token))
        tl.store(scores + place, score - shift)
        keys = _keys(x, token // BLOCK * BLOCK + tl.arange(0, BLOCK), size)
        leaders = tl.where(blocks == token // BLOCK, tl.max(tl.where(keys < best, keys, NO_KEY)), leaders)


@triton.jit
def weigh(
    x: tl.tensor,
    finalists: tl.tensor,
    counts: tl.tensor,
    pivot: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the count or the summed exp(score) of the finalists from `pivot` up, and its two neighbours.

    Each slice of BLOCK scores has its count of finalists, and lists their places within it.
    """
    SLICES: tl.constexpr = counts.shape[0]
    STEP: tl.constexpr = BLOCK // SLICES
    weight = tl.full([SLICES, STEP], 0, tl.float32)
    above = tl.full([SLICES, STEP], -NO_KEY, tl.int64)
    below = tl.full([SLICES, STEP], NO_KEY, tl.int64)
    firsts = tl.arange(0, SLICES)[:, None] * BLOCK
    for start in range(0, tl.max(counts), STEP):
        places = start + tl.arange(0, STEP)[None, :]
        listed = places < counts[:, None]
        ids = firsts + tl.load(finalists + firsts + places, listed, other=0)
        score = tl.load(x + ids, listed, other=-INF)
        key = tl.where(listed, key_of(score, ids), NO_KEY)
        weight += tl.where(key >= pivot, 1.0 if COUNT else tl.exp(score), 0.0)
        above = tl.where(key >= pivot, tl.minimum(above, key), above)
        below = tl.where(key < pivot, tl.maximum(below, key), below)
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def cut(
    x: tl.tensor,
    finalists: tl.tensor,
    counts: tl.tensor,
    low: tl.tensor,
    need: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the highest key, `low` at least, from which the weight upwards is `need` or more.

    The largest score is 0. Each step of the bisection moves its bound on to a key that exists, so
    it takes about as many steps as tell the scores at the cut apart.
    """
    high = tl.full([], _LAST_ID, tl.int64)
    while low < high:
        weight, above, below = weigh(x, finalists, counts, high - (high - low) // 2, COUNT, BLOCK)
        enough = (weight >= need) & (weight > 0)
        low = tl.where(enough, above, low)
        high = tl.where(enough, high, below)
    return low
