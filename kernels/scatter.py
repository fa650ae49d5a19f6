"""Moves a round's uploads from the staging buffer to the tensors that they are for."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.kernels.common import begin, launch


@triton.jit
def _scatter(staged: tl.tensor, BLOCK: tl.constexpr) -> None:
    begin()
    count = tl.load(staged).to(tl.int32)
    source = (staged + 1 + 2 * count).to(tl.pointer_type(tl.int32))
    for index in range(count):
        target = tl.load(staged + 1 + 2 * index).to(tl.pointer_type(tl.int32))
        words = tl.load(staged + 2 + 2 * index).to(tl.int32)
        for start in range(0, words, BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(target + at, tl.load(source + at, at < words), at < words)
        source += words
        tl.debug_barrier()  # A later upload may overwrite an earlier one.


def scatter(staged: Tensor) -> None:
    """`staged` has the number of uploads, then each one's address and length, and then their 32-bit words."""
    launch(_scatter, (1,), staged, BLOCK=4096, num_warps=8, num_stages=1)
