"""A draft, and what a drafter has to offer."""

from dataclasses import dataclass
from typing import Protocol

from specfast.backends.state import Row
from specfast.cache import LANE


def root_row(token: int, position: int, draws_at: int) -> Row:
    return Row(token, LANE, position, position, draws_at=draws_at)


def child_row(parent: Row, node: int) -> Row:
    return Row(
        0, LANE, parent.position + 1, parent.base, node, parent.ancestors | 1 << node, parent.draws_at + 1
    )


@dataclass(frozen=True)
class Draft:
    """A tree of guesses. Node 0 is the last committed token; the lists start at node 1."""

    parents: list[int]  # a parent comes before its children
    tokens: list[int]  # empty where the drafter has left them in Step.drafts

    @classmethod
    def chain(cls, tokens: list[int]) -> "Draft":
        return cls(list(range(len(tokens))), tokens)

    def rows(self, root: Row) -> list[Row]:
        rows = [root]
        for node, parent in enumerate(self.parents, start=1):
            rows.append(child_row(rows[parent], node))
        return rows


NO_DRAFT = Draft([], [])


class Drafter(Protocol):
    """Guesses for one request, whose growing list of tokens it was given at the start."""

    def chain(self, length: int) -> Draft:
        """At most `length` tokens in a row."""

    def tree(self, nodes: int, depth: int) -> Draft:
        """At most `nodes` tokens, on paths of at most `depth`."""

    def advance(self, path: list[int]) -> None:
        """Ends a round. `path` lists the accepted nodes, the root first."""

    def close(self) -> None:
        """Gives back whatever the request held."""
