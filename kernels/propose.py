"""Ranks a drafter's candidates for the token after each output row."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.state import ForwardBatch, Sampler
from specfast.kernels.common import FIELDS, NODE, NOISE_POSITION, REQ_INDEX, launch
from specfast.kernels.distribution import (
    REJECTION,
    SETTINGS,
    TEMPERATURE,
    distribution,
    exp_sum,
    proposal,
    sampling_arguments,
)
from specfast.kernels.noise import DRAW, PROPOSAL, add_gumbel
from specfast.kernels.ranking import rank, row_tiling


@triton.jit
def _propose(
    logits: tl.tensor,  # [rows, width]
    scratch: tl.tensor,  # [rows, size]
    outputs: tl.tensor,
    rows: tl.tensor,
    drafts: tl.tensor,
    settings: tl.tensor,
    seeds: tl.tensor,
    bias: tl.tensor,
    seen: tl.tensor,
    proposals: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    tokens: tl.tensor,  # [rows, RANKS], as are the scores
    scores: tl.tensor,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    if r < tl.load(outputs):
        row = rows + r * FIELDS
        req_index = tl.load(row + REQ_INDEX)
        x = scratch + r * size
        distribution(x, logits + r * width, row, drafts, settings, bias, seen, width, size, BLOCK)
        if tl.load(settings + req_index * SETTINGS + TEMPERATURE) > 0:
            rejection = tl.load(settings + req_index * SETTINGS + REJECTION) != 0
            if rejection:
                q = proposal(proposals, req_index, tl.load(row + NODE), size)
                total = exp_sum(x, size, 0.0, BLOCK)
                for start in range(0, size, BLOCK):
                    ids = start + tl.arange(0, BLOCK)
                    tl.store(q + ids, tl.exp(tl.load(x + ids, ids < size)) / total, ids < size)
            stream = tl.where(rejection, PROPOSAL, DRAW)
            add_gumbel(x, tl.load(seeds + req_index), tl.load(row + NOISE_POSITION), stream, size, BLOCK)
        rank(x, size, tokens + r * RANKS, scores + r * RANKS, 0.0, RANKS, BLOCK, BLOCKS)


def propose(logits: Tensor, batch: ForwardBatch, sampler: Sampler, tokens: Tensor, scores: Tensor) -> None:
    size, ranks = sampler.bias.shape[1], tokens.shape[1]
    tiling = row_tiling(size)
    blocks = triton.next_power_of_2(triton.cdiv(size, tiling["BLOCK"]))
    arguments = *sampling_arguments(logits, batch, sampler), tokens, scores
    launch(_propose, (len(logits),), *arguments, RANKS=ranks, BLOCKS=blocks, **tiling)
