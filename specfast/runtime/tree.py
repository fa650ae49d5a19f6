"""Makes the rows of a forward batch that the host knows ahead."""

from collections.abc import Sequence

from specfast.backends.state import Row


def committed_rows(tokens: Sequence[int], start: int, stop: int, req_index: int = 0) -> list[Row]:
    """Returns the rows of tokens that are already part of the text, such as a prompt's."""
    return [Row(tokens[position], req_index, position, position) for position in range(start, stop)]


def root_row(token: int, position: int, noise_position: int, req_index: int = 0) -> Row:
    return Row(token, req_index, position, position, 0, 1, noise_position)


def tree_rows(root: Row, parents: Sequence[int]) -> list[Row]:
    """Returns the rows of a tree. `parents` starts at node 1, and a parent comes before its children."""
    rows = [root]
    for node, parent in enumerate(parents, start=1):
        above = rows[parent]
        place = above.position + 1, root.base, node, above.ancestors | 1 << node
        rows.append(Row(0, root.req_index, *place, above.noise_position + 1))
    return rows
