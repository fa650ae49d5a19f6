"""Lets a draft model with recurrent layers grow a tree over several passes.

A state cannot be rewound, so it stays behind the root until the target has verified the tree. The op `recur`
needs a node's ancestors in the same batch, while a drafter's later passes have only new nodes. So each
recurrent layer keeps the inputs of the nodes that it has read, and runs the paths to the new ones again.
The host lays those paths out, which on a GPU is a wait before each later pass.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from specfast.backends.base import Backend, DeltaRule, Norm, Weight
from specfast.backends.state import NODES, PAGE, ForwardBatch, HiddenCache, Row, StateSlots, table_of
from specfast.models.cache import LayerCache, StateSpec
from specfast.models.config import ModelConfig
from specfast.models.decoder import Decoder
from specfast.models.layers.base import Sublayer, Workspace
from specfast.models.layers.delta_net import DeltaNet, DeltaNetConfig
from specfast.runtime.block_table import BlockTable
from specfast.runtime.cache.states import StatePool
from specfast.runtime.graph_runner import GraphRunner
from specfast.runtime.kv_pool import KVPool, pool_bytes
from specfast.runtime.model_runner import ModelRunner, SequenceInput
from specfast.runtime.tree import root_row, tree_rows

_SHUT = -1e4  # With this logit, a token's write strength is exactly 0, and so is its decay.


def state_bytes(config: ModelConfig, backend: Backend, max_batch: int, prefix_cache: bool) -> int:
    """Returns the memory that a draft model's recurrent layers take, at any context."""
    width = sum(spec.input_width for spec in config.cache_specs if isinstance(spec, StateSpec))
    kept_inputs = max_batch * NODES * width * backend.dtype.itemsize
    return pool_bytes(config, backend, 0, max_batch, prefix_cache, max_rows=0) + kept_inputs


