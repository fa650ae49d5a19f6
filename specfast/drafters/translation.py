"""Turns a tree of a drafter's own tokens into one of the target's, through their text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from specfast.backends.state import NODES
from specfast.text.retokenizer import Retokenizer

Path = tuple[int, ...]

_EXTRA_NODES = 6  # Twice the nodes that the device has selected are translated, and so many more.


class TreeTranslator:
    """Serves one request, and remembers which nodes of its last tree the drafter has read."""

    def __init__(self, to_target: Retokenizer, to_drafter: Retokenizer) -> None:
        self._to_target, self.to_drafter = to_target, to_drafter
        self.keys: list[int] = []  # Each expanded node has its key, as in a TREE.

    def translate(self, tree: Any, passes: int, nodes: int, depth: int, prices: np.ndarray | None) -> None:
        """Rewrites a TREE in the target's tokens, with at most so many nodes and that depth.

        It keeps the likeliest, as far as they gain more than their `prices`. The rankings stay the drafter's.
        """
        self.keys = tree["keys"][1 : 1 + tree["pass_rows"][:passes].sum()].tolist()
        found = self._chances(tree, depth)
        paths = sorted(found, key=lambda path: (-found[path], len(path)))[: nodes + 1]
        totals = np.cumsum([found[path] for path in paths])
        selected = len(paths) - 1 if prices is None else int((totals - prices[: len(totals)]).argmax())
        ancestors: dict[Path, int] = {}
        for node, path in enumerate(paths):
            ancestors[path] = ancestors.get(path[:-1], 0) | 1 << node
        tree["chances"], tree["rankings"] = 0, -1
        tree["chances"][: len(paths)] = [found[path] for path in paths]
        tree["tokens"][1 : len(paths)] = [path[-1] for path in paths[1:]]
        tree["depths"][: len(paths)] = [len(path) for path in paths]
        tree["ancestors"][: len(paths)] = list(ancestors.values())
        tree["size"], tree["selected"], tree["expected"] = len(paths), selected, totals[selected]

    def _chances(self, tree: Any, depth: int) -> dict[Path, float]:
        """Returns the chance of each path of the target's tokens.

        Each node stands for the case that the text follows it and none of its children. That text is cut
        into the target's tokens, and the case counts for each path that they start with. So "." with the
        child "\\n" gives two siblings, if the target has one token for both.
        """
        size = min(int(tree["size"]), 2 * int(tree["selected"]) + _EXTRA_NODES)
        tokens, chances, ancestors = (
            tree[name][:size].tolist() for name in ("tokens", "chances", "ancestors")
        )
        paths, ends_here = [Path()], list(chances)
        for node in range(1, size):
            parent = (ancestors[node] ^ 1 << node).bit_length() - 1
            paths.append(self._to_target.extended(paths[parent], tokens[node]))
            ends_here[parent] -= chances[node]
        found: dict[Path, float] = defaultdict(float)
        for path, chance in zip(paths, ends_here, strict=True):
            for length in range(min(len(path), depth) + 1 if chance > 0 else 0):
                found[path[:length]] += chance
        return found


def rankings_along(tokens: Sequence[int], keys: list[int]) -> list[int]:
    """Returns the index of the ranking before each token of a path, as far as there is one."""
    rankings = [0]
    for token in tokens[:-1]:
        if (key := token * NODES + rankings[-1]) not in keys:
            break
        rankings.append(1 + keys.index(key))
    return rankings
