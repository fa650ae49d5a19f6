"""Turns a tree of a drafter's own tokens into one of the target's, through their text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from specfast.backends.state import NODES
from specfast.drafters.host_trees import Bounds, parents_of, worth_reading, write_tree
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
        size = worth_reading(tree)
        tokens = tree["tokens"][:size].tolist()
        probabilities = tree["probabilities"][:size].tolist()
        paths = [Path()]
        ends_here = list(probabilities)
        for node, parent in enumerate(parents_of(tree, size)[1:], start=1):
            paths.append(self._to_target.extended(paths[parent], tokens[node]))
            ends_here[parent] -= probabilities[node]
        found: dict[Path, float] = defaultdict(float)
        for path, probability in zip(paths, ends_here, strict=True):
            for length in range(min(len(path), depth) + 1 if probability > 0 else 0):
                found[path[:length]] += probability
        return found


def rankings_along(tokens: Sequence[int], keys: list[int]) -> list[int]:
    """Returns the index of the top-k list for each token of a path, as far as there is one."""
    rankings = [0]
    for token in tokens[:-1]:
        if (key := token * NODES + rankings[-1]) not in keys:
            break
        rankings.append(1 + keys.index(key))
    return rankings
