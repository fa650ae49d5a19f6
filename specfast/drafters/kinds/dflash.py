"""Drafts a whole block in one pass of a DFlash model, which reads the target's auxiliary hidden states.

The drafter's context is the keys and values that it makes of those states. The target's own pass
stores them in a second cache behind the same block tables, so they are committed, freed and
recomputed together with the target's.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specfast.backends.base import Norm, Weight
from specfast.backends.state import NODES, ForwardBatch, Row, table_of
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.tensors import StoredTensor
from specfast.drafters.base import Proposer
from specfast.drafters.kinds.dflash_config import (
    DFlashConfig,
    looks_like_dflash,
    read_config,
    refuse_unsupported,
)
from specfast.drafters.kinds.trained import TrainedDrafter, TrainedSpec, TrainedWeights
from specfast.drafters.registry import DrafterSpec, register
from specfast.loader.loader import Loader
from specfast.models.cache import ModelCache
from specfast.models.stored import M, N, StoredMatrix, StoredNorm, WeightReader
from specfast.models.weights import HEAD, read_layers
from specfast.runtime.block_table import BlockTable
from specfast.runtime.graph_runner import GraphRunner
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import AuxHiddenStates, Target
from specfast.runtime.tree import tree_rows

_ROOT = Row(0, 0, 0, 0)
_ANCESTORS = Row._fields.index("ancestors")
# Added to a root's row, row i gives that of the node at depth i in a chain below it.
_CHAIN = table_of(tree_rows(_ROOT, range(NODES - 1)))[2:].reshape(NODES, -1) - _ROOT


@dataclass(frozen=True)
class DFlashWeights(TrainedWeights[M, N]):
    context_norm: N  # The context is this norm of `fc` of the auxiliary hidden states.
    context_attentions: list[Any]  # Each is a layer's `Attention`, whose `qkv` lacks the queries.


@dataclass(frozen=True)
class DFlashSpec(TrainedSpec[DFlashConfig]):
    def select(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Leaves out the frozen copies of the target's embedding and head."""
        refuse_unsupported(Fields({}, self.name), list(tensors))
        copies = {"embed_tokens.weight", *([] if self.config.reduced else [HEAD])}
        return {name: tensor for name, tensor in tensors.items() if name not in copies}

    def read(self, reader: WeightReader) -> DFlashWeights[StoredMatrix, StoredNorm]:
        decoder = self.config.decoder
        fc = self.fc(reader, len(self.config.aux_layers))
        layers, norm = read_layers(decoder, reader)
        attentions = []
        for index, layer in enumerate(layers):
            kv = layer.mixer.config.qkv_matrix(reader.under(f"layers.{index}"), decoder.hidden, heads=())
            attentions.append(replace(layer.mixer, qkv=kv))
        head = None
        if self.config.reduced:
            head = reader.matrix(reader.tensor(HEAD, decoder.vocabulary, decoder.hidden))
        return DFlashWeights(layers, norm, None, head, fc, self.norm(reader, "hidden_norm"), attentions)


@register(looks_like_dflash, priority=-2)  # A variant that has a kind of its own goes to that.
def open_dflash(files: ModelFiles, loader: Loader) -> DrafterSpec:
    return DFlashSpec.open(files, loader, read_config(files, loader, ["DFlashDraftModel"])[0], drafter=DFlash)


