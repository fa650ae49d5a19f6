"""Turns a tree of a drafter's own tokens into one of the target's, through their text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from specfast.backends.state import NODES
from specfast.drafters.host_trees import EXTRA_NODES, Bounds, edges, write_tree
from specfast.text.constraint import Path
from specfast.text.retokenizer import Retokenizer


class TreeTranslator:
    """Serves one request, and remembers which nodes of its last tree the drafter has read."""

    def __init__(self, to_target: Retokenizer, to_drafter: Retokenizer) -> None:
        self._to_target = to_target
        self.to_drafter = to_drafter
        self.keys: list[int] = []  # The key of each expanded node, as in a TREE.

    def translate(self, tree: Any, passes: int, bounds: Bounds) -> None:
        """Rewrites a TREE in the target's tokens. Its candidates stay the drafter's."""
        self.keys = tree["keys"][1 : 1 + tree["pass_rows"][:passes].sum()].tolist()
        write_tree(tree, self._probabilities(tree, bounds.depth), bounds, {})

    def _probabilities(self, tree: Any, depth: int) -> dict[Path, float]:
        """Returns the probability of each path of the target's tokens.

        Each node stands for the case that the text follows it and none of its children. That text is
        tokenized for the target, and the case counts for each path that they start with. So "." with the
        child "\\n" gives two siblings, if the target has one token for both.
        """
        paths = [Path()]
        ends_here = [tree["probabilities"].item(0)]
        size = min(int(tree["size"]), 2 * int(tree["selected"]) + EXTRA_NODES)
        for parent, token, probability in edges(tree, size):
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
