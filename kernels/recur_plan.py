"""Plans the order in which the delta rule visits a request's rows, as a linked list.

The list is cut into chains. A chain loads a state, runs its rows in registers, and may store the state.
A tree is visited depth first, and a node with several children leaves its state on a stack, so that each
node runs once.
"""

import triton
import triton.language as tl

from specfast.backends import state
from specfast.kernels.common import ANCESTORS, FIELDS, NODE, NODES, OFF_PATH, POSITION, REQ_INDEX

SLOT_FIELDS = tl.constexpr(len(state.StateSlots._fields))
SOURCE, OWN, SNAPSHOT, SNAPSHOT_LENGTH = map(tl.constexpr, range(SLOT_FIELDS.value))

# A request's plan names the row that runs first, the row whose state the request keeps, and the row whose
# state is also its snapshot.
PLAN_FIELDS = tl.constexpr(3)
FIRST_ROW, KEPT_ROW, SNAPSHOT_ROW = map(tl.constexpr, range(PLAN_FIELDS.value))
# A row's link names the next row, the place to load from if it starts a chain, and the place to store to.
LINK_FIELDS = tl.constexpr(3)
NEXT, LOAD, STORE = map(tl.constexpr, range(LINK_FIELDS.value))
NO_ROW = tl.constexpr(-1)

# A place is a slot of the state cache, or one of these.
NOWHERE = tl.constexpr(-1)  # A load gives zeros, and a store drops the state.
REGISTERS = tl.constexpr(-2)  # The chain goes on.
STACK = tl.constexpr(-3)  # Level n of the stack is STACK - n.
# The largest child runs last and frees its parent's level. So a node that stores to level n has at most
# NODES / 2**n nodes in its subtree, and it has at least three.
LEVELS = tl.constexpr(state.NODES.bit_length() - 2)

_BLOCK = tl.constexpr(256)  # This many rows are handled at a time.


