"""The inputs of the delta rule, for all rows side by side: the convolution, the L2 norms and the gates."""

import triton
import triton.language as tl

from specfast.kernels.common import ANCESTORS, FIELDS, NODE, NODES, OFF_PATH, POSITION, REQ_INDEX, begin
from specfast.kernels.recur_plan import (
    FIRST_ROW,
    KEPT_ROW,
    NO_ROW,
    OWN,
    PLAN_FIELDS,
    SLOT_FIELDS,
    SNAPSHOT_ROW,
    SOURCE,
    plan_commit,
    plan_pass,
    rows_of,
)

TILE_HEADS = tl.constexpr(4)  # A tile has this many heads of one row, one for each warp.


@triton.constexpr_function
def padded(size: int, least: int = 1) -> int:
    """Returns the power of two that holds this size."""
    return max(1 << (size - 1).bit_length(), least)


@triton.jit
def _previous(
    rows: tl.tensor, row: tl.tensor, outputs: tl.tensor, count: tl.tensor, commit: tl.tensor
) -> tl.tensor:
    """Returns the row of the token before this row's, or NO_ROW if the state has already seen that token."""
    previous = tl.full([], NO_ROW, tl.int32)
    if row != NO_ROW:
        fields = rows + row * FIELDS
        node = tl.load(fields + NODE).to(tl.int32)
        req_index = tl.load(fields + REQ_INDEX).to(tl.int32)
        same_request = tl.load(fields - FIELDS + REQ_INDEX, row > 0, other=-1) == req_index
        if node > 0:
            nodes = tl.arange(0, NODES)
            is_ancestor = (((tl.load(fields + ANCESTORS) >> nodes) & 1) == 1) & (nodes < node)
            parent = tl.max(tl.where(is_ancestor, nodes, 0))
            previous = tl.where((commit != 0) & (parent == 0), NO_ROW, row - node + parent)
        elif same_request & (row != outputs):
            previous = row - 1
        elif row < outputs:
            first_prefill, prefill, _ = rows_of(rows, req_index, outputs, count)
            previous = tl.where(prefill > 0, first_prefill + prefill - 1, NO_ROW)
    return previous


