"""Draws the target's token after every node at once, and then walks down each tree."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.state import ForwardBatch, Sampler
from specfast.kernels.common import (
    ANCESTORS,
    FIELDS,
    INVALID,
    NODE,
    NODES,
    NOISE_POSITION,
    OFF_PATH,
    REQ_INDEX,
    Scratch,
    begin,
    launch,
)
from specfast.kernels.distribution import (
    REJECTION,
    SETTINGS,
    TEMPERATURE,
    apply_filters,
    exp_sum,
    proposal,
    score_rows,
)
from specfast.kernels.noise import DRAW, REDRAW, TEST, add_gumbel, noise_key, uniform
from specfast.kernels.ranking import argmax


@triton.jit
def _tree(rows: tl.tensor, root: tl.tensor, outputs: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns which nodes of the tree at row `root` exist, and the ancestors of each one's parent."""
    nodes = tl.arange(0, NODES)
    row = rows + (root + nodes) * FIELDS
    exists = tl.load(row + NODE, root + nodes < outputs, other=-1) == nodes
    node_bit = tl.full([NODES], 1, tl.int64) << nodes
    return exists, tl.where(exists, tl.load(row + ANCESTORS, exists) ^ node_bit, 0)


@triton.jit
def _keep_excess(x: tl.tensor, q: tl.tensor, total: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Turns the scores of p into those of max(0, p - q), unless rounding has left nothing of that."""
    most = tl.full([BLOCK], 0, tl.float32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        excess = tl.exp(tl.load(x + ids, ids < size)) / total - tl.load(q + ids, ids < size)
        most = tl.maximum(most, tl.where(ids < size, excess, 0.0))
    if tl.max(most) > 0:
        for start in range(0, size, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            excess = tl.exp(tl.load(x + ids, ids < size)) / total - tl.load(q + ids, ids < size)
            tl.debug_barrier()
            tl.store(x + ids, tl.log(tl.maximum(excess, 0.0)), ids < size)
        tl.debug_barrier()


@triton.jit
def _draw(
    scratch: tl.tensor,  # [rows, size]
    finalists: tl.tensor,
    summaries: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    seeds: tl.tensor,
    proposals: tl.tensor,
    size: tl.tensor,
    drafts: tl.tensor,
    drawn: tl.tensor,  # [rows]
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0).to(tl.int64)
    if r < tl.load(outputs):
        row = rows + r * FIELDS
        req_index = tl.load(row + REQ_INDEX)
        seed = tl.load(seeds + req_index)
        position = tl.load(row + NOISE_POSITION)
        x = scratch + r * size
        valid = apply_filters(
            x, finalists, summaries, r, settings + req_index * SETTINGS, size, BLOCK, SLICES
        )

        token = tl.full([], OFF_PATH, tl.int64)
        if tl.load(settings + req_index * SETTINGS + TEMPERATURE) > 0:
            node = tl.load(row + NODE)
            _, parents = _tree(rows, r - node, tl.load(outputs))
            child = tl.min(tl.where(parents == tl.load(row + ANCESTORS), tl.arange(0, NODES), NODES))
            tested = (tl.load(settings + req_index * SETTINGS + REJECTION) != 0) & (child < NODES)
            if tested:
                q = proposal(proposals, req_index, node, size)
                drafted = tl.load(drafts + req_index * NODES + child)
                total = exp_sum(x, size, 0.0, BLOCK)
                first, second = noise_key(seed, position, TEST)
                draw = uniform(first, second, tl.full([], 0, tl.int32))
                if draw * tl.load(q + drafted) < tl.exp(tl.load(x + drafted)) / total:
                    token = drafted
                else:
                    _keep_excess(x, q, total, size, BLOCK)
            if token == OFF_PATH:
                add_gumbel(x, seed, position, tl.where(tested, REDRAW, DRAW), size, None, BLOCK)
        if token == OFF_PATH:
            token = argmax(x, size, BLOCK)
        tl.store(drawn + r, tl.where(valid, token, INVALID))


@triton.jit
def _walk(
    drawn: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    drafts: tl.tensor,
    chosen: tl.tensor,
    seen: tl.tensor,
    size: tl.tensor,
) -> None:
    """Follows the drawn tokens down each tree. The program of a root does the work for its tree."""
    begin()
    root = tl.program_id(0)
    live = tl.load(outputs)
    if tl.load(rows + root * FIELDS + NODE, root < live, other=-1) == 0:
        nodes = tl.arange(0, NODES)
        exists, parents = _tree(rows, root, live)
        req_index = tl.load(rows + root * FIELDS + REQ_INDEX)
        drafted = tl.load(drafts + req_index * NODES + nodes)
        path = tl.full([NODES], OFF_PATH, tl.int64)
        node = tl.full([], 0, tl.int32)
        while node < NODES:
            token = tl.load(drawn + root + node)
            path = tl.where(nodes == node, token, path)
            follows = (parents == tl.load(rows + (root + node) * FIELDS + ANCESTORS)) & (drafted == token)
            node = tl.min(tl.where(follows, nodes, NODES))
        tl.store(chosen + root + nodes, path, exists)
        counts = seen + req_index * size + path
        counted = tl.load(counts, path >= 0) + 2 * tl.sum((path[:, None] == path[None, :]).to(tl.int32), 1)
        tl.debug_barrier()
        tl.store(counts, counted, path >= 0)  # The nodes that share a token store the same count.


def accept(scratch: Scratch, logits: Tensor, batch: ForwardBatch, sampler: Sampler) -> None:
    grid = (len(logits),)
    drawn = scratch.get("drawn", max(batch.max_outputs, len(logits)), dtype=torch.int64)
    arguments, constants = score_rows(scratch, logits, batch, sampler, masked=True)
    launch(_draw, grid, *arguments, batch.drafts, drawn, **constants)
    tree = batch.outputs, batch.rows, batch.drafts, batch.chosen
    launch(_walk, grid, drawn, *tree, sampler.seen, sampler.seen.shape[1], num_warps=2)
