"""Computes the log-probabilities of each chosen token and of the likeliest ones."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.state import ForwardBatch
from specfast.kernels.common import begin, launch
from specfast.kernels.distribution import exp_sum
from specfast.kernels.ranking import argmax, rank, row_tiling


@triton.jit
def _logprobs(
    logits: tl.tensor,  # [rows, size]
    outputs: tl.tensor,
    chosen: tl.tensor,
    tokens: tl.tensor,  # [rows, RANKS]
    values: tl.tensor,  # [rows, 1 + RANKS]
    size: tl.tensor,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0).to(tl.int64)
    token = tl.load(chosen + r, r < tl.load(outputs), other=-1)
    if token >= 0:
        x = logits + r * size
        peak = tl.load(x + argmax(x, size, BLOCK))
        shift = peak + tl.log(exp_sum(x, size, peak, BLOCK))
        row_values = values + r * (1 + RANKS)
        tl.store(row_values, tl.load(x + token) - shift)
        rank(x, size, tokens + r * RANKS, row_values + 1, shift, RANKS, BLOCK, BLOCKS)


def logprobs(logits: Tensor, batch: ForwardBatch, tokens: Tensor, values: Tensor) -> None:
    size = logits.shape[1]
    tiling = row_tiling(size)
    blocks = triton.next_power_of_2(triton.cdiv(size, tiling["BLOCK"]))
    arguments = logits, batch.outputs, batch.chosen, tokens, values, size
    launch(_logprobs, (len(logits),), *arguments, RANKS=tokens.shape[1], BLOCKS=blocks, **tiling)
