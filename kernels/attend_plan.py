"""Cuts each row's keys into parts, and lists the tasks that compute the parts of neighbouring rows.

A row's keys are numbered by position, ancestors included, and lie in tiles at fixed positions. Its *tail*
is the last tiles, as far back as a draft could reach. The *prefix* before that is cut into contiguous
*splits*, at the multiples of a stride that grows with the context. Each split and the tail is a *part*,
with a softmax of its own, and the parts are merged in their order. All of this depends on the row's position
alone, so a row gets the same bits in a prompt, in a tree and by itself.

A *task* reads some keys once, for all the rows that see them. Rows of one request and stride form a *run*,
and share its splits. They share a tail if their keys are in place, as in a prompt, a chain or a block.
Any other node of a tree shares the tail of its last descendant.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from specfast.kernels.common import ANCESTORS, BASE, FIELDS, NODES, POSITION, REQ_INDEX

FAR = tl.constexpr(1 << 30)  # beyond every position
_COMPARED = tl.constexpr(16)  # Each row is compared with so many others at a time. More would spill.


class Extents(NamedTuple):
    """Says how the keys of each of some rows are cut."""

    start: tl.tensor  # The first position that the row sees.
    tail: tl.tensor  # The first position of its tail.
    stop: tl.tensor  # The position behind the last that it sees.
    stride: tl.tensor
    splits: tl.tensor  # The number of splits in its prefix.


class Plan(NamedTuple):
    """Numbers the tasks of some rows. Those for prefixes come first."""

    first_task: tl.tensor  # for each row. Its later splits have the tasks that follow.
    tail_task: tl.tensor  # for each row, or -1 for one that has no task
    prefix_tasks: tl.tensor
    tasks: tl.tensor


class Task(NamedTuple):
    part: tl.tensor  # for each row: which of its parts the task computes
    start: tl.tensor  # for each row: the range of that part's positions, or FAR to 0 if the row is not served
    stop: tl.tensor
    row: tl.tensor  # This points to the row on whose path the keys lie.
    # The tiles of the body, which all rows see whole. An empty body is at the first tile.
    body_start: tl.tensor
    body_stop: tl.tensor
    stride: tl.tensor  # in tiles


@triton.jit
def _path(ancestors: tl.tensor) -> tl.tensor:
    """Returns a row's ancestors, or 0 if each of their keys is in the entry of its position."""
    return tl.where((ancestors & (ancestors + 1)) == 0, 0, ancestors)


