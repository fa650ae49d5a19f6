"""Drafts a whole block in one pass of a DFlash model, which reads the target's auxiliary hidden states.

The drafter's context is the keys and values that it makes of those states. The target's own pass
stores them in a second cache behind the same block tables, so they are committed, freed and
recomputed together with the target's.
"""

from dataclasses import dataclass
from itertools import compress
from typing import Any, Generic, cast

import numpy as np
import torch
from torch import Tensor

from specfast.backends.base import Norm, Weight
from specfast.backends.state import NODES, ForwardBatch, Row, table_of
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.tensors import StoredTensor
from specfast.drafters.base import Proposer, Speculator
from specfast.drafters.kinds.dflash_config import (
    DFlashConfig,
    looks_like_dflash,
    read_config,
    refuse_unsupported,
)
from specfast.drafters.kinds.trained import TrainedSpec, activations, fuse, propose
from specfast.drafters.registry import DrafterSpec, register
from specfast.loader.loader import Loader
from specfast.loader.packing import weight_bytes
from specfast.models.cache import ModelCache
from specfast.models.decoder import Decoder
from specfast.models.layers.attention import Attention, AttentionConfig
from specfast.models.layers.base import Shapes
from specfast.models.shapes import HEAD, layer_shapes
from specfast.models.stored import M, N, StoredMatrix, StoredNorm
from specfast.models.weights import LayerWeights, ModelWeights, layer_reader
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
class DFlashWeights(Generic[M, N]):
    """Holds the drafter's own weights. It uses the target's embedding."""

    features: list[M]  # Each multiplies one auxiliary hidden state, and the products are added up.
    feature_norm: N
    context_kv: list[M]  # Each projects that sum to one layer's keys and values.
    layers: list[LayerWeights[N]]
    norm: N
    head: M | None  # Without a reduced vocabulary, it uses the target's.


