"""Drafts a whole block in one pass of a DFlash model, which reads the target's auxiliary hidden states.

The drafter's context is the keys and values that it makes of those states. The target's own pass
stores them in a second cache behind the same block tables, so they are committed, freed and
recomputed together with the target's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch

from specfast.backends.base import Backend, Norm, Weight
from specfast.backends.formats import BFLOAT16, WeightFormat
from specfast.backends.state import NODES, ForwardBatch, Row, table_of
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.tensors import StackedTensor, StoredTensor, check_tensors, read_tensors
from specfast.drafters.base import Proposer, Speculator
from specfast.drafters.dflash_config import DFlashConfig, looks_like_dflash, read_config, refuse_variants
from specfast.drafters.registry import DrafterSpec, register
from specfast.loader.loader import Loader
from specfast.loader.packing import packing, weight_bytes
from specfast.loader.shard import Shard
from specfast.loader.spec import ModelSpec
from specfast.loader.weights import StoredMatrix, StoredNorm, WeightMapper
from specfast.models.decoder import Decoder
from specfast.models.shapes import Shapes, layer_shapes, placeholders
from specfast.models.weights import LayerWeights, M, ModelWeights, N
from specfast.runtime.graph_runner import GraphRunner
from specfast.runtime.kv_pool import BlockTable
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import AuxHiddenStates, Target
from specfast.runtime.tree import tree_rows

_ROOT, _ANCESTORS = Row(0, 0, 0, 0), Row._fields.index("ancestors")
# Added to a root's row, row i gives that of the node at depth i in a chain below it.
_CHAIN = table_of(tree_rows(_ROOT, range(NODES - 1)))[2:].reshape(NODES, -1) - _ROOT


@dataclass(frozen=True)
class DFlashWeights(Generic[M, N]):
    """Holds the drafter's own weights. It uses the target's embedding and head."""

    features: list[M]  # Each multiplies one auxiliary hidden state, and the products are added up.
    feature_norm: N
    context_kv: list[M]  # Each projects that sum to one layer's keys and values.
    layers: list[LayerWeights[M, N]]
    norm: N


def _shapes(config: DFlashConfig) -> Shapes:
    hidden = config.decoder.hidden
    own: Shapes = dict.fromkeys(("hidden_norm.weight", "norm.weight"), (hidden,))
    return {"fc.weight": (hidden, len(config.aux_layers) * hidden)} | own | layer_shapes(config.decoder)


@dataclass(frozen=True)
class DFlashSpec(ModelSpec):
    config: DFlashConfig

    @classmethod
    def of(cls, name: str, config: DFlashConfig, format: WeightFormat) -> "DFlashSpec":
        return cls(name, Shard(config.decoder), placeholders(_shapes(config), config.decoder), format, config)

    def find_tensors(self, files: ModelFiles) -> Mapping[str, StoredTensor]:
        buffers = self.config.decoder.names.buffers
        tensors = {name: each for name, each in read_tensors(files).items() if not name.endswith(buffers)}
        refuse_variants(Fields({}, files.name), list(tensors))
        check_tensors(files.name, tensors, _shapes(self.config))
        return tensors

    def stored(self) -> DFlashWeights[StoredMatrix, StoredNorm]:
        own, mapper = self.config.decoder, WeightMapper(self.tensors, self.shard, self.format)
        joined, norm = self.tensors["fc.weight"], own.layers[0].mixer_norm
        slices = (joined.cut(1, slice(at, at + own.hidden)) for at in range(0, joined.shape[1], own.hidden))
        return DFlashWeights(
            [StoredMatrix([StackedTensor(each)], self.format) for each in slices],
            mapper.norm("hidden_norm", norm),
            [mapper.qkv(index, queries=False) for index in range(len(own.layers))],
            mapper.layers(),
            mapper.norm("norm", norm),
        )

    def weight_bytes(self, backend: Backend) -> int:
        return weight_bytes(self.stored(), backend)

    def load(self, target: Target) -> "DFlash":
        backend, stored, own = target.decoder.backend, self.stored(), self.config.decoder
        head = backend.weight_bytes(own.vocabulary, own.hidden, self.format)
        with packing(self.name, stored, backend) as packer:
            return DFlash(
                self.config, packer.all(stored), weight_bytes(stored.layers, backend) + head, target
            )


@register(looks_like_dflash, priority=-1)  # A variant that has a kind of its own goes to that.
def open_dflash(files: ModelFiles, loader: Loader) -> DrafterSpec:
    config = read_config(files, loader.config, loader.tokenizer)
    spec = loader.open_beside(files, DFlashSpec.of(files.name, config, loader.draft_format or BFLOAT16))
    return DrafterSpec(spec.load, spec.weight_bytes(loader.backend), spec.bytes_per_token(loader.backend))


class DFlash(Speculator):
    samples = True

    def __init__(
        self, config: DFlashConfig, weights: DFlashWeights[Weight, Norm], bytes_per_pass: int, target: Target
    ) -> None:
        backend, batch, shared, own = (
            target.decoder.backend,
            target.decoder.batch,
            target.decoder.weights,
            config.decoder,
        )
        self.config, self.block_size, self.bytes_per_pass = config, config.size - 1, bytes_per_pass
        self._weights, self._pool, self._batch, self._queue = weights, target.pool, batch, backend.queue
        self._whole, self._causal, self._ranked = (
            ForwardBatch(batch.max_rows, batch.max_batch, backend.device) for _ in range(3)
        )
        self._whole.drafts.fill_(config.mask_token)
        self._ranked.drafts.fill_(config.mask_token)  # Penalties count these as the tokens in between.
        masks = [self._causal if causal else self._whole for causal in config.causal]
        model = ModelWeights(weights.layers, weights.norm, shared.embedding, shared.head)
        self.decoder = decoder = Decoder(
            own, model, backend, self._whole, target.decoder.context + NODES, masks
        )
        self._cache = cache = backend.new_cache(
            len(own.layers), own.kv_heads, own.head_dim, target.pool.size, target.pool.cache.block_tables
        )
        self._buffers = [
            torch.empty(batch.max_rows, width, dtype=backend.dtype, device=backend.device)
            for width in (*[own.hidden] * 3, 2 * own.kv_heads * own.head_dim)
        ]
        ranking = self._ranked, target.sampler, target.trees.tokens, target.trees.scores
        self._graphs = GraphRunner(
            backend, lambda rows: backend.propose(decoder.forward(cache, rows), *ranking), batch.max_outputs
        )
        target.keep_aux_hidden_states(config.aux_layers, self._store_context)

    def _store_context(self, aux: AuxHiddenStates) -> None:
        """Turns the target's hidden states into the drafter's keys and values, within the target's pass."""
        ops, batch, weights, numbers = (
            self.decoder.backend,
            self._batch,
            self._weights,
            self.config.aux_layers,
        )
        total, term, normed, entries = (buffer[: len(aux[numbers[0]])] for buffer in self._buffers)
        for turn, index in enumerate(sorted(range(len(numbers)), key=numbers.__getitem__)):
            ops.linear(aux[numbers[index]], weights.features[index], term if turn else total, batch.count)
            ops.add_norm(total, term if turn else None, weights.feature_norm, normed, batch.count)
        for index, (weight, layer) in enumerate(zip(weights.context_kv, weights.layers, strict=True)):
            ops.linear(normed, weight, entries, batch.count)
            ops.rope_store(
                entries, self.decoder.rope_tables[index], self._cache, index, batch, layer.mixer.qk_norm
            )
        ops.commit(self._cache, batch)

    def proposer(self, request: RequestState, block_table: BlockTable) -> "DFlashProposer":
        return DFlashProposer(request, self, block_table)

    def run(self, inputs: list[SequenceInput]) -> int:
        """Ranks the tokens at each depth below the roots. An input has its root once for each depth.

        Node j of the block predicts its own token. So the anchors go last, without logits, and the
        others' logits serve as those of a chain's nodes 0, 1, ...
        """
        for each in inputs:
            self._pool.reserve(each.block_table, each.stop + len(each.outputs) + 1, each.req_index)
        lengths = np.array([len(each.outputs) for each in inputs])
        roots = np.array([each.outputs[0] for each in inputs])
        owners = np.repeat(np.arange(len(inputs)), lengths)
        depths = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
        ranked = roots[owners] + _CHAIN[depths]
        causal = np.concatenate([roots[owners] + _CHAIN[depths + 1], roots])
        whole = causal.copy()
        whole[:, _ANCESTORS] = _CHAIN[np.concatenate([lengths[owners], lengths]), _ANCESTORS] + 1
        for batch, rows in ((self._ranked, ranked), (self._causal, causal), (self._whole, whole)):
            self._queue.upload(batch.table, np.concatenate([(len(rows), len(ranked)), rows.ravel()]))
        return len(whole) * self._graphs.run(len(whole))

    def warm_up(self) -> None:
        for batch in (self._ranked, self._whole, self._causal):
            self._queue.upload(batch.table, [0, 0])
        self._graphs.warm_up()


class DFlashProposer(Proposer):
    """Has no state of its own, since the target's pass stores the context and owns the pages."""

    def __init__(self, request: RequestState, model: DFlash, block_table: BlockTable) -> None:
        super().__init__(request)
        self._block_table, self.first_pass_rows = block_table, model.config.size

    def first_pass(self, depth: int, nodes: int) -> SequenceInput:
        return SequenceInput.of(self._block_table, self.request.tokens, [self.request.root] * depth)
