"""A tree of draft tokens, and the rows that it takes in a forward batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from specfast.backends.state import Row


def committed_rows(tokens: Sequence[int], start: int, stop: int, req_index: int = 0) -> list[Row]:
    """Returns the rows of tokens that are already part of the text, such as a prompt's."""
    return [Row(tokens[position], req_index, position, position) for position in range(start, stop)]


def root_row(token: int, position: int, noise_position: int, req_index: int = 0) -> Row:
    return Row(token, req_index, position, position, noise_position=noise_position)


def child_row(parent: Row, node: int) -> Row:
    ancestors = parent.ancestors | 1 << node
    return Row(
        0, parent.req_index, parent.position + 1, parent.base, node, ancestors, parent.noise_position + 1
    )


@dataclass(frozen=True)
class Draft:
    """A tree of draft tokens. Node 0 is the last committed token, and the lists start at node 1."""

    parents: list[int]  # A parent comes before its children.
    tokens: list[int]  # This is empty if the drafter has left the tokens in ForwardBatch.drafts.

    @classmethod
    def chain(cls, tokens: list[int]) -> "Draft":
        return cls(list(range(len(tokens))), tokens)

    def rows(self, root: Row) -> list[Row]:
        rows = [root]
        for node, parent in enumerate(self.parents, start=1):
            rows.append(child_row(rows[parent], node))
        return rows


NO_DRAFT = Draft([], [])
