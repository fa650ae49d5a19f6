"""The reference back end's `grow`, in plain Python."""

import heapq
import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from specfast.backends.state import NODES, ForwardBatch, Row, Sampler, SamplingParams
from specfast.backends.trees import (
    BRANCHES,
    COST_TABLE,
    LONGEST_MATCH,
    MIN_PROBABILITY,
    MISS_STEPS,
    SHARPNESS,
    TREE,
    DraftTrees,
    Growth,
    Shape,
)


class _Node(NamedTuple):
    probability: float
    token: int
    depth: int
    ancestors: int
    ranking: int
    parent_ranking: int
    on_guess: bool


class _Tree:
    def __init__(self, state: Any, shape: Shape, guesses: list[int], costs: Any) -> None:
        self._state = state
        self._shape = shape
        self._costs = costs
        self._guess = guesses[shape.guess_start :][: min(shape.guess_length, shape.depth)]
        self._planned = shape.growth == Growth.PLANNED

    def _guess_probability(self, node: _Node) -> float:
        if not node.on_guess or node.depth >= len(self._guess):
            return 0
        match = self._shape.match and min(self._shape.match + node.depth, LONGEST_MATCH)
        return (
            float(self._costs["continues" if node.ranking < 0 else "copies"][match]) if self._planned else 1
        )

    def _children(self, node: _Node) -> list[tuple[float, int, int]]:
        """Returns each child's probability given its parent, its place among equals, and its token."""
        children = dict[int, tuple[float, int]]()
        copies = self._guess_probability(node)
        if node.ranking >= 0 and node.depth < self._shape.depth:
            tokens, logits = (self._state[name][node.ranking] for name in ("candidates", "logits"))
            sharpness = self._costs["sharpness"] if self._planned else SHARPNESS
            miss = math.exp(self._shape.miss / MISS_STEPS)
            weights = np.exp(sharpness * logits)
            probabilities = weights * (1 - copies) / (weights.sum() + miss * weights.sum() ** 2)
            if self._shape.growth == Growth.CHAIN:
                probabilities = np.eye(BRANCHES)[0]
            first = (node.ancestors.bit_length() - 1) * BRANCHES
            children = {
                int(tokens[k]): (float(probabilities[k]), first + int(k))
                for k in np.flatnonzero(logits > -np.inf)
            }
        if copies:
            probability, place = children.get(self._guess[node.depth], (0, NODES * BRANCHES))
            children[self._guess[node.depth]] = probability + copies, place
        return [(probability, place, token) for token, (probability, place) in children.items()]

    def _child(self, parent: _Node, index: int, token: int, probability: float) -> _Node:
        depth = parent.depth + 1
        if self._shape.block:
            ranking = depth if depth < self._shape.ranked else -1
        else:
            keys = self._state["keys"][1 : self._shape.ranked].tolist()
            key = token * NODES + parent.ranking
            ranking = 1 + keys.index(key) if parent.ranking >= 0 and key in keys else -1
        on_guess = parent.on_guess and self._guess[parent.depth : depth] == [token]
        return _Node(
            probability, token, depth, parent.ancestors | 1 << index, ranking, parent.ranking, on_guess
        )

    def _likeliest(self) -> list[_Node]:
        """Returns the root and the likeliest nodes. The planner gets more than may be used."""
        shape = self._shape
        most, floor = (
            (min(2 * shape.nodes, NODES - 1), MIN_PROBABILITY) if self._planned else (shape.nodes, 0)
        )
        nodes = [_Node(1, 0, 0, 1, 0 if shape.ranked else -1, -1, True)]
        heap: list[tuple[float, int, int, _Node]] = []
        while len(nodes) <= most:
            for probability, place, token in self._children(parent := nodes[-1]):
                heapq.heappush(heap, (-parent.probability * probability, place, token, parent))
            if not heap or -heap[0][0] <= floor:
                break
            negated, _, token, parent = heapq.heappop(heap)
            nodes.append(self._child(parent, len(nodes), token, -negated))
        return nodes

    def grow(self) -> None:
        costs = self._costs
        nodes = self._likeliest()
        totals = np.cumsum([node.probability for node in nodes[: self._shape.nodes + 1]])
        net = totals - costs["nodes"][: len(totals)]
        selected = int(net.argmax()) if self._planned else len(totals) - 1
        frontier = [
            index
            for index, node in enumerate(nodes[: selected + 1 if self._planned else self._shape.nodes])
            if node.ranking < 0 <= node.parent_ranking and node.depth < self._shape.ranked_depth
        ]
        another_pass = self._shape.passes + 1 < self._shape.most_passes
        frontier = frontier[: min(self._shape.width, NODES - self._shape.ranked)] if another_pass else []
        wanted = len(frontier)
        surplus = math.inf if frontier else 0
        if self._planned and frontier:
            # One more node would have to beat this probability, to pay for a row or to take another's.
            one_more = totals[: self._shape.nodes] - costs["nodes"][1 : len(totals[: self._shape.nodes]) + 1]
            row_cost = max(net.max() - one_more.max(), 0)
            gains = [
                (nodes[index].probability * costs["child_probabilities"] - row_cost).clip(min=0).sum()
                * costs["child_weight"]
                * (1 - self._guess_probability(nodes[index]))
                for index in frontier
            ]
            net = np.cumsum([0, *gains]) - costs["expansions"][: wanted + 1]
            wanted = int(net.argmax())
            surplus = net.max()

        self._state["probabilities"] = 0
        self._state["queued"] = -1
        self._state["queued"][frontier] = range(len(frontier))
        names = "probabilities", "tokens", "depths", "ancestors", "rankings", "parent_rankings"
        for name, values in zip(names, zip(*nodes, strict=True), strict=False):
            self._state[name][: len(nodes)] = values
        self._state["size"] = len(nodes)
        self._state["selected"] = selected
        self._state["expected"] = totals[selected]
        self._state["wanted"] = wanted
        self._state["surplus"] = surplus


