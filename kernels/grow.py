"""Grows each request's draft tree in a program of its own, and then lays out the rows of the next pass."""

import triton
import triton.language as tl

from specfast.backends import trees as layout
from specfast.backends.state import ForwardBatch, Sampler
from specfast.kernels.common import (
    ANCESTORS,
    BASE,
    FIELDS,
    INF,
    NODE,
    NODES,
    NOISE_POSITION,
    POSITION,
    REQ_INDEX,
    TOKEN,
    begin,
    launch,
)
from specfast.kernels.distribution import SETTINGS, TEMPERATURE

_BRANCHES = tl.constexpr(layout.BRANCHES)
_LONGEST_MATCH = tl.constexpr(layout.LONGEST_MATCH)
_MIN_PROBABILITY = tl.constexpr(layout.MIN_PROBABILITY)
_FIXED_SHARPNESS = tl.constexpr(layout.SHARPNESS)
_MISS_STEPS = tl.constexpr(layout.MISS_STEPS)
_PLANNED, _, _CHAIN = (tl.constexpr(growth.value) for growth in layout.Growth)

# These are the places of the fields of a Shape, a TREE and the COST_TABLE, in 32-bit words.
_SHAPE = tl.constexpr(len(layout.Shape._fields))
_TREE = tl.constexpr(layout.TREE.itemsize // 4)
_GROWTH, _MOST, _DEPTH, _GUESS_START, _GUESS_LENGTH, _MATCH, _WIDTH = map(tl.constexpr, range(7))
_DRAFT_BASE, _BLOCK, _RANKED_DEPTH, _MOST_PASSES, _MISS = map(tl.constexpr, range(7, 12))
_RANKED, _FRESH, _FIRST, _PASSES = map(tl.constexpr, range(12, _SHAPE.value))
_tree, _costs = (
    [tl.constexpr(field[1] // 4) for field in (each.fields or {}).values()]
    for each in (layout.TREE, layout.COST_TABLE)
)
_ANCESTORS, _TOKENS, _DEPTHS, _PROBABILITIES, _RANKINGS, _PARENT_RANKINGS, _QUEUED = _tree[:7]
_KEYS, _DRAFT_ANCESTORS, _CANDIDATES, _LOGITS, _PASS_ROWS = _tree[7:12]
_SIZE, _SELECTED, _EXPECTED, _WANTED, _SURPLUS, _FIRST_ROW = _tree[12:]
(
    _NODE_COSTS,
    _EXPANSIONS,
    _DRAFT_PASS,
    _SHARPNESS,
    _CHILD_WEIGHT,
    _CHILD_PROBABILITIES,
    _CONTINUES,
    _COPIES,
) = _costs


@triton.jit
def _floats(words: tl.tensor) -> tl.tensor:
    return words.to(tl.pointer_type(tl.float32))


@triton.jit
def _longs(words: tl.tensor) -> tl.tensor:
    return words.to(tl.pointer_type(tl.int64))


@triton.jit
def _of_node(values: tl.tensor, node: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, NODES) == node, values, 0))


@triton.jit
def _first_largest(values: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values), tl.arange(0, NODES), NODES - 1))


