"""The gated delta rule, token by token. A program keeps one value head of one request in its registers.

Each leaf of a tree has its path run again from the root's state. Prompts, trees and commits all go through
one loop of one compiled kernel, so a token gets the same bits by every route.
"""

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends import state
from specfast.backends.base import DeltaRule
from specfast.kernels.common import (
    ANCESTORS,
    FIELDS,
    NODE,
    NODES,
    OFF_PATH,
    POSITION,
    REQ_INDEX,
    Scratch,
    begin,
    launch,
    narrow,
)

_SLOTS = tl.constexpr(len(state.StateSlots._fields))
_SOURCE, _OWN, _SNAPSHOT, _SNAPSHOT_LENGTH = map(tl.constexpr, range(_SLOTS.value))
_WARPS = 8
_SEARCH = tl.constexpr(256)  # This many rows are searched at a time.


@triton.jit
def _rows_of(rows: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the first of the request's rows, which are neighbours, and the numbers of roots and others."""
    first = stop
    roots = 0
    nodes = 0
    for block in range(start, stop, _SEARCH):
        r = block + tl.arange(0, _SEARCH)
        of_request = tl.load(rows + r * FIELDS + REQ_INDEX, r < stop, other=-1) == tl.program_id(0)
        drafted = tl.load(rows + r * FIELDS + NODE, of_request, other=0) > 0
        first = tl.minimum(first, tl.min(tl.where(of_request, r, stop)))
        roots += tl.sum((of_request & ~drafted).to(tl.int32))
        nodes += tl.sum(drafted.to(tl.int32))
    return first, roots, nodes


@triton.jit
def _mix(
    recent: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    position: tl.tensor,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Adds a token's channels to the recent inputs, and returns those and the activated convolution."""
    ring = tl.arange(0, recent.shape[0])[:, None]
    dims = tl.arange(0, recent.shape[1])[None, :]
    recent = tl.where(ring == position % TAPS, tl.load(x + dims, dims < SIZE, other=0).to(tl.float32), recent)
    tap = (ring + TAPS - 1 - position % TAPS) % TAPS
    y = tl.sum(recent * tl.load(taps + tap * CHANNELS + dims, (ring < TAPS) & (dims < SIZE), other=0), 0)
    return recent, y / (1 + tl.exp(-y))


@triton.jit
def _grid(ROWS: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets of a rectangle within a state, padded to powers of two, and which of them exist."""
    rows = tl.arange(0, _span(ROWS))[:, None]
    dims = tl.arange(0, _span(SIZE))[None, :]
    return rows * STRIDE + dims, (rows < ROWS) & (dims < SIZE)


@triton.constexpr_function
def _span(size: int) -> int:
    """Returns the power of two that holds this size, and at least one row for each warp.

    With fewer, the recent inputs would make the compiler hold the matrix in two layouts.
    """
    return max(1 << (size - 1).bit_length(), _WARPS)


@triton.jit
def _load(
    source: tl.tensor, exists: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    at, inside = _grid(ROWS, SIZE, STRIDE)
    return tl.where(exists, tl.load(source + at, inside, other=0), 0)


@triton.jit
def _store(
    to: tl.tensor,
    matrix: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    tl.debug_barrier()
    at, inside = _grid(KEY, VALUE, VALUE)
    tl.store(to + at, matrix, inside)
    of_keys, key_inside = _grid(TAPS, KEY, 2 * KEY + VALUE)
    tl.store(to + KEY * VALUE + of_keys, queries, key_inside)
    tl.store(to + KEY * VALUE + KEY + of_keys, keys, key_inside)
    of_values, value_inside = _grid(TAPS, VALUE, 2 * KEY + VALUE)
    tl.store(to + KEY * VALUE + 2 * KEY + of_values, values, value_inside)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["commit"], do_not_specialize_on_alignment=["count", "outputs"])
def _recur(
    x: tl.tensor,  # [rows, WIDTH]
    taps: tl.tensor,  # [TAPS, CHANNELS]
    decay: tl.tensor,  # [2, HEADS]
    gain: tl.tensor,
    eps: tl.tensor,
    states: tl.tensor,  # [slots, HEADS, STATE]
    slots: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,  # [rows, HEADS, VALUE]
    commit: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    begin()
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    WIDTH: tl.constexpr = CHANNELS + HEADS * (VALUE + 2)
    STATE: tl.constexpr = KEY * VALUE + TAPS * (2 * KEY + VALUE)
    head = tl.program_id(1)
    slot = slots + tl.program_id(0) * _SLOTS
    with_logits = tl.load(outputs).to(tl.int32)
    early, prefill, _ = _rows_of(rows, with_logits, tl.load(count).to(tl.int32))
    first, roots, nodes = _rows_of(rows, with_logits * 0, with_logits)
    node = tl.arange(0, NODES)
    in_tree = (node > 0) & (node <= nodes)
    ancestors = tl.load(rows + (first + node) * FIELDS + ANCESTORS, in_tree, other=0)
    accepted = tl.load(chosen + first + node, in_tree, other=OFF_PATH) != OFF_PATH
    last_accepted = tl.max(tl.where(accepted, node, 0))

    # Turn 0 runs the roots. Each later one runs the path to that node, if it is a leaf or the last accepted.
    # What the compiler would hoist out of these loops takes up to 40 more registers.
    for turn in tl.range(1 + nodes, disable_licm=True):
        below = tl.sum((ancestors >> turn) & 1)
        wanted = tl.where(
            turn == 0,
            (commit == 0) & (prefill + roots > 0),
            tl.where(commit != 0, turn == last_accepted, below == 1),
        )
        if wanted:
            tl.debug_barrier()  # Paths that share a node write its output again.
            keeps = (turn == 0) | (commit != 0)
            path = tl.sum(tl.where(node == turn, ancestors, 0))
            start = tl.load(rows + tl.where(prefill > 0, early, first) * FIELDS + POSITION)
            source = states + (tl.load(slot + tl.where(turn == 0, _SOURCE, _OWN)) * HEADS + head) * STATE
            exists = (turn > 0) | (start > 0)
            matrix = _load(source, exists, KEY, VALUE, VALUE)
            queries = _load(source + KEY * VALUE, exists, TAPS, KEY, 2 * KEY + VALUE)
            keys = _load(source + KEY * VALUE + KEY, exists, TAPS, KEY, 2 * KEY + VALUE)
            values = _load(source + KEY * VALUE + 2 * KEY, exists, TAPS, VALUE, 2 * KEY + VALUE)

            for i in tl.range(tl.where(turn == 0, prefill + roots, turn), disable_licm=True):
                if (turn == 0) | ((path >> tl.minimum(i + 1, NODES - 1)) & 1 == 1):
                    r = tl.where(
                        turn > 0, first + i + 1, tl.where(i < prefill, early + i, first + i - prefill)
                    )
                    position = tl.load(rows + r * FIELDS + POSITION).to(tl.int32)
                    x_row = x + r * WIDTH
                    of_query = head // (HEADS // KEY_HEADS) * KEY
                    of_key = of_query + KEY_HEADS * KEY
                    of_value = 2 * KEY_HEADS * KEY + head * VALUE
                    queries, query = _mix(
                        queries, x_row + of_query, taps + of_query, position, KEY, TAPS, CHANNELS
                    )
                    keys, key = _mix(keys, x_row + of_key, taps + of_key, position, KEY, TAPS, CHANNELS)
                    values, value = _mix(
                        values, x_row + of_value, taps + of_value, position, VALUE, TAPS, CHANNELS
                    )
                    query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
                    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)

                    logits = x_row + CHANNELS + HEADS * VALUE + head
                    time = tl.load(logits + HEADS).to(tl.float32) + tl.load(decay + HEADS + head)
                    # Below -8, adding one would lose most of the exponential's bits.
                    time = tl.where(
                        time < -8, tl.exp(time), tl.maximum(time, 0) + tl.log(1 + tl.exp(-tl.abs(time)))
                    )
                    matrix *= tl.exp(-tl.exp(tl.load(decay + head)) * time)
                    change = (value - tl.sum(matrix * key[:, None], 0)) / (
                        1 + tl.exp(-tl.load(logits).to(tl.float32))
                    )
                    matrix += key[:, None] * change[None, :]

                    if commit == 0:
                        read = tl.sum(matrix * query[:, None], 0)
                        dims = tl.arange(0, _span(VALUE))
                        inside = dims < VALUE
                        gate = tl.load(x_row + CHANNELS + head * VALUE + dims, inside, other=0).to(tl.float32)
                        read *= tl.rsqrt(tl.sum(read * read) / VALUE + eps) * tl.load(gain + dims, inside)
                        y = narrow(read * gate / (1 + tl.exp(-gate)), out.dtype.element_ty)
                        tl.store(out + (r * HEADS + head) * VALUE + dims, y, inside)
                    if keeps & (position + 1 == tl.load(slot + _SNAPSHOT_LENGTH)):
                        copy = states + (tl.load(slot + _SNAPSHOT) * HEADS + head) * STATE
                        _store(copy, matrix, queries, keys, values, KEY, VALUE, TAPS)
            if keeps:
                kept = states + (tl.load(slot + _OWN) * HEADS + head) * STATE
                _store(kept, matrix, queries, keys, values, KEY, VALUE, TAPS)


def recur(
    scratch: Scratch,
    x: Tensor,
    rule: DeltaRule,
    cache: state.StateCache,
    layer: int,
    batch: state.ForwardBatch,
    out: Tensor,
    commit: bool = False,
) -> None:
    heads = rule.decay.shape[1]
    launch(
        _recur,
        (batch.max_batch, heads),
        *(x, rule.taps, rule.decay, rule.norm.gain, float(rule.norm.eps), cache.states[layer], cache.slots),
        *(batch.count, batch.outputs, batch.rows, batch.chosen, out, int(commit)),
        KEY_HEADS=rule.key_heads,
        HEADS=heads,
        KEY=rule.key_dim,
        VALUE=len(rule.norm.gain),
        TAPS=len(rule.taps),
        num_warps=_WARPS,
        num_stages=1,
    )
