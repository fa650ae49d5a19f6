"""Compares sequences of tokens."""

from collections.abc import Sequence


def common_start(one: Sequence[int], other: Sequence[int]) -> int:
    """Returns how many leading tokens are the same in both."""
    length = 0
    most = min(len(one), len(other))
    while length < most and one[length] == other[length]:
        length += 1
    return length