@triton.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    recent: tl.tensor,
    mask: tl.tensor,
    window: tl.tuple,
    position: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Returns the activated convolution of a tile of channels.

    The pointers are to those channels in the first row of the inputs, of the taps and of the state's
    recent inputs. `window` has the row of the token itself, and then those of the tokens before it.
    """
    TAPS: tl.constexpr = SHAPE.taps
    y = tl.zeros(mask.shape, tl.float32)
    for back in tl.static_range(TAPS):
        # With masks in place of a branch, the loads of all taps are in flight together.
        in_pass = window[back] != NO_ROW
        in_state = (window[back] == NO_ROW) & (position >= back)
        ring_row = (position + TAPS - back) % TAPS
        from_pass = tl.load(x + window[back] * SHAPE.width, tl.where(in_pass, mask, False), other=0)
        from_state = tl.load(recent + ring_row * SHAPE.recent, tl.where(in_state, mask, False), other=0)
        inputs = tl.where(in_pass, from_pass.to(tl.float32), from_state)
        y = tl.fma(inputs, tl.load(taps + (TAPS - 1 - back) * SHAPE.channels, mask, other=0), y)
    return y / (1 + tl.exp(-y))


@triton.jit
def _queries_and_keys(
    x: tl.tensor,
    taps: tl.tensor,
    recent: tl.tensor,
    qkv: tl.tensor,
    window: tl.tuple,
    position: tl.tensor,
    tile: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    head = tile * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]  # The key heads follow the query heads.
    dim = tl.arange(0, padded(SHAPE.key_dim))[None, :]
    mask = (head < 2 * SHAPE.key_heads) & (dim < SHAPE.key_dim)
    channel = head * SHAPE.key_dim + dim
    is_query = head < SHAPE.key_heads
    value_head = head % SHAPE.key_heads * SHAPE.group  # Each of the group has these inputs in its state.
    recent += value_head * SHAPE.state + tl.where(is_query, 0, SHAPE.key_dim) + dim
    y = _convolve(x + channel, taps + channel, recent, mask, window, position, SHAPE)
    y *= tl.rsqrt((tl.sum(y * y, 1, keep_dims=True) + 1e-6) * tl.where(is_query, SHAPE.key_dim, 1))
    tl.store(qkv + window[0] * SHAPE.channels + channel, y, mask)


@triton.jit
def _values(
    x: tl.tensor,
    taps: tl.tensor,
    recent: tl.tensor,
    qkv: tl.tensor,
    window: tl.tuple,
    position: tl.tensor,
    tile: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    head = tile * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dim = tl.arange(0, padded(SHAPE.value_dim))[None, :]
    mask = (head < SHAPE.heads) & (dim < SHAPE.value_dim)
    channel = 2 * SHAPE.key_width + head * SHAPE.value_dim + dim
    recent += head * SHAPE.state + 2 * SHAPE.key_dim + dim
    y = _convolve(x + channel, taps + channel, recent, mask, window, position, SHAPE)
    tl.store(qkv + window[0] * SHAPE.channels + channel, y, mask)


@triton.jit
def _gates(
    x: tl.tensor, decay: tl.tensor, gates: tl.tensor, row: tl.tensor, tile: tl.tensor, SHAPE: tl.constexpr
) -> None:
    head = tile * TILE_HEADS + tl.arange(0, TILE_HEADS)
    mask = head < SHAPE.heads
    logits = x + row * SHAPE.width + SHAPE.channels + SHAPE.value_width + head
    strength = 1 / (1 + tl.exp(-tl.load(logits, mask, other=0).to(tl.float32)))
    time = tl.load(logits + SHAPE.heads, mask, other=0).to(tl.float32)
    time += tl.load(decay + SHAPE.heads + head, mask, other=0)
    # This is a softplus. Below -8, adding one would lose most of the exponential's bits.
    time = tl.where(time < -8, tl.exp(time), tl.maximum(time, 0) + tl.log(1 + tl.exp(-tl.abs(time))))
    rate = tl.exp(tl.load(decay + head, mask, other=0))
    tl.store(gates + (row * SHAPE.heads + head) * 2, tl.exp(-rate * time), mask)
    tl.store(gates + (row * SHAPE.heads + head) * 2 + 1, strength, mask)


@triton.jit(do_not_specialize=["max_batch", "commit"], do_not_specialize_on_alignment=["count", "outputs"])
def recur_inputs(
    x: tl.tensor,  # [rows, width]
    taps: tl.tensor,  # [taps, channels]
    decay: tl.tensor,  # [2, heads]
    states: tl.tensor,  # [slots, heads, state]
    slots: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    chosen: tl.tensor,
    plans: tl.tensor,  # [max_batch, PLAN_FIELDS]
    links: tl.tensor,  # [rows, LINK_FIELDS]
    windows: tl.tensor,  # [rows, taps]
    qkv: tl.tensor,  # [rows, channels]
    gates: tl.tensor,  # [rows, heads, 2]: the factor that decays the state, and the write strength
    max_batch: tl.tensor,
    commit: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The first `max_batch` programs each plan a request, which saves a launch. The others share the rows."""
    begin()
    TAPS: tl.constexpr = SHAPE.taps
    KEY_TILES: tl.constexpr = SHAPE.key_tiles
    TILES: tl.constexpr = SHAPE.tiles
    program = tl.program_id(0)
    output_rows = tl.load(outputs).to(tl.int32)
    live_rows = tl.where(commit != 0, output_rows, tl.load(count).to(tl.int32))
    if program < max_batch:
        own_slots = slots + program * SLOT_FIELDS
        if commit != 0:
            first, kept, snapshot = plan_commit(rows, output_rows, chosen, program, own_slots, links)
        else:
            first, kept, snapshot = plan_pass(rows, output_rows, live_rows, program, own_slots, links)
        tl.store(plans + program * PLAN_FIELDS + FIRST_ROW, first)
        tl.store(plans + program * PLAN_FIELDS + KEPT_ROW, kept)
        tl.store(plans + program * PLAN_FIELDS + SNAPSHOT_ROW, snapshot)
        return

    # Few rows have a program for each tile. With many, a program finds a row's window once for all its tiles.
    programs = tl.num_programs(0) - max_batch
    parts = tl.minimum(tl.maximum(programs // tl.maximum(live_rows, 1), 1), TILES)
    for item in range(program - max_batch, live_rows * parts, programs):
        row = item // parts
        fields = rows + row * FIELDS
        is_drafted = tl.load(fields + NODE) > 0
        if (commit == 0) | (tl.load(chosen + row, is_drafted, other=OFF_PATH) != OFF_PATH):
            window: tl.tuple = (row,)
            for back in tl.static_range(1, TAPS):
                window += (_previous(rows, window[back - 1], output_rows, live_rows, commit),)
            for back in tl.static_range(TAPS):
                tl.store(windows + row * TAPS + back, window[back], item % parts == 0)
            position = tl.load(fields + POSITION).to(tl.int32)
            request_slots = slots + tl.load(fields + REQ_INDEX) * SLOT_FIELDS
            slot = tl.load(request_slots + tl.where(commit != 0, OWN, SOURCE))
            recent = states + slot * SHAPE.heads * SHAPE.state + SHAPE.matrix

            for tile in range(item % parts, TILES, parts):
                if tile < KEY_TILES:
                    _queries_and_keys(x, taps, recent, qkv, window, position, tile, SHAPE)
                else:
                    _values(x, taps, recent, qkv, window, position, tile - KEY_TILES, SHAPE)
                    _gates(x, decay, gates, row, tile - KEY_TILES, SHAPE)
