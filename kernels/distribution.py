"""Applies a request's sampling parameters to one row of logits, in a row of scratch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.state import ForwardBatch, Sampler, SamplingParams
from specfast.kernels.common import ANCESTORS, INF, NODE, NODES, REQ_INDEX
from specfast.kernels.ranking import cut, key_of, least_key_of, weigh

SETTINGS = tl.constexpr(len(SamplingParams._fields))
TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, REJECTION = map(
    tl.constexpr, range(SETTINGS.value)
)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def sampling_arguments(logits: Tensor, batch: ForwardBatch, sampler: Sampler) -> tuple[Any, ...]:
    """Returns the arguments that the kernels of `propose` and `accept` both start with."""
    size = sampler.bias.shape[1]
    scratch = torch.empty(len(logits), size, dtype=torch.float32, device=logits.device)
    per_request = sampler.settings, sampler.seeds, sampler.bias, sampler.seen, sampler.proposal_addresses
    return logits, scratch, batch.outputs, batch.rows, batch.drafts, *per_request, logits.shape[1], size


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
def _filter(x: tl.tensor, size: tl.tensor, settings: tl.tensor, BLOCK: tl.constexpr) -> None:
    top_k = tl.load(settings + TOP_K)
    top_p = tl.load(settings + TOP_P)
    min_p = tl.load(settings + MIN_P)
    lowest = least_key_of(tl.full([], _LOWEST, tl.float32))
    floor = lowest
    if top_k > 0:
        floor = cut(x, size, floor, top_k, True, BLOCK)
    if (top_p > 0) & (top_p < 1):
        total, _, _ = weigh(x, size, floor, False, BLOCK)
        floor = cut(x, size, floor, top_p * total, False, BLOCK)
    if min_p > 0:
        floor = tl.maximum(floor, least_key_of(tl.log(min_p)))
    if floor > lowest:
        for start in range(0, size, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            dropped = (ids < size) & (key_of(tl.load(x + ids, ids < size), ids) < floor)
            tl.debug_barrier()
            tl.store(x + ids, -INF, dropped)
        tl.debug_barrier()


@triton.jit
def distribution(
    x: tl.tensor,
    logits: tl.tensor,
    row: tl.tensor,
    drafts: tl.tensor,
    settings: tl.tensor,
    bias: tl.tensor,
    seen: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Leaves `size` scores at `x`; when sampling, the largest is 0 and those filtered out are -inf.

    Returns whether the `width` logits were numbers. If not, token 0 is certain.
    """
    req_index = tl.load(row + REQ_INDEX)
    own = settings + req_index * SETTINGS
    penalized = (
        (tl.load(own + REPETITION) != 1) | (tl.load(own + PRESENCE) != 0) | (tl.load(own + FREQUENCY) != 0)
    )
    peaks = tl.full([BLOCK], -INF, tl.float32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        score = tl.load(logits + ids, ids < width, other=-INF)
        score += tl.load(bias + req_index * size + ids, ids < size, other=0)
        if penalized:
            counts = tl.load(seen + req_index * size + ids, ids < size, other=0)
            score = _penalize(score, ids, counts, row, drafts + req_index * NODES, own)
        tl.store(x + ids, score, ids < size)
        peaks = tl.maximum(peaks, tl.where(score == score, score, INF))
    tl.debug_barrier()
    peak = tl.max(peaks)
    valid = (peak > -INF) & (peak < INF)

    temperature = tl.load(own + TEMPERATURE)
    if (temperature > 0) | ~valid:
        for start in range(0, size, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            # The bound keeps clear of subnormal numbers, which a GPU may take for zero.
            score = tl.div_rn(tl.load(x + ids, ids < size) - peak, tl.maximum(temperature, 1e-37))
            tl.debug_barrier()
            tl.store(x + ids, tl.where(valid, score, tl.where(ids == 0, 0.0, -INF)), ids < size)
        tl.debug_barrier()
        _filter(x, size, own, BLOCK)
    return valid


@triton.jit
def exp_sum(x: tl.tensor, size: tl.tensor, peak: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    total = tl.full([BLOCK], 0, tl.float32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        total += tl.exp(tl.load(x + ids, ids < size, other=-INF) - peak)
    return tl.sum(total)
