"""Implements the random generator of backends/noise.py, bit for bit."""

import triton
import triton.language as tl

from specfast.backends.noise import Stream

DRAW, PROPOSAL, TEST, REDRAW = (tl.constexpr(stream.value) for stream in Stream)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def noise_key(seed: tl.tensor, position: tl.tensor, stream: tl.tensor) -> tuple[tl.tensor, ...]:
    low = seed.to(tl.uint32)
    high = (seed >> 32).to(tl.uint32)
    counter = (position * 4 + stream).to(tl.uint32)
    first = _scramble(_scramble(_scramble(low ^ 0x9E3779B9) + high) ^ counter)
    return first, _scramble(_scramble(_scramble(high ^ 0x85EBCA6B) + counter) ^ low)


@triton.jit
def uniform(first: tl.tensor, second: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = _scramble(_scramble(ids.to(tl.uint32) ^ first) + second)
    return tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)


@triton.jit
def as_target_ids(ids: tl.tensor, target_ids: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Returns the target's token for each id of a drafter. Without a table, they are the same."""
    if target_ids is not None:
        ids = tl.load(target_ids + ids, ids < size, other=0)
    return ids


@triton.jit
def add_gumbel(
    x: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    stream: tl.tensor,
    size: tl.tensor,
    target_ids: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Makes the argmax of the scores at `x` a draw from their softmax."""
    first, second = noise_key(seed, position, stream)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        u = uniform(first, second, as_target_ids(ids, target_ids, size))
        # -log1p(-u), which Triton lacks. The ratio makes up for the rounding of 1 - u.
        rest = 1 - u
        wait = tl.where(rest == 1, u, tl.log(rest) * u / (rest - 1))
        noisy = tl.load(x + ids, ids < size) - tl.log(wait)
        tl.debug_barrier()
        tl.store(x + ids, noisy, ids < size)
    tl.debug_barrier()
