"""The tensors that ops read and write. They keep their addresses, so a captured pass can be replayed."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PAGE = 16  # A page of the KV cache holds this many tokens.
NODES = 64  # A tree has at most this many nodes, its root included: one for each bit of Row.ancestors.
MAX_OUTPUTS = 512  # No more rows of a pass get logits.
OFF_PATH = -1  # In ForwardBatch.chosen, this marks a row that was not accepted.
INVALID = -2  # In ForwardBatch.chosen, this marks a row whose logits are not numbers.


class Row(NamedTuple):
    """A row is one token of a pass, and a node of its request's tree. A committed token is a root.

    The row's keys go to cache entry `base + node`. It sees the entries below `base`, and entry
    `base + i` for each bit i of `ancestors`. Its position is the number of those that precede its
    own. The rows of a non-causal block have the bits of the later nodes too.
    """

    token: int  # Only a root's is read. Other nodes take their tokens from ForwardBatch.drafts.
    req_index: int  # The request's slot indexes the block tables, the drafts and the sampler.
    position: int
    base: int
    node: int = 0
    ancestors: int = 1  # The node's own bit is included.
    noise_position: int = 0  # The position of the next token in the request's text keys the noise.


class ForwardBatch:
    """Holds the rows of a forward pass, as a flat list over all requests.

    The first `outputs` rows get logits. Among those a tree's rows are neighbours, parents first.
    """

    def __init__(self, max_rows: int, max_batch: int, device: torch.device) -> None:
        self.max_rows = max_rows
        self.max_batch = max_batch
        self.max_outputs = min(max_rows, max_batch * NODES, MAX_OUTPUTS)
        self.table = torch.zeros(2 + max_rows * len(Row._fields), dtype=torch.int64, device=device)
        self.count = self.table[0:1]
        self.outputs = self.table[1:2]
        self.rows = self.table[2:].view(max_rows, -1)
        self.drafts = torch.zeros(max_batch, NODES, dtype=torch.int64, device=device)
        self.chosen = torch.full((self.max_outputs,), OFF_PATH, device=device)

    def first(self, count: Tensor) -> "ForwardBatch":
        """Returns a view in which only the first `count` rows are live. It must keep all outputs."""
        view = copy.copy(self)
        view.count = count
        return view

    def write(self, outputs: Sequence[Row], others: Sequence[Row] = ()) -> None:
        write(self.table, table_of(outputs, others))

    def read(self) -> list[Row]:
        rows = self.rows[: int(self.count)].cpu().numpy().view(np.uint64)
        return [Row(*row) for row in rows.tolist()]


class SamplingParams(NamedTuple):
    """One request's row of Sampler.settings."""

    temperature: float = 0.0
    top_k: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    rejection: float = 0.0  # This is 1 if drafts are drawn from Sampler.proposals for rejection sampling.


class Sampler:
    """Holds the sampling state of each request slot."""

    def __init__(self, vocabulary: int, max_batch: int, device: torch.device) -> None:
        self.settings = torch.tensor([SamplingParams()] * max_batch, dtype=torch.float32, device=device)
        self.seeds = torch.zeros(max_batch, dtype=torch.int64, device=device)
        self.bias = torch.zeros(max_batch, vocabulary, dtype=torch.float32, device=device)
        # An entry is twice the token's count in the output, plus one if it is in the prompt.
        self.seen = torch.zeros(max_batch, vocabulary, dtype=torch.int32, device=device)
        # For each output row of the target's pass, this names a row of `masks`, or is -1. Such a mask has a
        # bit for each token, the lowest first, which is set if the token is allowed.
        self.mask_rows = torch.full((MAX_OUTPUTS,), -1, dtype=torch.int32, device=device)
        rows = min(max_batch * NODES, MAX_OUTPUTS)
        self.masks = torch.zeros(rows, -(-vocabulary // 32), dtype=torch.int32, device=device)
        # Under the rejection rule, a slot keeps for each node the distribution that its child was drawn from.
        # Each round shares the rows of one table out anew. A captured op finds a slot's by their address.
        self._proposal_table = self.bias.new_empty(0, vocabulary)
        self.proposals: dict[int, Tensor] = {}
        self.proposal_addresses = torch.zeros(max_batch, dtype=torch.int64, device=device)

    def allocate_proposals(self, rows: int) -> None:
        """Makes room for the proposals of this many nodes, in all slots together."""
        self._proposal_table = self.bias.new_empty(rows, self.bias.shape[1])
        write(self.proposal_addresses, self.place_proposals({}))

    def place_proposals(self, nodes: Mapping[int, int]) -> np.ndarray:
        """Gives these slots room for so many nodes each. Returns what `proposal_addresses` must then hold."""
        table = self._proposal_table
        *rooms, _ = table.split([*nodes.values(), len(table) - sum(nodes.values())])
        self.proposals = dict(zip(nodes, rooms, strict=True))
        addresses = np.full(len(self.proposal_addresses), table.data_ptr(), dtype=np.int64)
        addresses[list(nodes)] = [room.data_ptr() for room in rooms]
        return addresses


@dataclass(frozen=True)
class KVCache:
    """Holds one model's keys and values, in pages. The order within a page is the back end's own."""

    keys: Tensor  # [layers, KV heads, pages, numbers in a page]
    values: Tensor
    block_tables: Tensor  # int32 [requests, pages of one request]
    head_dim: int


class StateSlots(NamedTuple):
    """One request's row of StateCache.slots."""

    source: int  # The slot whose state the pass starts from. At position 0 it starts from nothing.
    own: int  # The slot that gets the new state.
    snapshot: int = 0  # The slot that gets a copy of the state after `snapshot_length` tokens.
    snapshot_length: int = 0


@dataclass(frozen=True)
class StateCache:
    """Holds the states of one model's recurrent layers.

    A value head's state is its matrix [key_dim, value_dim], and then the convolution's last inputs to its
    query, key and value, as [taps, 2 * key_dim + value_dim]. An input's row is its position modulo the taps.
    """

    states: Tensor  # float32 [layers, slots, value heads, numbers in a state]
    slots: Tensor  # int64 [requests, fields of StateSlots]


@dataclass(frozen=True)
class HiddenCache:
    """Holds a hidden state for each entry of a KV cache, behind that cache's block tables."""

    states: Tensor  # [pages * PAGE, width], in the type of the activations
    block_tables: Tensor


def table_of(outputs: Sequence[Row], others: Sequence[Row] = ()) -> np.ndarray:
    """Returns what `ForwardBatch.table` holds for these rows."""
    values = [len(outputs) + len(others), len(outputs), *chain(*outputs, *others)]
    return np.array(values, dtype=np.uint64).view(np.int64)


def write(tensor: Tensor, values: Sequence[float] | np.ndarray, start: int = 0) -> None:
    """Copies numbers into part of a vector at once. A round uses its back end's queue instead."""
    tensor[start : start + len(values)].copy_(torch.from_numpy(np.asarray(values)))