@triton.jit
def rows_of(
    rows: tl.tensor, req_index: tl.tensor, start: tl.tensor, stop: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the first of a request's rows in a range, and how many there are roots and drafted nodes."""
    first = stop
    roots = 0
    drafted = 0
    for block in range(start, stop, _BLOCK):
        row = block + tl.arange(0, _BLOCK)
        of_request = tl.load(rows + row * FIELDS + REQ_INDEX, row < stop, other=-1) == req_index
        is_drafted = tl.load(rows + row * FIELDS + NODE, of_request, other=0) > 0
        first = tl.minimum(first, tl.min(tl.where(of_request, row, stop)))
        roots += tl.sum((of_request & ~is_drafted).to(tl.int32))
        drafted += tl.sum(is_drafted.to(tl.int32))
    return first, roots, drafted


@triton.jit
def _link(
    links: tl.tensor, row: tl.tensor, following: tl.tensor, load: tl.tensor, store: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(links + row * LINK_FIELDS + NEXT, following, mask)
    tl.store(links + row * LINK_FIELDS + LOAD, load, mask)
    tl.store(links + row * LINK_FIELDS + STORE, store, mask)


@triton.jit
def _link_tree(
    rows: tl.tensor, links: tl.tensor, root: tl.tensor, drafted: tl.tensor, own: tl.tensor
) -> tl.tensor:
    """Links the drafted nodes of a tree, and returns the row of the one that runs first."""
    node = tl.arange(0, NODES)
    live = (node > 0) & (node <= drafted)
    ancestors = tl.load(rows + (root + node) * FIELDS + ANCESTORS, live, other=0)
    # In these matrices, row i and column j relate node i to node j. A path includes its last node.
    i = node[:, None]
    j = node[None, :]
    on_path = ((ancestors[:, None] >> j) & 1) == 1
    size = tl.sum(on_path.to(tl.int32), 0)
    parent = tl.max(tl.where(on_path & (j < i), j, -1), 1)
    children = tl.sum((parent[:, None] == j).to(tl.int32), 0)

    priority = size * NODES + node  # Among siblings, the lowest runs first.
    runs_earlier = (parent[:, None] == parent[None, :]) & (priority[None, :] < priority[:, None])
    steps_from_parent = tl.where(live, 1 + tl.sum(tl.where(runs_earlier, size[None, :], 0), 1), 0)
    holds_parent = (live & (tl.sum(runs_earlier.to(tl.int32), 0) > 0)).to(tl.int32)
    step = tl.sum(tl.where(on_path, steps_from_parent[None, :], 0), 1)
    level = tl.sum(tl.where(on_path, holds_parent[None, :], 0), 1)

    following = tl.max(tl.where(step[None, :] == step[:, None] + 1, root + j, NO_ROW), 1)
    load = tl.where(parent == 0, own, STACK - (level - holds_parent))
    store = tl.where(children > 1, STACK - level, tl.where(children == 1, REGISTERS, NOWHERE))
    _link(links, root + node, following, load, store, live)
    return tl.max(tl.where(step == 1, root + node, NO_ROW))


@triton.jit
def _root_row(index: tl.tensor, first_prefill: tl.tensor, prefill: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Returns the row of a request's root. Prefill rows run first, but follow the outputs in the batch."""
    return tl.where(index < prefill, first_prefill + index, first + index - prefill)


@triton.jit
def plan_pass(
    rows: tl.tensor,
    outputs: tl.tensor,
    count: tl.tensor,
    req_index: tl.tensor,
    slots: tl.tensor,
    links: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Links a request's roots and then its tree, and returns the fields of its plan."""
    first_prefill, prefill, _ = rows_of(rows, req_index, outputs, count)
    first, roots, drafted = rows_of(rows, req_index, outputs * 0, outputs)
    roots += prefill
    first_row = tl.where(roots > 0, _root_row(roots * 0, first_prefill, prefill, first), NO_ROW)
    kept_row = _root_row(roots - 1, first_prefill, prefill, first)
    own = tl.load(slots + OWN).to(tl.int32)
    after_roots = tl.full([], NO_ROW, tl.int32)
    if drafted > 0:
        after_roots = _link_tree(rows, links, kept_row, drafted, own)

    start = tl.load(rows + first_row * FIELDS + POSITION, roots > 0, other=0).to(tl.int32)
    source = tl.where(start > 0, tl.load(slots + SOURCE).to(tl.int32), NOWHERE)
    snapshot = tl.load(slots + SNAPSHOT_LENGTH).to(tl.int32) - 1 - start
    for block in range(0, roots, _BLOCK):
        index = block + tl.arange(0, _BLOCK)
        is_last = index == roots - 1
        following = tl.where(is_last, after_roots, _root_row(index + 1, first_prefill, prefill, first))
        load = tl.where(index == 0, source, own)
        store = tl.where(is_last | (index == snapshot), own, REGISTERS)
        _link(links, _root_row(index, first_prefill, prefill, first), following, load, store, index < roots)
    has_snapshot = (snapshot >= 0) & (snapshot < roots)
    snapshot_row = tl.where(has_snapshot, _root_row(snapshot, first_prefill, prefill, first), NO_ROW)
    return first_row, kept_row, snapshot_row


@triton.jit
def plan_commit(
    rows: tl.tensor,
    outputs: tl.tensor,
    chosen: tl.tensor,
    req_index: tl.tensor,
    slots: tl.tensor,
    links: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Links the accepted nodes of a request's tree, and returns the fields of its plan."""
    first, roots, drafted = rows_of(rows, req_index, outputs * 0, outputs)
    first_row = tl.full([], NO_ROW, tl.int32)
    kept_row = first_row
    snapshot_row = first_row
    if drafted > 0:
        row = first + roots + tl.arange(0, NODES)
        accepted = tl.load(chosen + row, row < first + roots + drafted, other=OFF_PATH) != OFF_PATH
        length = tl.load(rows + row * FIELDS + POSITION, accepted, other=0) + 1
        is_snapshot = accepted & (length == tl.load(slots + SNAPSHOT_LENGTH))
        later = accepted[None, :] & (row[None, :] > row[:, None])
        following = tl.min(tl.where(later, row[None, :], outputs), 1)
        is_last = following == outputs
        own = tl.load(slots + OWN).to(tl.int32)
        store = tl.where(is_last | is_snapshot, own, REGISTERS)
        _link(links, row, tl.where(is_last, NO_ROW, following), own, store, accepted)
        kept_row = tl.max(tl.where(accepted, row, NO_ROW))
        first_row = tl.min(tl.where(accepted, row, kept_row))
        snapshot_row = tl.max(tl.where(is_snapshot, row, NO_ROW))
    return first_row, kept_row, snapshot_row
