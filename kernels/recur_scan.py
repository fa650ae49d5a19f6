"""The serial part of the recurrence: the delta rule alone, along the chains of a plan.

The value columns of a state's matrix are independent of each other. So a program is one warp, which keeps
eight columns of one head in its registers and needs no barrier while it runs a chain.
"""

import triton
import triton.language as tl

from specfast.kernels.common import FIELDS, POSITION, begin
from specfast.kernels.recur_inputs import padded
from specfast.kernels.recur_plan import (
    FIRST_ROW,
    KEPT_ROW,
    LEVELS,
    LINK_FIELDS,
    LOAD,
    NEXT,
    NO_ROW,
    NOWHERE,
    OWN,
    PLAN_FIELDS,
    REGISTERS,
    SLOT_FIELDS,
    SNAPSHOT,
    SNAPSHOT_ROW,
    STACK,
    STORE,
)

# Triton lays out a load by its shape: a thread takes a vector of the last axis, and the threads spread over
# the other axes. So every tensor of the loop is a tile of [_KEY_LANES, _COLUMN_LANES, _VECTOR], with repeated
# addresses along an axis where it does not vary, and no number has to change its thread. A key is a tuple of
# tiles, with its dimensions along the last axis. The matrix is a tuple with a tile for each of a thread's
# dimensions of the key.
_KEY_LANES = tl.constexpr(16)
_COLUMN_LANES = tl.constexpr(2)
_VECTOR = tl.constexpr(4)
COLUMNS = tl.constexpr(_COLUMN_LANES.value * _VECTOR.value)
_KEY_TILE = tl.constexpr(_KEY_LANES.value * _VECTOR.value)
_REQUESTS = tl.constexpr(256)  # This many plans are searched at a time.
_RING_CHANNELS = tl.constexpr(128)  # This many channels of the recent inputs are copied at a time.


@triton.constexpr_function
def _tiles_of_key(key_dim: int) -> int:
    return int(triton.cdiv(key_dim, _KEY_TILE.value))


@triton.jit
def _columns() -> tl.tensor:
    """Returns the tile of this program's value columns."""
    lane = tl.arange(0, _COLUMN_LANES)[None, :, None]
    columns = tl.program_id(0) * COLUMNS + lane * _VECTOR + tl.arange(0, _VECTOR)[None, None, :]
    return columns.broadcast_to(_KEY_LANES, _COLUMN_LANES, _VECTOR)


