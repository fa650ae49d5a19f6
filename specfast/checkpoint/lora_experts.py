"""Reads the updates that PEFT's `target_parameters` make to experts, which transformers holds stacked.

One pair of matrices serves all experts. A has each expert's rows together, and in B the experts take turns.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.tensors import Index, StoredTensor

# These are the parameters of a layer's experts, in PEFT's order. Each has the dimension of the hidden state.
STACKS = {"gate_up_proj": 1, "down_proj": 0}
_TURNED_BEFORE = 0, 20  # Earlier releases of PEFT may have taken a stack's channels for its columns.


class Experts(NamedTuple):
    """Describes the experts of an adapter's base."""

    counts: frozenset[int]  # A layer has one of these numbers of experts.
    hidden: int
    # This takes stacks apart, and gives each matrix the name that it has in the base.
    renamed: Callable[[Mapping[str, StoredTensor]], Mapping[str, StoredTensor]]


class LowRank(NamedTuple):
    """Is scale · left · right."""

    left: StoredTensor
    right: StoredTensor
    scale: float

    def _read(self, index: Index) -> Tensor:
        rows, columns = index
        return self.left[rows].double() @ (self.right.cut(1, columns)[:].double() * self.scale)

    def tensor(self) -> StoredTensor:
        return StoredTensor.whole(self._read, "F32", (self.left.shape[0], self.right.shape[1]))

    def of_expert(self, expert: int, experts: int, turned: bool) -> "LowRank":
        rank = self.right.shape[0] // experts
        left = self.left.cut(1, slice(expert, None, experts))
        right = self.right.cut(0, slice(expert * rank, (expert + 1) * rank))
        if turned:
            return LowRank(right.transpose(), left.transpose(), self.scale)
        return LowRank(left, right, self.scale)


def stacked_updates(
    config: Fields, updates: Mapping[str, tuple[LowRank, int]], hidden: int
) -> dict[str, StoredTensor]:
    """Takes one layer's updates by their parameters, each with its number of experts.

    Returns each as a stack of [experts, channels, columns].
    """
    shapes = {name: update.tensor().shape for name, (update, _) in updates.items()}
    turned = any(shape[STACKS[name]] != hidden for name, shape in shapes.items())
    version = tuple(map(int, re.findall(r"\d+", str(config.get("peft_version")))[:2]))
    if version < _TURNED_BEFORE and all(shape == (hidden, hidden) for shape in shapes.values()):
        raise config.refuse(
            "its updates of the experts are square, so it is unclear which way its release of PEFT has"
            " turned them: merge it with that release's merge_and_unload, and load the result"
        )
    stacks = {}
    for name, (update, experts) in updates.items():
        matrices = [update.of_expert(expert, experts, turned).tensor() for expert in range(experts)]
        stacks[name] = StoredTensor.stack_of(matrices)
    return stacks
