"""The tensors that ops read and write. They keep their addresses, so a captured pass can be replayed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

PAGE = 16  # tokens to a cache page
NODES = 64  # nodes in a tree, the root included: one bit each in Row.ancestors
OFF_PATH = -1  # in Step.chosen: the row was not accepted
INVALID = -2  # in Step.chosen: the row's logits are not numbers
_NUMPY = {torch.int64: np.int64, torch.float32: np.float32}


class Row(NamedTuple):
    """One token of a pass: a node of its sequence's tree. A committed token is a root.

    The row's keys go to cache entry `base + node`. It sees the entries below `base`, and entry
    `base + i` for each bit i of `ancestors`. Its position is the number of those that precede its
    own. The rows of a non-causal block have the bits of the later nodes too.
    """

    token: int  # read for a root; any other node takes its token from Step.drafts
    lane: int  # the sequence: an index into the page table, the drafts and the sampler
    position: int
    base: int
    node: int = 0
    ancestors: int = 1  # the node's own bit included
    draws_at: int = 0  # keys the noise: where in the text the token after this row would stand


class Step:
    """The rows of a pass, as a flat list over all sequences.

    The first `outputs` rows get logits. Among those a tree's rows are neighbours, parents first.
    """

    def __init__(self, max_rows: int, lanes: int, device: torch.device) -> None:
        self.table = torch.zeros(2 + max_rows * len(Row._fields), dtype=torch.int64, device=device)
        self.count, self.outputs = self.table[0:1], self.table[1:2]
        self.rows = self.table[2:].view(max_rows, -1)
        self.drafts = torch.zeros(lanes, NODES, dtype=torch.int64, device=device)
        self.chosen = torch.full((min(max_rows, lanes * NODES),), OFF_PATH, device=device)

    def write(self, outputs: Sequence[Row], others: Sequence[Row] = ()) -> None:
        values = [len(outputs) + len(others), len(outputs)]
        values += [field for row in (*outputs, *others) for field in row]
        write(self.table, np.array(values, dtype=np.uint64).view(np.int64))

    def read(self) -> list[Row]:
        rows = self.rows[: int(self.count)].cpu().numpy().view(np.uint64)
        return [Row(*row) for row in rows.tolist()]


class LaneSettings(NamedTuple):
    """A lane's row of Sampler.settings."""

    temperature: float = 0.0
    top_k: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    rejection: float = 0.0  # 1 where drafts are sampled from Sampler.proposals and put to the ratio test


class Sampler:
    """Each lane's sampling state."""

    def __init__(self, vocabulary: int, lanes: int, device: torch.device) -> None:
        self.settings = torch.tensor([LaneSettings()] * lanes, dtype=torch.float32, device=device)
        self.seeds = torch.zeros(lanes, dtype=torch.int64, device=device)
        self.bias = torch.zeros(lanes, vocabulary, dtype=torch.float32, device=device)
        # Twice a token's count in the output, plus one if it is in the prompt.
        self.seen = torch.zeros(lanes, vocabulary, dtype=torch.int32, device=device)
        # The distribution that each node's child was drawn from.
        self.proposals = torch.empty(lanes, NODES, vocabulary, dtype=torch.float32, device=device)


@dataclass(frozen=True)
class Cache:
    """One model's pool of pages. The order within a page is the back end's own."""

    keys: Tensor  # [layers, KV heads, pages, numbers in a page]
    values: Tensor
    table: Tensor  # int32 [lanes, pages of one sequence]
    head_dim: int


def write(tensor: Tensor, values: Sequence[float] | np.ndarray, start: int = 0) -> None:
    """Copies numbers from the host into part of a vector, without waiting for a GPU."""
    source = torch.from_numpy(np.asarray(values))
    if tensor.is_cuda:
        source = source.to(tensor.dtype).pin_memory()  # a copy, which PyTorch keeps until it has been sent
    tensor[start : start + len(values)].copy_(source, non_blocking=tensor.is_cuda)


def read(*tensors: Tensor) -> list[Any]:
    """Several int64 or float32 tensors as lists, in one wait for the device."""
    if len(tensors) == 1:
        return [tensors[0].tolist()]
    # Split in NumPy: after a pass has emptied the caches, each PyTorch op takes tens of microseconds.
    joined = torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors]).cpu().numpy()
    starts = accumulate((tensor.nbytes for tensor in tensors), initial=0)
    return [
        np.ndarray(tensor.shape, _NUMPY[tensor.dtype], joined, start).tolist()
        for tensor, start in zip(tensors, starts, strict=False)
    ]