class _RowIndex:
    """A list of row numbers on the device, by which the ops for hidden states gather and scatter rows."""

    def __init__(self, ops: Backend, batch: ForwardBatch) -> None:
        self._ops = ops
        self._batch = ForwardBatch(batch.max_outputs, batch.max_batch, ops.device)
        pages = torch.arange(batch.max_batch * NODES // PAGE, dtype=torch.int32, device=ops.device)
        self._block_tables = pages.view(batch.max_batch, -1)

    def upload(self, indices: Iterable[int]) -> None:
        rows = [Row(0, index // NODES, index % NODES, index % NODES) for index in indices]
        self._ops.queue.upload(self._batch.table, table_of([], rows))

    def gather(self, source: Tensor, out: Tensor) -> None:
        self._ops.load_hidden(HiddenCache(source, self._block_tables), self._batch, out)

    def scatter(self, x: Tensor, out: Tensor) -> None:
        self._ops.store_hidden(x, HiddenCache(out, self._block_tables), self._batch, drafted=False)


class _Paths:
    """The paths from the roots to some nodes, as a batch of whole trees. All recurrent layers share it."""

    def __init__(self, ops: Backend, batch: ForwardBatch) -> None:
        self._queue = ops.queue
        self.batch = ForwardBatch(batch.max_outputs, batch.max_batch, ops.device)
        self.batch.chosen.zero_()  # A commit takes every row.
        # Unlike the pool's own table, this names no snapshot to start from or to take.
        self.slots = torch.zeros(
            batch.max_batch, len(StateSlots._fields), dtype=torch.int64, device=ops.device
        )
        self.kept_rows = _RowIndex(ops, batch)  # For each row of the paths, its place among the kept inputs.
        self.kept_ends = _RowIndex(ops, batch)  # The same for the last node of each path.
        self.ends = _RowIndex(ops, batch)  # For the last node of each path, its row in `batch`.

    def lay_out(self, ends: Sequence[Row]) -> None:
        """Uploads the paths to these nodes, of which those of one request are neighbours."""
        rows: list[Row] = []
        row_of: dict[int, int] = {}  # By the place of a node's kept inputs, which is in the order of `rows`.
        for (req_index, base), own_ends in groupby(ends, lambda end: (end.req_index, end.base)):
            parents: dict[int, int] = {}
            for end in own_ends:
                path = [node for node in range(end.node + 1) if end.ancestors >> node & 1]
                parents.update(zip(path[1:], path, strict=False))
            nodes = [0, *sorted(parents)]
            row_of.update((req_index * NODES + node, row) for row, node in enumerate(nodes, len(rows)))
            root = root_row(0, base, 0, req_index)
            rows += tree_rows(root, [nodes.index(parents[node]) for node in nodes[1:]])
        kept_ends = [end.req_index * NODES + end.node for end in ends]
        self._queue.upload(self.batch.table, table_of(rows))
        self.kept_rows.upload(row_of)
        self.kept_ends.upload(kept_ends)
        self.ends.upload(row_of[place] for place in kept_ends)


@dataclass(frozen=True)
class _Layer:
    """A recurrent layer with the inputs that it keeps, which have the row `req_index * NODES + node`."""

    net: DeltaNet[Weight, Norm]
    kept: Tensor
    paths: _Paths

    def project(self, x: Tensor, work: Workspace) -> Tensor:
        inputs = work.buffer("recurrent inputs", self.kept.shape[1])[: len(x)]
        work.ops.linear(x, self.net.qkv, inputs, work.batch.count)
        return inputs

    def recur(
        self, inputs: Tensor, cache: LayerCache, batch: ForwardBatch, work: Workspace, commit: bool = False
    ) -> Tensor:
        net = self.net
        rule = DeltaRule(net.config.key_heads, net.config.key_dim, net.taps, net.decay, net.norm)
        outputs = work.buffer("recurrent outputs", net.config.value_width)
        work.ops.recur(inputs, rule, cache.store, cache.layer, batch, outputs, commit)
        return outputs

    def run_paths(self, cache: LayerCache, work: Workspace, commit: bool = False) -> Tensor:
        inputs = work.buffer("inputs of the paths", self.kept.shape[1], rows=work.batch.max_outputs)
        self.paths.kept_rows.gather(self.kept, inputs)
        return self.recur(inputs, cache, self.paths.batch, work, commit)


@dataclass(frozen=True)
class _FirstPass(Sublayer):
    """Advances the state through the root, and keeps the root's inputs with its gates shut.

    `recur` advances the state by every root that it gets. Such a root can run again and change nothing.
    """

    layer: _Layer
    shut_gates: Tensor  # This is added to the roots' inputs.

    def forward(self, x: Tensor, cache: LayerCache, out: Tensor, count: Tensor, work: Workspace) -> None:
        inputs = self.layer.project(x, work)
        outputs = self.layer.recur(inputs, cache, work.batch, work)
        work.ops.linear(outputs[: len(x)], self.layer.net.out, out, count)
        roots = inputs[: len(self.shut_gates)]
        work.ops.add_norm(roots, self.shut_gates[: len(roots)], None, roots, work.batch.outputs)
        self.layer.paths.kept_ends.scatter(roots, self.layer.kept)


@dataclass(frozen=True)
class _LaterPass(Sublayer):
    """Reads new nodes, and leaves the state as it is."""

    layer: _Layer

    def forward(self, x: Tensor, cache: LayerCache, out: Tensor, count: Tensor, work: Workspace) -> None:
        paths = self.layer.paths
        paths.kept_ends.scatter(self.layer.project(x, work), self.layer.kept)
        along_paths = self.layer.run_paths(
            cache._replace(store=replace(cache.store, slots=paths.slots)), work
        )
        outputs = work.buffer("outputs of the new nodes", along_paths.shape[1])[: len(x)]
        paths.ends.gather(along_paths, outputs)
        work.ops.linear(outputs, self.layer.net.out, out, count)


def _with_mixers(decoder: Decoder, mixers: dict[int, Sublayer]) -> Decoder:
    """Returns a decoder with other mixers in these layers, which shares all buffers with this one."""
    layers = [
        replace(layer, mixer=mixers.get(index, layer.mixer))
        for index, layer in enumerate(decoder.weights.layers)
    ]
    other = copy.copy(decoder)
    other.weights = replace(decoder.weights, layers=layers)
    return other


class RecurrentRunner(ModelRunner):
    """Runs the passes of a draft model with recurrent layers."""

    def __init__(self, decoder: Decoder, pool: KVPool, ops: Callable[[Decoder, int], None]) -> None:
        """`ops` is as for a `ModelRunner`, but is also given the decoder to call."""
        backend = decoder.backend
        batch = decoder.batch
        (self._states,) = (each for each in pool.side_pools if isinstance(each, StatePool))
        self._paths = _Paths(backend, batch)
        self._accepted: dict[BlockTable, Row] = {}  # The states still have to advance up to these nodes.

        config = decoder.config.of_kind(DeltaNetConfig)[0]
        width = config.cache_spec.input_width
        shut_gates = decoder.hidden.new_zeros(batch.max_outputs, width)
        shut_gates[:, -2 * config.value_heads :] = _SHUT
        layers = {
            index: _Layer(layer.mixer, decoder.hidden.new_empty(batch.max_batch * NODES, width), self._paths)
            for index, layer in enumerate(decoder.weights.layers)
            if isinstance(layer.mixer, DeltaNet)
        }
        first = _with_mixers(decoder, {index: _FirstPass(each, shut_gates) for index, each in layers.items()})
        later = _with_mixers(decoder, {index: _LaterPass(each) for index, each in layers.items()})

        def commit() -> None:
            for index, layer in layers.items():
                layer.run_paths(pool.cache.layers[index], decoder.work, commit=True)

        super().__init__(decoder, pool, partial(ops, first))
        self._later_passes = GraphRunner(backend, partial(ops, later), batch.max_outputs)
        self._commit = backend.capture(commit)

    def run(self, inputs: Sequence[SequenceInput]) -> int:
        queue = self.decoder.backend.queue
        # This comes first, while the pool's table still names the snapshots that the last trees could reach.
        if self._accepted:
            self._paths.lay_out(list(self._accepted.values()))
            self._accepted.clear()
            queue.flush()
            self._commit()
        trees = [sequence for sequence in inputs if sequence.outputs]
        self._paths.kept_ends.upload(sequence.req_index * NODES for sequence in trees)
        rows = super().run(inputs)
        for sequence in trees:
            own = self._states.own_slot(sequence.block_table)
            slots = StateSlots(source=own, own=own)
            queue.upload(self._paths.slots, slots, start=sequence.req_index * len(slots))
        return rows

    def expand(self, rows: int) -> None:
        fields = len(Row._fields)
        (table,) = self.decoder.backend.queue.download(self.decoder.batch.table[: 2 + rows * fields])()
        nodes = table[2:].view(np.uint64).reshape(rows, fields)[: table[0]]
        self._paths.lay_out([Row(*node) for node in nodes.tolist()])
        self._later_passes.run(rows)

    def accept(self, table: BlockTable, req_index: int, count: int) -> None:
        """Has the state advance along the nodes 1 to `count`, which are a chain, before the next pass."""
        base = table.num_computed - 1
        self._accepted[table] = Row(0, req_index, base + count, base, count, ancestors=(2 << count) - 1)

    def forget(self, table: BlockTable) -> None:
        self._accepted.pop(table, None)

    def warm_up(self) -> None:
        self._paths.lay_out([])
        super().warm_up()
        self._later_passes.warm_up()
        self._commit()
