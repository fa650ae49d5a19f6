"""What the drafter and the lookup expect in one round, merged into one tree."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from specfast.drafters.base import Draft, Path, Ranker, Ranking, Work
from specfast.planning.calibration import Calibration, Repeat
from specfast.settings import MAX_DRAFT


class Node(NamedTuple):
    chance: float  # that the path to here is accepted
    path: Path
    parent: int


def draft_of(nodes: list[Node]) -> Draft:
    return Draft([node.parent for node in nodes[1:]], [node.path[-1] for node in nodes[1:]])


class Guesses:
    def __init__(
        self, calibration: Calibration, depth: int, sequel: Sequence[int] = (), match: int = 0
    ) -> None:
        self.depth = self.ranked_depth = depth  # of the tree, and of what the drafter can reach
        self._calibration, self._sequel, self._match = calibration, tuple(sequel), match
        self._ranked: dict[Path, list[Ranking]] = {}
        self._children: dict[Path, dict[int, float]] = {}

    def ranking(self, path: Path) -> Ranking | None:
        """The drafter's candidates for the token after a node."""
        if path in self._ranked:
            return self._ranked[path][0]
        from_root = self._ranked.get((), [])
        return from_root[len(path)] if len(path) < len(from_root) else None

    def children(self, path: Path) -> dict[int, float]:
        if path not in self._children:
            depth, sequel = len(path), self._sequel
            repeats = depth < len(sequel) and path == sequel[:depth]
            repeat = Repeat(sequel[depth], self._match + depth) if repeats else None
            self._children[path] = self._calibration.chances(self.ranking(path), repeat)
        return self._children[path]

    def unexplained(self, path: Path) -> float:
        """The chance that none of a node's children is right. Only then can a drafter's pass help."""
        return 1 - sum(self.children(path).values())

    def best(self, count: int, floor: float = 0) -> list[Node]:
        """The root, and then the likeliest nodes in order, which puts parents first."""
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
        """Those of the nodes that the drafter could rank next."""
        return [
            node
            for node in nodes
            if len(node.path) < self.ranked_depth
            and (not node.path or node.path[:-1] in self._ranked)
            and self.ranking(node.path) is None
        ][: MAX_DRAFT + 1 - len(self._ranked)]

    def rank(self, drafter: Ranker, nodes: list[Node]) -> Work[list[list[Ranking]]]:
        paths = [node.path for node in nodes]
        rankings = yield from drafter.rank(paths)
        self._ranked.update(zip(paths, rankings, strict=True))
        if not paths[0]:
            self._children.clear()
        for path in paths:
            self._children.pop(path, None)
        return rankings


def likeliest_tree(drafter: Ranker, count: int, depth: int) -> Work[Draft]:
    """Of a fixed size, from the drafter alone, and unaffected by what has gone before."""
    guesses = Guesses(Calibration(), drafter.begin(depth))
    # The last of a full tree could only have children that are less likely still.
    while batch := guesses.frontier(guesses.best(count - 1))[: -(-count // 4)]:
        yield from guesses.rank(drafter, batch)
    return draft_of(guesses.best(count))