@dataclass(frozen=True)
class DFlashSpec(TrainedSpec[DFlashConfig]):
    def shapes(self) -> Shapes:
        decoder = self.config.decoder
        shapes: Shapes = {"fc.weight": (decoder.hidden, len(self.config.aux_layers) * decoder.hidden)}
        shapes |= dict.fromkeys(("hidden_norm.weight", "norm.weight"), (decoder.hidden,))
        shapes |= {HEAD: (decoder.vocabulary, decoder.hidden)} if self.config.reduced else {}
        return shapes | layer_shapes(decoder)

    def select(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Leaves out the frozen copies of the target's embedding and head."""
        refuse_unsupported(Fields({}, self.name), list(tensors))
        copies = {"embed_tokens.weight", *([] if self.config.reduced else [HEAD])}
        return {name: tensor for name, tensor in tensors.items() if name not in copies}

    def stored(self) -> DFlashWeights[StoredMatrix, StoredNorm]:
        decoder = self.config.decoder
        context_kv = [
            attention.qkv_matrix(layer_reader(decoder, self.reader, index), heads=())
            for index, attention in enumerate(decoder.of_kind(AttentionConfig))
        ]
        return DFlashWeights(
            self.features(),
            self.norm("hidden_norm"),
            context_kv,
            self.layers(),
            self.norm("norm"),
            self.matrix(HEAD) if self.config.reduced else None,
        )

    def build(self, weights: Any, target: Target, prefix_cache: bool) -> "DFlash":
        return DFlash(self, weights, target)


@register(looks_like_dflash, priority=-2)  # A variant that has a kind of its own goes to that.
def open_dflash(files: ModelFiles, loader: Loader) -> DrafterSpec:
    return DFlashSpec.open(files, loader, read_config(files, loader, ["DFlashDraftModel"])[0])


class DFlash(Speculator):
    samples = True

    def __init__(self, spec: DFlashSpec, weights: DFlashWeights[Weight, Norm], target: Target) -> None:
        self._backend = backend = target.decoder.backend
        self._queue = backend.queue
        self._weights = weights
        self._target = target
        self.config = config = spec.config
        self.block_size = config.size if config.from_anchor else config.size - 1
        self.bytes_per_pass = weight_bytes(spec.stored().layers, backend) + spec.head_bytes(backend)
        batch = target.decoder.batch
        self._whole, self._causal, self._ranked = (
            ForwardBatch(batch.max_rows, batch.max_batch, backend.device) for _ in range(3)
        )
        self._whole.drafts.fill_(config.mask_token)
        self._ranked.drafts.fill_(config.mask_token)  # Penalties count these as the tokens in between.
        shared = target.decoder.weights
        model = ModelWeights(weights.layers, weights.norm, shared.embedding, weights.head or shared.head)
        self.decoder = Decoder(config.decoder, model, backend, self._whole, target.decoder.context + NODES)
        self._attentions = [cast(Attention, layer.mixer) for layer in self.decoder.layers]
        for attention in compress(self._attentions, config.causal):
            attention.mask = self._causal
        self._adapt_decoder()
        tables = target.pool.cache.block_tables
        self._cache = ModelCache(
            config.decoder.cache_specs,
            lambda kv_spec, layers: kv_spec.allocate(backend, layers, target.pool.size, tables),
            tables,
        )
        self._sums = [activations(target, config.decoder.hidden) for _ in range(2)]
        self._entries = activations(target, 2 * self._attentions[0].config.key_width)
        self._columns = spec.columns(backend.device)
        self._graphs = GraphRunner(backend, self._block_pass, batch.max_outputs + batch.max_batch)
        target.keep_aux_hidden_states(config.aux_layers, self._store_context)

    def _adapt_decoder(self) -> None:
        """Lets a subclass change the layers before their pass is captured."""

    def _store_context(self, aux: AuxHiddenStates) -> None:
        """Turns the target's hidden states into the drafter's keys and values, within the target's pass."""
        ops = self._backend
        batch = self._target.decoder.batch
        weights = self._weights
        states = [aux[number] for number in self.config.aux_layers]
        context = fuse(ops, states, weights.features, weights.feature_norm, self._sums, batch.count)
        entries = self._entries[: len(context)]
        for weight, attention, cache in zip(
            weights.context_kv, self._attentions, self._cache.layers, strict=True
        ):
            ops.linear(context, weight, entries, batch.count)
            attention.store(entries, cache, batch)
        for paged in self._cache.paged:
            ops.commit(paged, batch)

    def _block_pass(self, rows: int) -> None:
        propose(self._target, self.decoder.forward(self._cache, rows), self._columns, self._ranked)

    def proposer(self, request: RequestState, block_table: BlockTable) -> "DFlashProposer":
        return DFlashProposer(request, self, block_table)

    def run(self, inputs: list[SequenceInput]) -> int:
        """Runs the blocks. An input has its root once for each depth, and gets an output row for each.

        Unless the anchors predict too, node j of a block predicts its own token. The anchors then go
        last, without logits, and the others' logits serve as those of a chain's nodes 0, 1, ...
        """
        for block in inputs:
            self._target.pool.reserve(block.block_table, block.stop + len(block.outputs) + 1, block.req_index)
        lengths = np.array([len(block.outputs) for block in inputs])
        roots = np.array([block.outputs[0] for block in inputs])
        shift = 0 if self.config.from_anchor else 1
        owners = np.repeat(np.arange(len(inputs)), lengths)
        depths = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
        ranked = roots[owners] + _CHAIN[depths]
        owners = np.concatenate([owners, np.arange(shift * len(inputs))])
        nodes = np.concatenate([depths + shift, np.zeros(shift * len(inputs), dtype=np.int64)])
        causal = roots[owners] + _CHAIN[nodes]
        whole = causal.copy()
        whole[:, _ANCESTORS] = _CHAIN[lengths[owners] + shift - 1, _ANCESTORS] + 1
        for batch, rows in ((self._ranked, ranked), (self._causal, causal), (self._whole, whole)):
            self._queue.upload(batch.table, np.concatenate([(len(rows), len(ranked)), rows.ravel()]))
        self._note_layout(owners, nodes)
        self._graphs.run(len(whole))
        return len(whole)

    def _note_layout(self, owners: np.ndarray, nodes: np.ndarray) -> None:
        """Lets a subclass see the input that each row belongs to, and the row's place in its block."""

    def warm_up(self) -> None:
        for batch in (self._ranked, self._whole, self._causal):
            self._queue.upload(batch.table, [0, 0])
        self._graphs.warm_up()


class SemiAutoregressive(DFlash):
    """Adds a light head to the block, which scores a child given its parent. Later passes run only that."""

    def __init__(self, spec: DFlashSpec, weights: DFlashWeights[Weight, Norm], target: Target) -> None:
        self._batch = batch = target.decoder.batch
        # Each request slot has the row of the block's logits that serves its root.
        self._starts = torch.zeros(batch.max_batch, dtype=torch.int64, device=batch.table.device)
        super().__init__(spec, weights, target)
        self._expansions = GraphRunner(self._backend, self._expansion, batch.max_outputs)

    def _child_logits(self, rows: int, out: Tensor) -> None:
        """Calls the ops that score the children of the nodes in the target's batch."""
        raise NotImplementedError

    def _block_pass(self, rows: int) -> None:
        self.decoder.forward(self._cache, rows)

    def _expansion(self, rows: int) -> None:
        self._child_logits(rows, logits := self._target.decoder.logits[:rows])
        self._target.propose(logits, self._batch)

    def run(self, inputs: list[SequenceInput]) -> int:
        starts = [0] * self._batch.max_batch
        first = 0
        for block in inputs:
            starts[block.req_index] = first
            first += len(block.outputs)
        self._queue.upload(self._starts, starts)
        self._queue.upload(self._batch.table, table_of([block.outputs[0] for block in inputs]))
        rows = super().run(inputs)
        self.expand(len(inputs))
        return rows

    def expand(self, rows: int) -> None:
        self._expansions.run(rows)

    def warm_up(self) -> None:
        super().warm_up()
        self._queue.upload(self._batch.table, [0, 0])
        self._expansions.warm_up()


class DFlashProposer(Proposer):
    """Has no state of its own, since the target's pass stores the context and owns the pages."""

    def __init__(self, request: RequestState, model: DFlash, block_table: BlockTable) -> None:
        super().__init__(request)
        self._block_table = block_table
        self.first_pass_rows = model.config.size

    def first_pass(self, depth: int, nodes: int) -> SequenceInput:
        return SequenceInput.of(self._block_table, self.request.tokens, [self.request.root] * depth)
