"""Rewrites a tree that the device has grown, on the host: under a constraint, or into the target's tokens."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from specfast.backends.state import NODES
from specfast.text.constraint import Constraint, Path
from specfast.text.retokenizer import Retokenizer

_EXTRA_NODES = 6  # The host looks at twice the nodes that the device has selected, plus this many.


class Bounds(NamedTuple):
    nodes: int
    depth: int
    # The cost of 0, 1, ... nodes in tokens. If it is given, only the nodes that pay are kept.
    node_costs: np.ndarray | None


def _edges(tree: Any, size: int) -> Iterator[tuple[int, int, float]]:
    """Yields the parent, the token and the probability of a TREE's nodes from 1 up to `size`."""
    columns = (tree[name][1:size].tolist() for name in ("ancestors", "tokens", "probabilities"))
    for node, (ancestors, token, probability) in enumerate(zip(*columns, strict=True), start=1):
        yield (ancestors ^ 1 << node).bit_length() - 1, token, probability


def _write_tree(
    tree: Any, probabilities: Mapping[Path, float], bounds: Bounds, top_ks: Mapping[Path, int]
) -> list[Path]:
    """Fills a TREE with the likeliest of these paths, and returns those that the target is to verify.

    `top_ks` has the index of the drafter's top-k list behind each path that has one.
    """
    paths = sorted(probabilities, key=lambda path: (-probabilities[path], len(path)))[: bounds.nodes + 1]
    size = len(paths)
    totals = np.cumsum([probabilities[path] for path in paths])
    selected = size - 1 if bounds.node_costs is None else int((totals - bounds.node_costs[:size]).argmax())
    ancestors: dict[Path, int] = {}
    for node, path in enumerate(paths):
        ancestors[path] = ancestors.get(path[:-1], 0) | 1 << node
    tree["probabilities"] = 0
    tree["probabilities"][:size] = [probabilities[path] for path in paths]
    tree["rankings"][:size] = [top_ks.get(path, -1) for path in paths]
    tree["tokens"][1:size] = [path[-1] for path in paths[1:]]
    tree["depths"][:size] = [len(path) for path in paths]
    tree["ancestors"][:size] = list(ancestors.values())
    tree["size"] = size
    tree["selected"] = selected
    tree["expected"] = totals[selected]
    return paths[: selected + 1]


def constrain(tree: Any, constraint: Constraint, bounds: Bounds) -> list[bytes]:
    """Drops the nodes that are not allowed, adds forced ones, and returns the mask of each row to verify.

    The tree ends early where the grammar has used up its time for the round.
    """
    paths = [Path()]
    children = defaultdict[Path, dict[int, float]](dict)  # They have their probabilities given the parent.
    for parent, token, probability in _edges(tree, int(tree["size"])):
        paths.append((*paths[parent], token))
        children[paths[parent]][token] = min(probability / tree["probabilities"].item(parent), 1)
    top_ks = dict(zip(paths, tree["rankings"].tolist(), strict=False))

    # A best-first search, on a heap of negated probabilities. Forced nodes do not count against `most`.
    found: dict[Path, float] = {}
    waiting = [(-1.0, Path())]
    most = min(bounds.nodes + 1, 2 * (int(tree["selected"]) + _EXTRA_NODES))
    forced_nodes = 0
    while waiting and len(found) < min(most + forced_nodes, bounds.nodes + 1):
        negated, path = heapq.heappop(waiting)
        found[path] = -negated
        if len(path) == bounds.depth or constraint.over_budget:
            continue
        if (forced_tokens := constraint.forced(path)) and constraint.allows(path, forced_tokens[0]):
            allowed = {forced_tokens[0]: 1.0}
            lost = 0.0
            forced_nodes += 1
        else:
            allowed = {
                token: probability
                for token, probability in children[path].items()
                if constraint.allows(path, token)
            }
            lost = sum(children[path].values()) - sum(allowed.values())
        for token, probability in allowed.items():  # The allowed ones share what the others have lost.
            heapq.heappush(waiting, (negated * min(probability / max(1 - lost, 1e-6), 1), (*path, token)))
    masks = []
    for path in _write_tree(tree, found, bounds, top_ks):
        masks.append(constraint.mask(path))
        if constraint.over_budget:
            break
    tree["selected"] = len(masks) - 1
    return masks


class TreeTranslator:
    """Turns a tree of a drafter's own tokens into one of the target's, through their text.

    It serves one request, and remembers which nodes of its last tree the drafter has read.
    """

    def __init__(self, to_target: Retokenizer, to_drafter: Retokenizer) -> None:
        self._to_target = to_target
        self.to_drafter = to_drafter
        self.keys: list[int] = []  # The key of each expanded node, as in a TREE.

    def translate(self, tree: Any, passes: int, bounds: Bounds) -> None:
        """Rewrites a TREE in the target's tokens. Its candidates stay the drafter's."""
        self.keys = tree["keys"][1 : 1 + tree["pass_rows"][:passes].sum()].tolist()
        _write_tree(tree, self._probabilities(tree, bounds.depth), bounds, {})

    def _probabilities(self, tree: Any, depth: int) -> dict[Path, float]:
        """Returns the probability of each path of the target's tokens.

        Each node stands for the case that the text follows it and none of its children. That text is
        tokenized for the target, and the case counts for each path that they start with. So "." with the
        child "\\n" gives two siblings, if the target has one token for both.
        """
        paths = [Path()]
        ends_here = [tree["probabilities"].item(0)]
        size = min(int(tree["size"]), 2 * int(tree["selected"]) + _EXTRA_NODES)
        for parent, token, probability in _edges(tree, size):
            paths.append(self._to_target.extended(paths[parent], token))
            ends_here.append(probability)
            ends_here[parent] -= probability
        found: dict[Path, float] = defaultdict(float)
        for path, probability in zip(paths, ends_here, strict=True):
            for length in range(min(len(path), depth) + 1 if probability > 0 else 0):
                found[path[:length]] += probability
        return found


def top_ks_along(tokens: Sequence[int], keys: list[int]) -> list[int]:
    """Returns the index of the top-k list for each token of a path, as far as there is one."""
    indices = [0]
    for token in tokens[:-1]:
        if (key := token * NODES + indices[-1]) not in keys:
            break
        indices.append(1 + keys.index(key))
    return indices
