"""The op `recur`, in three launches: the delta rule's inputs, its serial scan, and the gated norm.

Each is one compiled kernel for prompts, trees and commits, so a token gets the same bits by every route.
The usual chunked form of the delta rule would not give that.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import DeltaRule
from specfast.backends.state import ForwardBatch, StateCache
from specfast.kernels.common import Scratch, begin, launch, narrow
from specfast.kernels.recur_inputs import TILE_HEADS, padded, recur_inputs
from specfast.kernels.recur_plan import LEVELS, LINK_FIELDS, PLAN_FIELDS
from specfast.kernels.recur_scan import COLUMNS, recur_scan

# The grids stop growing at these sizes, and programs then take several rows or requests in turn. That bounds
# the stacks, and the cost of a launch in which few of many request slots have rows.
_INPUT_PROGRAMS = 1024
_SCAN_PROGRAMS = 2048  # An H100 has the registers to run this many at once.
_NORM_HEADS = tl.constexpr(8)  # A program norms this many heads of one row.


@dataclass(frozen=True)
class _Shape:
    """The sizes of a layer, which the kernels take as one constant."""

    key_heads: int
    heads: int  # The number of value heads.
    group: int  # This many value heads share a key head.
    key_dim: int
    value_dim: int
    taps: int
    key_width: int
    value_width: int
    channels: int  # The convolution has the queries, the keys and the values.
    width: int  # The length of a row of the op's input.
    matrix: int  # A head's state starts with a matrix of this many numbers.
    recent: int  # For each tap, it then has this many recent inputs.
    state: int
    key_tiles: int  # The tiles of a row's queries and keys.
    tiles: int  # Those and the tiles of its values.


def _shape_of(rule: DeltaRule) -> _Shape:
    heads = rule.decay.shape[1]
    value_dim = len(rule.norm.gain)
    taps, channels = rule.taps.shape
    matrix = rule.key_dim * value_dim
    recent = 2 * rule.key_dim + value_dim
    key_tiles = triton.cdiv(2 * rule.key_heads, TILE_HEADS.value)
    return _Shape(
        key_heads=rule.key_heads,
        heads=heads,
        group=heads // rule.key_heads,
        key_dim=rule.key_dim,
        value_dim=value_dim,
        taps=taps,
        key_width=rule.key_heads * rule.key_dim,
        value_width=heads * value_dim,
        channels=channels,
        width=channels + heads * (value_dim + 2),
        matrix=matrix,
        recent=recent,
        state=matrix + taps * recent,
        key_tiles=key_tiles,
        tiles=key_tiles + triton.cdiv(heads, TILE_HEADS.value),
    )


@triton.jit(do_not_specialize_on_alignment=["count"])
def recur_norm(
    reads: tl.tensor,  # [rows, heads, value_dim]
    x: tl.tensor,  # [rows, width]
    gain: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,  # [rows, heads, value_dim]
    SHAPE: tl.constexpr,
) -> None:
    begin()
    row = tl.program_id(0)
    if row < tl.load(count):
        head = tl.program_id(1) * _NORM_HEADS + tl.arange(0, _NORM_HEADS)[:, None]
        dim = tl.arange(0, padded(SHAPE.value_dim))[None, :]
        mask = (head < SHAPE.heads) & (dim < SHAPE.value_dim)
        channel = head * SHAPE.value_dim + dim
        read = tl.load(reads + row * SHAPE.value_width + channel, mask, other=0)
        gate = tl.load(x + row * SHAPE.width + SHAPE.channels + channel, mask, other=0).to(tl.float32)
        read *= tl.rsqrt(tl.sum(read * read, 1, keep_dims=True) / SHAPE.value_dim + eps)
        read *= tl.load(gain + dim, dim < SHAPE.value_dim, other=0)
        y = narrow(read * gate / (1 + tl.exp(-gate)), out.dtype.element_ty)
        tl.store(out + row * SHAPE.value_width + channel, y, mask)


def recur(
    scratch: Scratch,
    x: Tensor,
    rule: DeltaRule,
    cache: StateCache,
    layer: int,
    batch: ForwardBatch,
    out: Tensor,
    commit: bool = False,
) -> None:
    shape = _shape_of(rule)
    states = cache.states[layer]
    head_programs = triton.cdiv(shape.value_dim, COLUMNS.value) + 1
    teams = min(batch.max_batch, max(_SCAN_PROGRAMS // (head_programs * shape.heads), 1))
    plans = scratch.get("recurrent plans", batch.max_batch, PLAN_FIELDS.value, dtype=torch.int32)
    links = scratch.get("recurrent links", batch.max_rows, LINK_FIELDS.value, dtype=torch.int32)
    windows = scratch.get("recurrent windows", batch.max_rows, shape.taps, dtype=torch.int32)
    qkv = scratch.get("recurrent qkv", batch.max_rows, shape.channels)
    gates = scratch.get("recurrent gates", batch.max_rows, shape.heads, 2)
    reads = scratch.get("recurrent reads", batch.max_rows, shape.value_width)
    stacks = scratch.get("recurrent stacks", teams, LEVELS.value, shape.heads, shape.matrix)
    launch(
        recur_inputs,
        (batch.max_batch + min(len(x) * shape.tiles, _INPUT_PROGRAMS),),
        *(
            x,
            rule.taps,
            rule.decay,
            states,
            cache.slots,
            batch.count,
            batch.outputs,
            batch.rows,
            batch.chosen,
        ),
        *(plans, links, windows, qkv, gates, batch.max_batch, int(commit)),
        SHAPE=shape,
        num_warps=TILE_HEADS.value,
        num_stages=1,
    )
    launch(
        recur_scan,
        (head_programs, shape.heads, min(teams, len(x))),
        *(
            x,
            batch.rows,
            cache.slots,
            plans,
            links,
            windows,
            qkv,
            gates,
            states,
            stacks,
            reads,
            batch.max_batch,
        ),
        SHAPE=shape,
        num_warps=1,
        num_stages=1,
    )
    if not commit:
        grid = len(x), triton.cdiv(shape.heads, _NORM_HEADS.value)
        launch(
            recur_norm, grid, reads, x, rule.norm.gain, float(rule.norm.eps), batch.count, out, SHAPE=shape
        )