@triton.jit
def _load_key(key: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    dims = tl.arange(0, _KEY_LANES)[:, None, None] * _VECTOR + tl.arange(0, _VECTOR)[None, None, :]
    dims = dims.broadcast_to(_KEY_LANES, _COLUMN_LANES, _VECTOR)
    tiles: tl.tuple = ()
    for i in tl.static_range(_tiles_of_key(SHAPE.key_dim)):
        tiles += (tl.load(key + i * _KEY_TILE + dims, i * _KEY_TILE + dims < SHAPE.key_dim, other=0),)
    return tiles


@triton.jit
def _spread(key: tl.tuple) -> tl.tuple:
    """Returns a tile for each of a thread's dimensions of a key, which repeats it for all columns."""
    tiles: tl.tuple = ()
    for i in tl.static_range(len(key)):
        even, odd = key[i].reshape(_KEY_LANES, _COLUMN_LANES, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
        dims = first, second, third, fourth
        for j in tl.static_range(_VECTOR):
            tiles += (dims[j][:, :, None].broadcast_to(key[i].shape),)
    return tiles


@triton.jit
def _cells(TILE: tl.constexpr, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets of a tile of the matrix within a state, and which of them exist."""
    lane = tl.arange(0, _KEY_LANES)[:, None, None]
    dims = TILE // _VECTOR * _KEY_TILE + lane * _VECTOR + TILE % _VECTOR.value
    columns = _columns()
    return dims * SHAPE.value_dim + columns, (dims < SHAPE.key_dim) & (columns < SHAPE.value_dim)


@triton.jit
def _load_matrix(state: tl.tensor, exists: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    matrix: tl.tuple = ()
    for i in tl.static_range(_tiles_of_key(SHAPE.key_dim) * _VECTOR):
        cells, inside = _cells(i, SHAPE)
        matrix += (tl.load(state + cells, tl.where(exists, inside, False), other=0),)
    return matrix


@triton.jit
def _store_matrix(state: tl.tensor, matrix: tl.tuple, SHAPE: tl.constexpr) -> None:
    for i in tl.static_range(len(matrix)):
        cells, inside = _cells(i, SHAPE)
        tl.store(state + cells, matrix[i], inside)


@triton.jit
def _read(matrix: tl.tuple, key: tl.tuple) -> tl.tensor:
    """Returns the product of a spread key and the matrix."""
    total = matrix[0] * key[0]
    for i in tl.static_range(1, len(matrix)):
        total = tl.fma(matrix[i], key[i], total)
    return tl.sum(total, 0, keep_dims=True)


@triton.jit
def _delta_rule(
    matrix: tl.tuple, key: tl.tuple, value: tl.tensor, decay: tl.tensor, strength: tl.tensor
) -> tl.tuple:
    """Decays the matrix, and moves what it holds for a spread key toward the value."""
    change = (value - decay * _read(matrix, key)) * strength
    updated: tl.tuple = ()
    for i in tl.static_range(len(matrix)):
        updated += (tl.fma(key[i], change, decay * matrix[i]),)
    return updated


@triton.jit
def _fetch(
    links: tl.tensor, qkv: tl.tensor, gates: tl.tensor, row: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Returns all that the step of this row needs from memory."""
    head = tl.program_id(1)
    columns = _columns()
    inputs = qkv + row * SHAPE.channels
    query = inputs + head // SHAPE.group * SHAPE.key_dim
    value = inputs + 2 * SHAPE.key_width + head * SHAPE.value_dim
    return (
        tl.load(links + row * LINK_FIELDS + NEXT),
        tl.load(links + row * LINK_FIELDS + STORE),
        _load_key(query, SHAPE),
        _load_key(query + SHAPE.key_width, SHAPE),
        tl.load(value + columns, columns < SHAPE.value_dim, other=0),
        tl.load(gates + (row * SHAPE.heads + head) * 2),
        tl.load(gates + (row * SHAPE.heads + head) * 2 + 1),
    )


@triton.jit
def _state_at(place: tl.tensor, states: tl.tensor, stack: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns the address of this head's state in a place of the plan."""
    head = tl.program_id(1)
    if place <= STACK:
        address = stack + ((STACK - place) * SHAPE.heads + head) * SHAPE.matrix
    else:
        address = states + (place.to(tl.int64) * SHAPE.heads + head) * SHAPE.state
    return address


@triton.jit
def _advance_matrix(
    plan: tl.tensor,
    slots: tl.tensor,
    links: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    stack: tl.tensor,
    reads: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    columns = _columns()
    reads += tl.program_id(1) * SHAPE.value_dim
    writes_read = (tl.arange(0, _KEY_LANES)[:, None, None] == 0) & (columns < SHAPE.value_dim)
    row = tl.load(plan + FIRST_ROW)
    snapshot_row = tl.load(plan + SNAPSHOT_ROW)
    fetched = _fetch(links, qkv, gates, row, SHAPE)
    while row != NO_ROW:
        source = tl.load(links + row * LINK_FIELDS + LOAD)
        matrix = _load_matrix(_state_at(source, states, stack, SHAPE), source != NOWHERE, SHAPE)

        last_row = row
        place = tl.full([], REGISTERS, tl.int32)
        while place == REGISTERS:
            following, place, query, key, value, decay, strength = fetched
            if following != NO_ROW:  # The next row's inputs are on their way while this one runs.
                fetched = _fetch(links, qkv, gates, following, SHAPE)
            matrix = _delta_rule(matrix, _spread(key), value, decay, strength)
            tl.store(reads + row * SHAPE.value_width + columns, _read(matrix, _spread(query)), writes_read)
            last_row = row
            row = following

        if place != NOWHERE:
            tl.debug_barrier()
            _store_matrix(_state_at(place, states, stack, SHAPE), matrix, SHAPE)
            if last_row == snapshot_row:
                snapshot = tl.load(slots + SNAPSHOT).to(tl.int32)
                _store_matrix(_state_at(snapshot, states, stack, SHAPE), matrix, SHAPE)
            tl.debug_barrier()


@triton.jit
def _keep_recent_inputs(
    row: tl.tensor,
    source: tl.tensor,
    slot: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    windows: tl.tensor,
    states: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Stores the inputs of a row's convolution to a slot. Those from before the pass are in `source`."""
    head = tl.program_id(1)
    ring_row = tl.arange(0, padded(SHAPE.taps))[:, None]
    in_ring = ring_row < SHAPE.taps
    back = (tl.load(rows + row * FIELDS + POSITION).to(tl.int32) + SHAPE.taps - ring_row) % SHAPE.taps
    input_row = tl.load(windows + row * SHAPE.taps + back, in_ring, other=NO_ROW)
    old = states + (source.to(tl.int64) * SHAPE.heads + head) * SHAPE.state + SHAPE.matrix
    new = states + (slot * SHAPE.heads + head) * SHAPE.state + SHAPE.matrix
    query_start = head // SHAPE.group * SHAPE.key_dim
    key_start = SHAPE.key_width + query_start - SHAPE.key_dim
    value_start = 2 * SHAPE.key_width + head * SHAPE.value_dim - 2 * SHAPE.key_dim
    for block in range(0, SHAPE.recent, _RING_CHANNELS):
        index = block + tl.arange(0, _RING_CHANNELS)[None, :]
        inside = in_ring & (index < SHAPE.recent)
        start = tl.where(index < SHAPE.key_dim, query_start, key_start)
        channel = index + tl.where(index < 2 * SHAPE.key_dim, start, value_start)
        cells = ring_row * SHAPE.recent + index
        in_pass = input_row != NO_ROW
        before = tl.load(old + cells, tl.where(source != NOWHERE, inside & ~in_pass, False), other=0)
        inputs = tl.load(x + input_row * SHAPE.width + channel, inside & in_pass, other=0).to(tl.float32)
        tl.debug_barrier()
        tl.store(new + cells, tl.where(in_pass, inputs, before), inside)


@triton.jit(do_not_specialize=["max_batch"])
def recur_scan(
    x: tl.tensor,  # [rows, width]
    rows: tl.tensor,
    slots: tl.tensor,
    plans: tl.tensor,
    links: tl.tensor,
    windows: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,  # [slots, heads, state]
    stacks: tl.tensor,  # [teams, LEVELS, heads, matrix]
    reads: tl.tensor,  # [rows, heads, value_dim]: what each query reads from its state
    max_batch: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The grid is (blocks of columns + 1, heads, teams). A team is all the programs that one request needs.

    The teams take the requests that have rows in turn. The program behind a head's last block of columns
    keeps the convolution's recent inputs.
    """
    begin()
    team = tl.program_id(2)
    stack = stacks + team * (LEVELS * SHAPE.heads * SHAPE.matrix)
    for block in range(0, max_batch, _REQUESTS):
        requests = block + tl.arange(0, _REQUESTS)
        has_rows = tl.load(plans + requests * PLAN_FIELDS + FIRST_ROW, requests < max_batch, NO_ROW) != NO_ROW
        running_count = tl.cumsum(has_rows.to(tl.int32))
        for turn in range(team, tl.max(running_count), tl.num_programs(2)):
            req_index = block + tl.sum((running_count <= turn).to(tl.int32))
            plan = plans + req_index * PLAN_FIELDS
            own_slots = slots + req_index * SLOT_FIELDS
            if tl.program_id(0) * COLUMNS < SHAPE.value_dim:
                _advance_matrix(plan, own_slots, links, qkv, gates, states, stack, reads, SHAPE)
            else:
                source = tl.load(links + tl.load(plan + FIRST_ROW) * LINK_FIELDS + LOAD)
                row = tl.load(plan + SNAPSHOT_ROW)
                if row != NO_ROW:  # This goes first, because the request's own slot may be the source.
                    slot = tl.load(own_slots + SNAPSHOT)
                    _keep_recent_inputs(row, source, slot, x, rows, windows, states, SHAPE)
                row = tl.load(plan + KEPT_ROW)
                _keep_recent_inputs(row, source, tl.load(own_slots + OWN), x, rows, windows, states, SHAPE)