@triton.jit
def _likeliest(
    tree: tl.tensor, shape: tl.tensor, guesses: tl.tensor, costs: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Stores the likeliest nodes, which it finds one by one. Row i of `waiting` has node i's children."""
    nodes = tl.arange(0, NODES)
    branches = tl.arange(0, _BRANCHES)
    places = nodes[:, None] * _BRANCHES + branches[None, :]
    growth = tl.load(shape + _GROWTH)
    deepest = tl.load(shape + _DEPTH)
    ranked = tl.load(shape + _RANKED)
    guess_length = tl.minimum(tl.load(shape + _GUESS_LENGTH), deepest)
    match = tl.load(shape + _MATCH)
    planned = growth == _PLANNED
    block = tl.load(shape + _BLOCK) != 0
    most = tl.minimum(tl.load(shape + _MOST) * tl.where(planned, 2, 1), NODES - 1)
    floor = tl.where(planned, _MIN_PROBABILITY, 0.0)
    sharpness = tl.where(planned, tl.load(costs + _SHARPNESS), _FIXED_SHARPNESS)
    miss = tl.exp(tl.load(shape + _MISS) / _MISS_STEPS)
    keys = tl.load(_longs(tree + _KEYS) + nodes, (nodes > 0) & (nodes < tl.where(block, 0, ranked)), other=-1)
    guesses += tl.load(shape + _GUESS_START)

    probability = tl.full([], 1, tl.float32)
    depth = tl.full([], 0, tl.int32)
    ranking = tl.where(ranked > 0, 0, -1)
    tokens = tl.full([NODES], 0, tl.int32)
    depths = tl.full([NODES], 0, tl.int32)
    rankings = tl.where(nodes == 0, ranking, -1)
    parent_rankings = tl.full([NODES], -1, tl.int32)
    probabilities = tl.where(nodes == 0, 1.0, 0.0)
    ancestors = tl.full([NODES], 1, tl.int64)
    unguessed = tl.full([NODES], 1, tl.float32)
    waiting = tl.full([NODES, _BRANCHES], 0, tl.float32)
    # The guess has come as far as node `followed`. Its next token waits apart, unless it is a candidate too.
    followed = depth
    guess = depth
    guess_probability = probability * 0
    node = depth
    size = depth + 1
    going = most > 0
    while going:
        offered = branches < tl.where((ranking >= 0) & (depth < deepest), _BRANCHES, 0)
        logits = tl.load(_floats(tree + _LOGITS) + ranking * _BRANCHES + branches, offered, other=-INF)
        candidates = tl.load(tree + _CANDIDATES + ranking * _BRANCHES + branches, offered, other=-1)
        guessed = (node == followed) & (depth < guess_length)
        guess = tl.where(node == followed, tl.load(guesses + depth, guessed, other=-1), guess)
        length = tl.where(match > 0, tl.minimum(match + depth, _LONGEST_MATCH), 0)
        copies = tl.load(costs + tl.where(ranking < 0, _CONTINUES, _COPIES) + length)
        copies = tl.where(guessed, tl.where(planned, copies, 1.0), 0.0)
        unguessed = tl.where(nodes == node, 1 - copies, unguessed)
        weights = tl.exp(sharpness * logits)
        total = tl.sum(weights)
        children = tl.where(
            growth == _CHAIN, branches == 0, weights * (1 - copies) / (total + miss * total * total)
        )
        same = guessed & (candidates == guess) & (logits > -INF)
        children = tl.where(offered, children, 0.0) + tl.where(same, copies, 0.0)
        waiting = tl.where(nodes[:, None] == node, probability * children[None, :], waiting)
        guess_probability = tl.where(
            guessed & (tl.max(same.to(tl.int32)) == 0), probability * copies, guess_probability
        )

        probability = tl.max(waiting)
        apart = guess_probability > probability
        place = tl.min(tl.where(waiting == probability, places, NODES * _BRANCHES - 1))
        probability = tl.maximum(probability, guess_probability)
        going = probability > floor
        if going:
            parent = tl.where(apart, followed, place // _BRANCHES)
            above = _of_node(rankings, parent)
            token = tl.load(tree + _CANDIDATES + above * _BRANCHES + place % _BRANCHES, ~apart, other=0)
            token = tl.where(apart, guess, token)
            waiting = tl.where(places == tl.where(apart, -1, place), 0.0, waiting)
            guess_probability = tl.where(apart, 0.0, guess_probability)
            node = size
            depth = _of_node(depths, parent) + 1
            followed = tl.where((parent == followed) & (token == guess), node, followed)
            ranking = tl.max(tl.where((keys == token.to(tl.int64) * NODES + above) & (above >= 0), nodes, -1))
            ranking = tl.where(block & (depth < ranked), depth, ranking)
            is_node = nodes == node
            tokens = tl.where(is_node, token, tokens)
            depths = tl.where(is_node, depth, depths)
            rankings = tl.where(is_node, ranking, rankings)
            parent_rankings = tl.where(is_node, above, parent_rankings)
            probabilities = tl.where(is_node, probability, probabilities)
            ancestors = tl.where(
                is_node, _of_node(ancestors, parent) | (tl.full([], 1, tl.int64) << node), ancestors
            )
            size += 1
            going = size <= most

    tl.store(_longs(tree + _ANCESTORS) + nodes, ancestors)
    tl.store(tree + _TOKENS + nodes, tokens)
    tl.store(tree + _DEPTHS + nodes, depths)
    tl.store(_floats(tree + _PROBABILITIES) + nodes, probabilities)
    tl.store(tree + _RANKINGS + nodes, rankings)
    tl.store(tree + _PARENT_RANKINGS + nodes, parent_rankings)
    tl.store(tree + _SIZE, size)
    expandable = (rankings < 0) & (parent_rankings >= 0) & (depths < tl.load(shape + _RANKED_DEPTH))
    return size, probabilities, unguessed, expandable


@triton.jit
def _grow(
    state: tl.tensor,
    shapes: tl.tensor,
    guesses: tl.tensor,
    costs: tl.tensor,
    tokens: tl.tensor,  # [rows, BRANCHES], as are the scores
    scores: tl.tensor,
    settings: tl.tensor,
    count: tl.tensor,
    roots: tl.tensor,
) -> None:
    begin()
    index = tl.program_id(0)
    if index < tl.load(count):
        tree = state + index * _TREE
        shape = shapes + index * _SHAPE
        nodes = tl.arange(0, NODES)
        fresh = tl.load(shape + _FRESH)
        ranked = tl.load(shape + _RANKED)
        wanted = tl.full([], 0, tl.int32)
        surplus = tl.full([], 0, tl.float32)
        if (fresh > 0) | (tl.load(shape + _PASSES) == 0):
            branches = tl.arange(0, _BRANCHES)[None, :]
            live = nodes[:, None] < fresh
            source = (tl.load(shape + _FIRST) + nodes[:, None]) * _BRANCHES
            top_k_places = (ranked - fresh + nodes[:, None]) * _BRANCHES + branches
            temperature = tl.load(
                settings + tl.load(roots + index * FIELDS + REQ_INDEX) * SETTINGS + TEMPERATURE
            )
            logits = tl.load(scores + source + branches, live, other=0) - tl.load(
                scores + source, live, other=0
            )
            tl.store(
                _floats(tree + _LOGITS) + top_k_places,
                logits * tl.where(temperature > 0, temperature, 1.0),
                live,
            )
            tl.store(
                tree + _CANDIDATES + top_k_places,
                tl.load(tokens + source + branches, live).to(tl.int32),
                live,
            )
            tl.debug_barrier()
            size, probabilities, unguessed, expandable = _likeliest(tree, shape, guesses, costs)

            most = tl.load(shape + _MOST)
            planned = tl.load(shape + _GROWTH) == _PLANNED
            totals = tl.cumsum(probabilities, 0)
            usable = (nodes < size) & (nodes <= most)
            net = tl.where(usable, totals - tl.load(costs + _NODE_COSTS + nodes), -INF)
            selected = tl.where(planned, _first_largest(net), size - 1)
            expandable &= nodes < tl.where(planned, selected + 1, most)
            more = tl.load(shape + _PASSES) + 1 < tl.load(shape + _MOST_PASSES)
            counted = tl.cumsum(expandable.to(tl.int32), 0)
            expandable &= counted <= tl.where(more, tl.minimum(tl.load(shape + _WIDTH), NODES - ranked), 0)
            wanted = tl.sum(expandable.to(tl.int32))
            surplus = tl.where(wanted > 0, INF, 0.0)
            if planned & (wanted > 0):
                # One more node would have to beat this probability, to pay for a row or to take another's.
                usable &= nodes < most
                one_more = tl.where(usable, totals - tl.load(costs + _NODE_COSTS + nodes + 1, usable), -INF)
                row_cost = tl.maximum(tl.max(net) - tl.max(one_more), 0.0)
                found = probabilities[:, None] * tl.load(costs + _CHILD_PROBABILITIES + nodes)[None, :]
                gains = (
                    tl.sum(tl.maximum(found - row_cost, 0.0), 1) * tl.load(costs + _CHILD_WEIGHT) * unguessed
                )
                gains = tl.cumsum(tl.where(expandable, gains, 0.0), 0)
                # The root is never queued, so its place stands for expanding nothing.
                net = tl.where(expandable, gains - tl.load(costs + _EXPANSIONS + counted, expandable), 0.0)
                wanted = _of_node(counted, _first_largest(net))
                surplus = tl.max(net)
            tl.store(tree + _QUEUED + nodes, tl.where(expandable, counted - 1, -1))
            tl.store(tree + _SELECTED, selected)
            tl.store(_floats(tree + _EXPECTED), _of_node(totals, selected))
        tl.store(tree + _WANTED, wanted)
        tl.store(_floats(tree + _SURPLUS), surplus)


@triton.jit
def _lay_out(
    state: tl.tensor,
    shapes: tl.tensor,
    costs: tl.tensor,
    plain: tl.tensor,  # a batch's table: the count, the outputs and the rows
    table: tl.tensor,
    drafts: tl.tensor,
    SLOTS: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    begin()
    index = tl.program_id(0)
    count = tl.load(plain + 1).to(tl.int32)
    if index < count:
        tree = state + index * _TREE
        shape = shapes + index * _SHAPE
        nodes = tl.arange(0, NODES)
        slots = tl.arange(0, SLOTS)
        root = plain + 2 + index * FIELDS
        if LAST:
            sizes = tl.load(state + slots * _TREE + _SELECTED, slots < count, other=-1) + 1
        else:
            surplus = tl.sum(tl.load(_floats(state + _SURPLUS) + slots * _TREE, slots < count, other=0))
            pays = surplus > tl.load(costs + _DRAFT_PASS)
            sizes = tl.load(state + slots * _TREE + _WANTED, slots < tl.where(pays, count, 0), other=0)
        first = tl.sum(tl.where(slots < index, sizes, 0))
        size = tl.sum(tl.where(slots == index, sizes, 0))
        tokens = tl.load(tree + _TOKENS + nodes)
        depths = tl.load(tree + _DEPTHS + nodes)
        if LAST:
            place = nodes
            node = nodes
            base = tl.load(root + BASE)
            live = nodes < size
            ancestors = tl.load(_longs(tree + _ANCESTORS) + nodes)
        else:
            place = tl.load(tree + _QUEUED + nodes)
            base = tl.load(shape + _DRAFT_BASE).to(tl.int64)
            ranked = tl.load(shape + _RANKED)
            passes = tl.load(shape + _PASSES)
            live = (place >= 0) & (place < size)
            above = tl.load(tree + _PARENT_RANKINGS + nodes)
            node = tl.where(live, ranked + place, 0)
            ancestors = tl.load(_longs(tree + _DRAFT_ANCESTORS) + above, live & (above > 0), other=1)
            ancestors |= tl.full([NODES], 1, tl.int64) << node
            tl.debug_barrier()
            tl.store(_longs(tree + _DRAFT_ANCESTORS) + node, ancestors, live)
            tl.store(_longs(tree + _KEYS) + node, tokens.to(tl.int64) * NODES + above, live)
            tl.store(tree + _PASS_ROWS + passes, size)
            tl.store(shape + _RANKED, ranked + size)
            tl.store(shape + _FRESH, size)
            tl.store(shape + _FIRST, first)
            tl.store(shape + _PASSES, passes + 1)
        tl.store(tree + _FIRST_ROW, first)

        row = table + 2 + (first + place) * FIELDS
        req_index = tl.load(root + REQ_INDEX)
        tl.store(drafts + req_index * NODES + node, tokens, live & (node > 0))
        tl.store(row + TOKEN, tl.where(node == 0, tl.load(root + TOKEN), 0), live)
        tl.store(row + REQ_INDEX, req_index, live)
        tl.store(row + POSITION, base + depths, live)
        tl.store(row + BASE, base, live)
        tl.store(row + NODE, node, live)
        tl.store(row + ANCESTORS, ancestors, live)
        tl.store(row + NOISE_POSITION, tl.load(root + NOISE_POSITION) + depths, live)
        if index == 0:
            outputs = tl.sum(sizes)
            others = tl.load(plain).to(tl.int32) - count if LAST else 0
            tl.store(table, outputs + others)
            tl.store(table + 1, outputs)
            for start in range(0, others * FIELDS, 512):
                at = 2 + start + tl.arange(0, 512)
                inside = at < 2 + others * FIELDS
                tl.store(table + outputs * FIELDS + at, tl.load(plain + count * FIELDS + at, inside), inside)


def grow(trees: layout.DraftTrees, batch: ForwardBatch, sampler: Sampler, last: bool) -> None:
    grid = (batch.max_batch,)
    plain = trees.plain
    inputs = (
        trees.guesses,
        trees.costs,
        trees.tokens,
        trees.scores,
        sampler.settings,
        plain.outputs,
        plain.rows,
    )
    launch(_grow, grid, trees.state, trees.shapes, *inputs, num_warps=1, num_stages=1)
    arguments = trees.state, trees.shapes, trees.costs, plain.table, batch.table, batch.drafts
    slots = triton.next_power_of_2(batch.max_batch)
    launch(_lay_out, grid, *arguments, SLOTS=slots, LAST=last, num_warps=2, num_stages=1)
