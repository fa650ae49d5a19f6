"""Compares sequences of tokens."""

from collections.abc import Sequence


def common_start(one: Sequence[int], other: Sequence[int]) -> int:
    """Returns how many leading tokens are the same in both."""
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
