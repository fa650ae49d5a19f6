"""Applies a request's sampling parameters to rows of logits, in rows of scratch.

Two kernels do so for fixed slices of each row, side by side. The second also lists each slice's
finalists: the tokens that top-k or top-p could keep. The search for the cut then looks at those alone.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.state import ForwardBatch, Sampler, SamplingParams
from specfast.kernels.common import ANCESTORS, FIELDS, INF, NODE, NODES, REQ_INDEX, Scratch, begin, launch
from specfast.kernels.noise import as_target_ids
from specfast.kernels.ranking import LANES, cut, key_of, least_key_of, row_tiling, weigh

SETTINGS = tl.constexpr(len(SamplingParams._fields))
TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, REJECTION = map(
    tl.constexpr, range(SETTINGS.value)
)
_VALID, _COUNT, _MASS, _SUMMARY = map(tl.constexpr, range(4))  # A slice's summary has these fields.
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def score_rows(
    scratch: Scratch,
    logits: Tensor,
    batch: ForwardBatch,
    sampler: Sampler,
    target_ids: Tensor | None = None,
    masked: bool = False,
) -> tuple[tuple[Any, ...], dict[str, int]]:
    """Scores the rows. Returns the first arguments and the constants of the kernel that follows."""
    vocabulary = sampler.bias.shape[1]
    most = max(batch.max_outputs, len(logits))
    size = vocabulary if target_ids is None else len(target_ids)
    tiling = row_tiling(size)
    slices = triton.cdiv(size, tiling["BLOCK"])
    constants = {**tiling, "SLICES": triton.next_power_of_2(slices)}
    x = scratch.get("scores", most, size)
    peaks = scratch.get("peaks", most, slices, LANES.value)
    finalists = scratch.get("finalists", most, size, dtype=torch.int16)
    summaries = scratch.get("summaries", most, slices, _SUMMARY.value)
    grid = (len(logits), slices)
    rows = batch.outputs, batch.rows, sampler.settings
    launch(
        _adjust,
        grid,
        x,
        peaks,
        logits,
        *rows,
        *(batch.drafts, sampler.bias, sampler.seen, target_ids, vocabulary, logits.shape[1], size),
        *((sampler.masks, sampler.mask_rows) if masked else (None, None)),
        **tiling,
    )
    launch(_sift, grid, x, peaks, finalists, summaries, *rows, size, **constants)
    return (x, finalists, summaries, *rows, sampler.seeds, sampler.proposal_addresses, size), constants


@triton.jit
def proposal(addresses: tl.tensor, req_index: tl.tensor, node: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Returns where the distribution lies that a node's child was drawn from."""
    return tl.load(addresses + req_index).to(tl.pointer_type(tl.float32)) + node * size


@triton.jit
def _penalize(
    score: tl.tensor, ids: tl.tensor, seen: tl.tensor, row: tl.tensor, drafts: tl.tensor, settings: tl.tensor
) -> tl.tensor:
    ancestors = tl.load(row + ANCESTORS)
    for node in range(1, tl.load(row + NODE).to(tl.int32) + 1):
        seen += tl.where((((ancestors >> node) & 1) == 1) & (ids == tl.load(drafts + node)), 2, 0)
    repetition = tl.load(settings + REPETITION)
    score = tl.where(seen > 0, tl.where(score > 0, tl.div_rn(score, repetition), score * repetition), score)
    penalty = (seen >> 1).to(tl.float32) * tl.load(settings + FREQUENCY) + tl.load(settings + PRESENCE)
    return score - tl.where(seen > 1, penalty, 0.0)


