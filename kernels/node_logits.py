"""Turns a trained drafter's logits into those of a tree's nodes, in the target's vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.state import ForwardBatch
from specfast.kernels.common import BASE, FIELDS, INF, POSITION, REQ_INDEX, Scratch, begin, launch
from specfast.kernels.ranking import rank, row_tiling


@triton.jit
def _source(starts: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(starts + tl.load(row + REQ_INDEX)) + tl.load(row + POSITION) - tl.load(row + BASE)


@triton.jit
def _gather_logits(
    logits: tl.tensor,  # [rows, width], as is the bias
    starts: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,  # [rows, size]
    outputs: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0).to(tl.int64)
    if r < tl.load(outputs):
        ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        source = r
        places = tl.where(ids < size, ids, -1)
        if starts is not None:
            source = _source(starts, rows + r * FIELDS)
        if columns is not None:
            places = tl.load(columns + ids, ids < size, other=-1)
        score = tl.load(logits + source * width + places, places >= 0, other=-INF)
        if bias is not None:
            score += tl.load(bias + r * width + places, places >= 0, other=0)
        tl.store(out + r * size + ids, score, ids < size)


def gather_logits(
    logits: Tensor,
    starts: Tensor | None,
    bias: Tensor | None,
    columns: Tensor | None,
    batch: ForwardBatch,
    out: Tensor,
) -> None:
    size = out.shape[1]
    tiling = row_tiling(out.shape[1])
    arguments = logits, starts, bias, columns, out, batch.outputs, batch.rows, logits.shape[1], size
    launch(_gather_logits, (len(out), triton.cdiv(size, tiling["BLOCK"])), *arguments, **tiling)


@triton.jit
def _rescore(
    logits: tl.tensor,  # [rows, size], as is out
    gates: tl.tensor,  # [rows, rank], as is the predecessor
    starts: tl.tensor,
    predecessor: tl.tensor,
    successors: tl.tensor,  # [size, rank]
    out: tl.tensor,
    tokens: tl.tensor,  # [rows, TOP_K], as are the scores
    scores: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    TOP_K: tl.constexpr,
    RANK: tl.constexpr,
    PLACES: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0).to(tl.int64)
    if r < tl.load(outputs):
        source = _source(starts, rows + r * FIELDS)
        places = tl.arange(0, PLACES)
        at = tl.arange(0, SPAN)
        for start in range(0, size, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            tl.store(out + r * size + ids, -INF, ids < size)
        rank(logits + source * size, size, tokens + r * TOP_K, scores + r * TOP_K, 0.0, TOP_K, BLOCK, SLICES)
        tl.debug_barrier()
        best = tl.load(tokens + r * TOP_K + places, places < TOP_K, other=0)
        score = tl.load(scores + r * TOP_K + places, places < TOP_K, other=-INF)
        context = tl.load(predecessor + r * RANK + at, at < RANK, other=0).to(tl.float32)
        context *= tl.load(gates + source * RANK + at, at < RANK, other=0).to(tl.float32)
        codes = tl.load(successors + best[:, None] * RANK + at[None, :], at[None, :] < RANK, other=0)
        tl.store(
            out + r * size + best, score + tl.sum(codes.to(tl.float32) * context[None, :], 1), score > -INF
        )


def rescore(
    scratch: Scratch,
    logits: Tensor,
    gates: Tensor,
    starts: Tensor,
    predecessor: Tensor,
    successors: Tensor,
    top_k: int,
    batch: ForwardBatch,
    out: Tensor,
) -> None:
    (size, rank) = successors.shape
    tiling = row_tiling(len(successors))
    most = batch.max_outputs
    best = scratch.get("best tokens", most, top_k, dtype=torch.int64), scratch.get("best logits", most, top_k)
    launch(
        _rescore,
        (len(out),),
        *(logits, gates, starts, predecessor, successors, out, *best, batch.outputs, batch.rows, size),
        TOP_K=top_k,
        RANK=rank,
        PLACES=triton.next_power_of_2(top_k),
        SPAN=triton.next_power_of_2(rank),
        SLICES=triton.next_power_of_2(triton.cdiv(size, tiling["BLOCK"])),
        **tiling,
    )