class DFlash(TrainedDrafter):
    config: DFlashConfig
    weights: DFlashWeights[Weight, Norm]

    def __init__(self, spec: DFlashSpec, weights: DFlashWeights[Weight, Norm], target: Target) -> None:
        batch = target.batch
        # A pass has the same rows in the first two, which differ in what a row sees. The third is for
        # `propose`, and has each row's logits as those of a chain's node.
        self._causal, self._whole, self._chains = (
            ForwardBatch(batch.max_rows, batch.max_batch, target.backend.device) for _ in range(3)
        )
        super().__init__(spec, weights, target, self._causal, target.decoder.context + NODES)
        self.decoder.work.non_causal_batch = self._whole
        self._causal.drafts.fill_(spec.config.mask_token)
        self._chains.drafts.fill_(spec.config.mask_token)  # Penalties count these as the tokens in between.
        self.block_size = spec.config.size if spec.config.from_anchor else spec.config.size - 1
        tables = target.pool.cache.block_tables
        self._cache = ModelCache(
            spec.config.decoder.cache_specs,
            lambda kv_spec, layers: kv_spec.allocate(self.ops, layers, target.pool.size, tables),
            tables,
        )
        self._graphs = GraphRunner(self.ops, self._block_pass, batch.max_outputs + batch.max_batch)
        target.keep_aux_hidden_states(spec.config.aux_layers, self._store_context)

    def _store_context(self, aux: AuxHiddenStates) -> None:
        """Turns the target's hidden states into the drafter's keys and values, within the target's pass."""
        states = [aux[number] for number in self.config.aux_layers]
        context = self.buffer("context", self.config.decoder.hidden)[: len(states[0])]
        self.fuse(states, self.weights.context_norm, context)
        for attention, cache in zip(self.weights.context_attentions, self._cache.layers, strict=True):
            entries = self.buffer("context entries", 2 * attention.config.key_width)[: len(context)]
            self.ops.linear(context, attention.qkv, entries, self.batch.count)
            attention.store(entries, cache, self.batch, self.decoder.work)
        for paged in self._cache.paged:
            self.ops.commit(paged, self.batch)

    def _block_pass(self, rows: int) -> None:
        self.propose(self.decoder.forward(self._cache, rows), self._chains)

    def proposer(self, request: RequestState, block_table: BlockTable) -> "DFlashProposer":
        return DFlashProposer(request, self.config.size, block_table)

    def run(self, inputs: list[SequenceInput]) -> int:
        """Runs the blocks. An input has its root once for each depth, and gets an output row for each.

        Unless the anchors predict too, node j of a block predicts its own token. The anchors then go
        last, without logits, and the others' logits serve as those of a chain's nodes 0, 1, ...
        """
        for block in inputs:
            self.target.pool.reserve(block.block_table, block.stop + len(block.outputs) + 1, block.req_index)
        lengths = np.array([len(block.outputs) for block in inputs])
        roots = np.array([block.outputs[0] for block in inputs])
        shift = 0 if self.config.from_anchor else 1
        owners = np.repeat(np.arange(len(inputs)), lengths)
        depths = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
        chains = roots[owners] + _CHAIN[depths]
        owners = np.concatenate([owners, np.arange(shift * len(inputs))])
        nodes = np.concatenate([depths + shift, np.zeros(shift * len(inputs), dtype=np.int64)])
        causal = roots[owners] + _CHAIN[nodes]
        whole = causal.copy()
        whole[:, _ANCESTORS] = _CHAIN[lengths[owners] + shift - 1, _ANCESTORS] + 1
        for batch, rows in ((self._chains, chains), (self._causal, causal), (self._whole, whole)):
            self.ops.queue.upload(batch.table, np.concatenate([(len(rows), len(chains)), rows.ravel()]))
        self._note_layout(owners, nodes)
        self._graphs.run(len(whole))
        return len(whole)

    def _note_layout(self, owners: np.ndarray, nodes: np.ndarray) -> None:
        """Lets a subclass see the input that each row belongs to, and the row's place in its block."""

    def warm_up(self) -> None:
        for batch in (self._chains, self._whole, self._causal):
            self.ops.queue.upload(batch.table, [0, 0])
        self._graphs.warm_up()


class SemiAutoregressive(DFlash):
    """Adds a light head to the block, which scores a child given its parent. Later passes run only that."""

    def __init__(self, spec: DFlashSpec, weights: DFlashWeights[Weight, Norm], target: Target) -> None:
        super().__init__(spec, weights, target)
        # Each request slot has the row of the block's logits that serves its root.
        self._starts = torch.zeros(target.batch.max_batch, dtype=torch.int64, device=self.ops.device)
        self._expansions = GraphRunner(self.ops, self._expansion, target.batch.max_outputs)

    def _child_logits(self, rows: int, out: Tensor) -> None:
        """Calls the ops that score the children of the nodes in the target's batch."""
        raise NotImplementedError

    def _block_pass(self, rows: int) -> None:
        self.decoder.forward(self._cache, rows)

    def _expansion(self, rows: int) -> None:
        self._child_logits(rows, logits := self.target.decoder.logits[:rows])
        self.target.propose(logits, self.batch)

    def run(self, inputs: list[SequenceInput]) -> int:
        starts = np.zeros(self.batch.max_batch, dtype=np.int64)
        starts[[block.req_index for block in inputs[1:]]] = np.cumsum(
            [len(block.outputs) for block in inputs[:-1]]
        )
        self.ops.queue.upload(self._starts, starts)
        self.ops.queue.upload(self.batch.table, table_of([block.outputs[0] for block in inputs]))
        rows = super().run(inputs)
        self.expand(len(inputs))
        return rows

    def expand(self, rows: int) -> None:
        self._expansions.run(rows)

    def warm_up(self) -> None:
        super().warm_up()
        self.ops.queue.upload(self.batch.table, [0, 0])
        self._expansions.warm_up()


class DFlashProposer(Proposer):
    """Has no state of its own, since the target's pass stores the context and owns the pages."""

    def __init__(self, request: RequestState, block_rows: int, block_table: BlockTable) -> None:
        super().__init__(request)
        self._block_table = block_table
        self.first_pass_rows = block_rows

    def first_pass(self, depth: int, nodes: int) -> SequenceInput:
        return SequenceInput.of(self._block_table, self.request.tokens, [self.request.root] * depth)
