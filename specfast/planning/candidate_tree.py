"""Merges the candidates of the drafter and of n-gram lookup into one tree for a round."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from specfast.drafters.base import Drafting, Path, Proposer, Ranking
from specfast.planning.calibration import Calibration, NgramMatch
from specfast.runtime.tree import Draft
from specfast.settings import MAX_DRAFT


class Node(NamedTuple):
    chance: float  # The path to here is accepted with this chance.
    path: Path
    parent: int


def draft_of(nodes: list[Node]) -> Draft:
    return Draft([node.parent for node in nodes[1:]], [node.path[-1] for node in nodes[1:]])


class CandidateTree:
    def __init__(
        self, calibration: Calibration, depth: int, continuation: Sequence[int] = (), match: int = 0
    ) -> None:
        """`continuation` is what followed an n-gram match of length `match`."""
        self.depth = self.ranked_depth = depth  # The drafter may not reach as deep as the tree does.
        self._calibration, self._sequel, self._match = calibration, tuple(continuation), match
        self._ranked: dict[Path, list[Ranking]] = {}
        self._children: dict[Path, dict[int, float]] = {}

    def ranking(self, path: Path) -> Ranking | None:
        """Returns the drafter's candidates for the token after a node, if it has been asked."""
        if path in self._ranked:
            return self._ranked[path][0]
        from_root = self._ranked.get((), [])
        return from_root[len(path)] if len(path) < len(from_root) else None

    def children(self, path: Path) -> dict[int, float]:
        if path not in self._children:
            depth, continuation = len(path), self._sequel
            follows = depth < len(continuation) and path == continuation[:depth]
            match = NgramMatch(continuation[depth], self._match + depth) if follows else None
            self._children[path] = self._calibration.chances(self.ranking(path), match)
        return self._children[path]

    def unexplained(self, path: Path) -> float:
        """Returns the chance that no child of a node is right. Only then can a drafter's pass help."""
        return 1 - sum(self.children(path).values())

    def best(self, count: int, floor: float = 0) -> list[Node]:
        """Returns the root and then the `count` likeliest nodes in order, which puts parents first."""
        nodes: list[Node] = []
        heap: list[tuple[float, Path, int]] = [(-1, (), 0)]
        while heap and len(nodes) <= count:
            negated, path, parent = heapq.heappop(heap)
            if len(path) < self.depth:
                for token, chance in self.children(path).items():
                    if -negated * chance > floor:
                        heapq.heappush(heap, (negated * chance, (*path, token), len(nodes)))
            nodes.append(Node(-negated, path, parent))
        return nodes

    def frontier(self, nodes: list[Node]) -> list[Node]:
        """Returns those of the nodes that the drafter could expand next."""
        return [
            node
            for node in nodes
            if len(node.path) < self.ranked_depth
            and (not node.path or node.path[:-1] in self._ranked)
            and self.ranking(node.path) is None
        ][: MAX_DRAFT + 1 - len(self._ranked)]

    def expand(self, proposer: Proposer, nodes: list[Node]) -> Drafting[list[list[Ranking]]]:
        """Has the drafter rank the children of these nodes, in one pass."""
        paths = [node.path for node in nodes]
        rankings = yield from proposer.propose(paths)
        self._ranked.update(zip(paths, rankings, strict=True))
        if not paths[0]:
            self._children.clear()
        for path in paths:
            self._children.pop(path, None)
        return rankings


def likeliest_tree(proposer: Proposer, count: int, depth: int) -> Drafting[Draft]:
    """Returns the drafter's likeliest tree of `count` nodes. Earlier rounds have no influence on it."""
    tree = CandidateTree(Calibration(), proposer.begin(depth))
    # The last node of a full tree could only have children that are less likely still.
    while nodes := tree.frontier(tree.best(count - 1))[: -(-count // 4)]:
        yield from tree.expand(proposer, nodes)
    return draft_of(tree.best(count))
