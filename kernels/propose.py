"""Ranks a drafter's candidates for the token after each output row."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.state import ForwardBatch, Sampler
from specfast.kernels.common import FIELDS, NODE, NOISE_POSITION, REQ_INDEX, Scratch, begin, launch
from specfast.kernels.distribution import (
    REJECTION,
    SETTINGS,
    TEMPERATURE,
    apply_filters,
    exp_sum,
    proposal,
    score_rows,
)
from specfast.kernels.noise import DRAW, PROPOSAL, add_gumbel
from specfast.kernels.ranking import rank


@triton.jit
def _propose(
    scratch: tl.tensor,  # [rows, size]
    finalists: tl.tensor,
    summaries: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    seeds: tl.tensor,
    proposals: tl.tensor,
    size: tl.tensor,
    tokens: tl.tensor,  # [rows, RANKS], as are the scores
    scores: tl.tensor,
    target_ids: tl.tensor,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0).to(tl.int64)
    if r < tl.load(outputs):
        row = rows + r * FIELDS
        req_index = tl.load(row + REQ_INDEX)
        x = scratch + r * size
        apply_filters(x, finalists, summaries, r, settings + req_index * SETTINGS, size, BLOCK, SLICES)
        if tl.load(settings + req_index * SETTINGS + TEMPERATURE) > 0:
            rejection = tl.load(settings + req_index * SETTINGS + REJECTION) != 0
            if rejection:
                q = proposal(proposals, req_index, tl.load(row + NODE), size)
                total = exp_sum(x, size, 0.0, BLOCK)
                for start in range(0, size, BLOCK):
                    ids = start + tl.arange(0, BLOCK)
                    tl.store(q + ids, tl.exp(tl.load(x + ids, ids < size)) / total, ids < size)
            stream = tl.where(rejection, PROPOSAL, DRAW)
            add_gumbel(
                x, tl.load(seeds + req_index), tl.load(row + NOISE_POSITION), stream, size, target_ids, BLOCK
            )
        rank(x, size, tokens + r * RANKS, scores + r * RANKS, 0.0, RANKS, BLOCK, SLICES)


def propose(
    scratch: Scratch,
    logits: Tensor,
    batch: ForwardBatch,
    sampler: Sampler,
    tokens: Tensor,
    scores: Tensor,
    target_ids: Tensor | None = None,
) -> None:
    arguments, constants = score_rows(scratch, logits, batch, sampler, target_ids)
    launch(
        _propose, (len(logits),), *arguments, tokens, scores, target_ids, RANKS=tokens.shape[1], **constants
    )