@triton.jit
def _bits_set(x: tl.tensor) -> tl.tensor:
    x -= (x >> 1) & 0x5555555555555555
    x = (x & 0x3333333333333333) + ((x >> 2) & 0x3333333333333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F
    return ((x * 0x0101010101010101) >> 56).to(tl.int32)


@triton.jit
def extents_of(
    row: tl.tensor,  # a vector of pointers
    live: tl.tensor,
    window: tl.tensor,
    TILE: tl.constexpr,
    SHORTEST: tl.constexpr,  # Every stride is a multiple of this.
    SPLITS: tl.constexpr,  # A prefix has at most so many, or with a window one more.
) -> Extents:
    """Cuts the rows' keys. A row that is not live has none."""
    position = tl.load(row + POSITION, live, other=0).to(tl.int32)
    base = tl.load(row + BASE, live, other=0).to(tl.int32)
    stop = base + _bits_set(tl.load(row + ANCESTORS, live, other=0))
    start = tl.maximum(position + 1 - window, 0)
    tail = tl.maximum(position // TILE * TILE - NODES, start)
    stride = tl.maximum(tl.cdiv(tl.minimum(tail, window), SPLITS * SHORTEST), 1) * SHORTEST
    splits = tl.where(start < tail, tl.cdiv(tail, stride) - start // stride, 0)
    return Extents(start, tail, stop, stride, splits)


@triton.jit
def _down(x: tl.tensor, some: tl.tensor) -> tl.tensor:
    """Returns some of a vector's elements as a column."""
    return (x if some.shape[0] == x.shape[0] else tl.gather(x, some, 0))[:, None]


@triton.jit
def plan_tasks(row: tl.tensor, live: tl.tensor, extents: Extents, FOLD: tl.constexpr) -> Plan:
    """With FOLD, a run's whole prefix is one task, and only the runs of this worker count."""
    ROWS: tl.constexpr = live.shape[0]
    index = tl.arange(0, ROWS)
    req_index = tl.load(row + REQ_INDEX, live, other=-1).to(tl.int32)
    path = _path(tl.load(row + ANCESTORS, live, other=0))
    first_split = extents.start // extents.stride
    splits_start = tl.where(extents.splits > 0, first_split, FAR)
    splits_stop = tl.where(extents.splits > 0, first_split + extents.splits, 0)

    # Each row finds its run's first row and range of splits, and the last row whose tail contains its own.
    leader = index
    leaf = index
    run_start = splits_start
    run_stop = splits_stop
    # Behind a loop that is not unrolled, Triton forgets that the keys are aligned, and loads them one by one.
    for first in tl.static_range(0, ROWS, _COMPARED):
        others = first + tl.arange(0, min(ROWS, _COMPARED))
        same_run = (_down(req_index, others) == req_index) & (_down(extents.stride, others) == extents.stride)
        other_path = _down(path, others)
        on_path = ((other_path & path) == path) & ((other_path == 0) == (path == 0))
        leader = tl.minimum(leader, tl.min(tl.where(same_run, others[:, None], ROWS), 0))
        leaf = tl.maximum(leaf, tl.max(tl.where(same_run & on_path, others[:, None], 0), 0))
        run_start = tl.minimum(run_start, tl.min(tl.where(same_run, _down(splits_start, others), FAR), 0))
        run_stop = tl.maximum(run_stop, tl.max(tl.where(same_run, _down(splits_stop, others), 0), 0))

    if FOLD:
        run = tl.gather(tl.cumsum((leader == index).to(tl.int32), 0), leader, 0) - 1
        live &= run % tl.num_programs(0) == tl.program_id(0)
        run_tasks = tl.minimum(run_stop, 1)
        skipped = 0
    else:
        run_tasks = tl.maximum(run_stop - run_start, 0)
        skipped = first_split - run_start
    led = tl.where(live & (leader == index), run_tasks, 0)
    first_task = tl.gather(tl.cumsum(led, 0) - led, leader, 0) + skipped
    prefix_tasks = tl.sum(led)
    is_leaf = (live & (leaf == index)).to(tl.int32)
    tail_task = tl.where(live, prefix_tasks + tl.gather(tl.cumsum(is_leaf, 0), leaf, 0) - 1, -1)
    return Plan(first_task, tail_task, prefix_tasks, prefix_tasks + tl.sum(is_leaf))


@triton.jit
def task_of(
    number: tl.tensor, rows: tl.tensor, plan: Plan, extents: Extents, TILE: tl.constexpr, FOLD: tl.constexpr
) -> Task:
    """Describes one of a plan's tasks. `rows` points to the first row."""
    part = number - plan.first_task
    in_prefix = (part >= 0) & (part < extents.splits)
    start = extents.start
    stop = extents.tail
    if FOLD:
        in_prefix &= part == 0
    else:
        boundary = (start // extents.stride + part) * extents.stride
        start = tl.maximum(start, boundary)
        stop = tl.minimum(stop, boundary + extents.stride)
    in_tail = plan.tail_task == number
    start = tl.where(in_tail, extents.tail, tl.where(in_prefix, start, FAR))
    stop = tl.where(in_tail, extents.stop, tl.where(in_prefix, stop, 0))
    part = tl.where(in_tail, extents.splits, part)

    served = stop > 0
    last = tl.max(tl.where(served, tl.arange(0, served.shape[0]), 0))  # Its path contains the others'.
    is_tail = number >= plan.prefix_tasks
    body_start = tl.cdiv(tl.max(tl.where(served, start, 0)), TILE)
    body_stop = tl.min(tl.where(served, stop, tl.max(stop))) // TILE
    no_body = is_tail | (body_start >= body_stop)
    body_start = tl.where(no_body, tl.min(start) // TILE, body_start)
    body_stop = tl.where(no_body, body_start, body_stop)
    stride = tl.where(is_tail, FAR, tl.min(tl.where(served, extents.stride // TILE, FAR)))
    return Task(part, start, stop, rows + last * FIELDS, body_start, body_stop, stride)


@triton.jit
def path_of(row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the position from which a row's keys may be out of place, and the node at each depth."""
    ancestors = tl.load(row + ANCESTORS)
    base = tl.where(_path(ancestors) == 0, FAR, tl.load(row + BASE).to(tl.int32))
    depth = tl.arange(0, NODES)
    counted = tl.cumsum(((ancestors >> depth) & 1).to(tl.int32), 0)
    return base, tl.sum((counted[:, None] <= depth[None, :]).to(tl.int32), 0)


@triton.jit
def entries_of(positions: tl.tensor, base: tl.tensor, nodes: tl.tensor) -> tl.tensor:
    """Returns the cache entries that hold the keys of these positions on a path."""
    depth = tl.minimum(tl.maximum(positions - base, 0), NODES - 1)
    return tl.minimum(positions, base) + tl.gather(nodes, depth, 0)