def _target_rows(state: Any, root: Row, drafts: Any) -> list[Row]:
    rows = [root]
    for node in range(1, state["selected"] + 1):
        depth = int(state["depths"][node])
        drafts[node] = state["tokens"][node]
        place = root.position + depth, root.base, node, int(state["ancestors"][node])
        rows.append(Row(0, root.req_index, *place, root.noise_position + depth))
    return rows


def _draft_rows(state: Any, shape: Shape, root: Row, drafts: Any) -> list[Row]:
    rows = []
    for index, node in enumerate(
        np.flatnonzero(state["queued"] >= 0)[: shape.fresh], shape.ranked - shape.fresh
    ):
        depth, token, parent = (int(state[name][node]) for name in ("depths", "tokens", "parent_rankings"))
        ancestors = (int(state["draft_ancestors"][parent]) if parent else 1) | 1 << index
        state["keys"][index] = token * NODES + parent
        state["draft_ancestors"][index] = ancestors
        drafts[index] = token
        base = shape.draft_base
        rows.append(Row(0, root.req_index, base + depth, base, index, ancestors, root.noise_position + depth))
    return rows


def grow(trees: DraftTrees, batch: ForwardBatch, sampler: Sampler, last: bool) -> None:
    plain = trees.plain.read()
    count = int(trees.plain.outputs)
    words, drafts, tokens, scores, table = (
        each.cpu().numpy() for each in (trees.state, batch.drafts, trees.tokens, trees.scores, trees.costs)
    )
    states = words.view(TREE)[:count, 0]
    costs = table.view(COST_TABLE)[0]
    guesses = trees.guesses.tolist()
    shapes = [Shape(*each) for each in trees.shapes[:count].tolist()]
    for state, shape, root in zip(states, shapes, plain, strict=False):
        state["wanted"] = state["surplus"] = 0
        if shape.fresh or not shape.passes:
            source = slice(shape.first, shape.first + shape.fresh)
            fresh = slice(shape.ranked - shape.fresh, shape.ranked)
            temperature = SamplingParams(*sampler.settings[root.req_index].tolist()).temperature or 1
            state["candidates"][fresh] = tokens[source]
            state["logits"][fresh] = (scores[source] - scores[source, :1]) * temperature
            _Tree(state, shape, guesses, costs).grow()

    pays = states["surplus"].sum() > costs["draft_pass"]
    sizes = (states["selected"] + 1 if last else states["wanted"] * pays).tolist()
    rows: list[Row] = []
    for index, (state, shape, root, size, first) in enumerate(
        zip(states, shapes, plain, sizes, accumulate(sizes, initial=0), strict=False)
    ):
        state["first"] = first
        if last:
            rows += _target_rows(state, root, drafts[root.req_index])
        else:
            state["pass_rows"][shape.passes] = size
            shape = shape._replace(
                ranked=shape.ranked + size, fresh=size, first=first, passes=shape.passes + 1
            )
            trees.shapes[index] = torch.tensor(shape)
            rows += _draft_rows(state, shape, root, drafts[root.req_index])
    batch.write(rows, plain[count:] if last else [])
    trees.state.copy_(torch.from_numpy(words))
    batch.drafts.copy_(torch.from_numpy(drafts))
