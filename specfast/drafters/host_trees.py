"""Lets the host rewrite a tree that the device has grown, and holds one to a constraint."""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from specfast.text.constraint import Constraint, Path

_EXTRA_NODES = 6  # The host looks at twice the nodes that the device has selected, and so many more.


class Bounds(NamedTuple):
    nodes: int
    depth: int
    prices: np.ndarray | None  # With these, a tree keeps only the nodes that gain more than they cost.


def worth_reading(tree: Any) -> int:
    return min(int(tree["size"]), 2 * int(tree["selected"]) + _EXTRA_NODES)


def parents_of(tree: Any, size: int) -> list[int]:
    return [
        (bits ^ 1 << node).bit_length() - 1 for node, bits in enumerate(tree["ancestors"][:size].tolist())
    ]


def write_tree(
    tree: Any, chances: Mapping[Path, float], bounds: Bounds, rankings: Mapping[Path, int]
) -> list[Path]:
    """Fills a TREE with the likeliest of these paths, and returns those that the target is to verify."""
    paths = sorted(chances, key=lambda path: (-chances[path], len(path)))[: bounds.nodes + 1]
    size, totals = len(paths), np.cumsum([chances[path] for path in paths])
    selected = size - 1 if bounds.prices is None else int((totals - bounds.prices[:size]).argmax())
    ancestors: dict[Path, int] = {}
    for node, path in enumerate(paths):
        ancestors[path] = ancestors.get(path[:-1], 0) | 1 << node
    tree["chances"] = 0
    tree["chances"][:size] = [chances[path] for path in paths]
    tree["rankings"][:size] = [rankings.get(path, -1) for path in paths]
    tree["tokens"][1:size] = [path[-1] for path in paths[1:]]
    tree["depths"][:size] = [len(path) for path in paths]
    tree["ancestors"][:size] = list(ancestors.values())
    tree["size"], tree["selected"], tree["expected"] = size, selected, totals[selected]
    return paths[: selected + 1]


def constrain(tree: Any, constraint: Constraint, bounds: Bounds) -> list[bytes]:
    """Drops the nodes that are not allowed, adds forced ones, and returns the mask of each row to verify.

    The tree ends early where the grammar has used up its time for the round.
    """
    size = int(tree["size"])
    tokens, chances = tree["tokens"][:size].tolist(), tree["chances"][:size].tolist()
    paths, children = [Path()], defaultdict[Path, dict[int, float]](dict)
    for node, parent in enumerate(parents_of(tree, size)[1:], start=1):
        paths.append((*paths[parent], tokens[node]))
        children[paths[parent]][tokens[node]] = min(chances[node] / chances[parent], 1)
    rankings = dict(zip(paths, tree["rankings"].tolist(), strict=False))

    found: dict[Path, float] = {}
    waiting, most, forced = (
        [(-1.0, Path())],
        min(bounds.nodes + 1, 2 * (int(tree["selected"]) + _EXTRA_NODES)),
        0,
    )
    while waiting and len(found) < min(most + forced, bounds.nodes + 1):
        negated, path = heapq.heappop(waiting)
        found[path] = -negated
        if len(path) == bounds.depth or constraint.over_budget:
            continue
        if (next_ones := constraint.forced(path)) and constraint.allows(path, next_ones[0]):
            allowed, lost, forced = {next_ones[0]: 1.0}, 0.0, forced + 1
        else:
            allowed = {
                token: chance for token, chance in children[path].items() if constraint.allows(path, token)
            }
            lost = sum(children[path].values()) - sum(allowed.values())
        for token, chance in allowed.items():  # The allowed ones share what the others have lost.
            heapq.heappush(waiting, (negated * min(chance / max(1 - lost, 1e-6), 1), (*path, token)))
    masks = []
    for path in write_tree(tree, found, bounds, rankings):
        masks.append(constraint.mask(path))
        if constraint.over_budget:
            break
    tree["selected"] = len(masks) - 1
    return masks