@triton.jit
def _adjust(
    x: tl.tensor,  # [rows, size]
    peaks: tl.tensor,  # [rows, slices, LANES]
    logits: tl.tensor,  # [rows, width]
    outputs: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    drafts: tl.tensor,
    bias: tl.tensor,  # [slots, vocabulary], as is seen
    seen: tl.tensor,
    target_ids: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    masks: tl.tensor,
    mask_rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Applies the mask, bias and penalties, and finds each lane's largest score. A NaN counts as infinite."""
    begin()
    r = tl.program_id(0).to(tl.int64)
    if r < tl.load(outputs):
        row = rows + r * FIELDS
        ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        req_index = tl.load(row + REQ_INDEX)
        params = settings + req_index * SETTINGS
        score = tl.load(logits + r * width + ids, ids < width, other=-INF)
        if masks is not None:
            mask = tl.load(mask_rows + r).to(tl.int64)
            if mask >= 0:
                words = tl.load(masks + mask * ((size + 31) // 32) + ids // 32, ids < size, other=0)
                score = tl.where(((words >> (ids % 32)) & 1) == 1, score, -INF)
        at = req_index * vocabulary + as_target_ids(ids, target_ids, size)
        score += tl.load(bias + at, ids < size, other=0)
        if (
            (tl.load(params + REPETITION) != 1)
            | (tl.load(params + PRESENCE) != 0)
            | (tl.load(params + FREQUENCY) != 0)
        ):
            counts = tl.load(seen + at, ids < size, other=0)
            score = _penalize(score, ids, counts, row, drafts + req_index * NODES, params)
        tl.store(x + r * size + ids, score, ids < size)
        largest = tl.max(tl.reshape(tl.where(score == score, score, INF), BLOCK // LANES, LANES), 0)
        tl.store(peaks + (r * tl.num_programs(1) + tl.program_id(1)) * LANES + tl.arange(0, LANES), largest)


@triton.jit
def _sift(
    x: tl.tensor,
    peaks: tl.tensor,
    finalists: tl.tensor,  # [rows, size]: each slice starts with the places of its own.
    summaries: tl.tensor,  # [rows, slices, _SUMMARY]
    outputs: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """Applies the temperature, and lists the finalists. If the logits are not numbers, token 0 is certain."""
    begin()
    r = tl.program_id(0).to(tl.int64)
    if r < tl.load(outputs):
        params = settings + tl.load(rows + r * FIELDS + REQ_INDEX) * SETTINGS
        slices = tl.arange(0, SLICES)[:, None]
        at = (r * tl.num_programs(1) + slices) * LANES + tl.arange(0, LANES)[None, :]
        lanes = tl.max(tl.load(peaks + at, slices < tl.num_programs(1), other=-INF), 0)
        peak = tl.max(lanes)
        summary = summaries + (r * tl.num_programs(1) + tl.program_id(1)) * _SUMMARY
        valid = (peak > -INF) & (peak < INF)
        tl.store(summary + _VALID, valid.to(tl.float32))
        if (tl.load(params + TEMPERATURE) > 0) | ~valid:
            # The bound keeps clear of subnormal numbers, which a GPU may take for zero.
            temperature = tl.maximum(tl.load(params + TEMPERATURE), 1e-37)
            start = tl.program_id(1) * BLOCK
            ids = start + tl.arange(0, BLOCK)
            score = tl.div_rn(tl.load(x + r * size + ids, ids < size, other=-INF) - peak, temperature)
            score = tl.where(valid, score, tl.where(ids == 0, 0.0, -INF))
            tl.debug_barrier()
            tl.store(x + r * size + ids, score, ids < size)
            top_k = tl.load(params + TOP_K)
            top_p = tl.load(params + TOP_P)
            if (top_k > 0) | ((top_p > 0) & (top_p < 1)):
                # Each lane has a token that reaches the lowest of their peaks. And the tokens below the
                # bound for top-p weigh less than half of what it drops, all together.
                by_count = tl.where(
                    valid & (top_k <= LANES), tl.div_rn(tl.min(lanes) - peak, temperature), -INF
                )
                bound = tl.where(top_k > 0, by_count, tl.log(tl.maximum(1 - top_p, 1e-9) / (2 * size)))
                kept = (score >= bound) & (score > -INF)
                places = tl.cumsum(kept.to(tl.int32), 0) - 1
                tl.store(finalists + r * size + start + places, tl.arange(0, BLOCK).to(tl.int16), kept)
                tl.store(summary + _COUNT, tl.sum(kept.to(tl.float32)))
                tl.store(summary + _MASS, tl.sum(tl.exp(score)))


@triton.jit
def apply_filters(
    x: tl.tensor,
    finalists: tl.tensor,
    summaries: tl.tensor,
    r: tl.tensor,
    settings: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    """Sets row r's scores at `x` to -inf where a filter drops them. Returns whether they were numbers."""
    slices = tl.arange(0, SLICES)
    used = (size + BLOCK - 1) // BLOCK
    summaries += r * used * _SUMMARY
    if tl.load(settings + TEMPERATURE) > 0:
        top_k = tl.load(settings + TOP_K)
        top_p = tl.load(settings + TOP_P)
        min_p = tl.load(settings + MIN_P)
        lowest = least_key_of(tl.full([], _LOWEST, tl.float32))
        floor = lowest
        by_mass = (top_p > 0) & (top_p < 1)
        if (top_k > 0) | by_mass:
            counts = tl.load(summaries + slices * _SUMMARY + _COUNT, slices < used, other=0).to(tl.int32)
            total = tl.sum(tl.load(summaries + slices * _SUMMARY + _MASS, slices < used, other=0))
            finalists += r * size
            if top_k > 0:
                floor = cut(x, finalists, counts, floor, top_k, True, BLOCK)
                total, _, _ = weigh(x, finalists, counts, floor, False, BLOCK)
            if by_mass:
                floor = cut(x, finalists, counts, floor, top_p * total, False, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, least_key_of(tl.log(min_p)))
        if floor > lowest:
            for start in range(0, size, BLOCK):
                ids = start + tl.arange(0, BLOCK)
                dropped = (ids < size) & (key_of(tl.load(x + ids, ids < size), ids) < floor)
                tl.debug_barrier()
                tl.store(x + ids, -INF, dropped)
            tl.debug_barrier()
    return tl.load(summaries + _VALID) != 0


@triton.jit
def exp_sum(x: tl.tensor, size: tl.tensor, peak: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    total = tl.full([BLOCK], 0, tl.float32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        total += tl.exp(tl.load(x + ids, ids < size, other=-INF) - peak)
    return tl.sum(total)
