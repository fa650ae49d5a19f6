"""Drafts a whole block in one pass of a DFlash model, which reads the target's auxiliary hidden states.

The drafter's context is the keys and values that it makes of those states. The target's own pass
stores them in a second cache behind the same block tables, so they are committed, freed and
recomputed together with the target's.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic

import torch

from specfast.backends.base import Backend, Norm, Weight
from specfast.backends.formats import BFLOAT16, WeightFormat
from specfast.backends.state import NODES, ForwardBatch, Row, write
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.tensors import StackedTensor, StoredTensor, check_tensors, read_tensors
from specfast.drafters.base import Drafting, Path, Proposer, Ranking, Speculator
from specfast.drafters.candidates import Candidates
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
from specfast.runtime.tree import Draft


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
        self._weights, self._pool, self._batch, self._last_rows = weights, target.pool, batch, 0
        self._whole, self._causal = (
            ForwardBatch(batch.max_rows, batch.max_batch, backend.device) for _ in range(2)
        )
        self._whole.drafts.fill_(config.mask_token)
        masks = [self._causal if causal else self._whole for causal in config.causal]
        model = ModelWeights(weights.layers, weights.norm, shared.embedding, shared.head)
        self.decoder = decoder = Decoder(
            own, model, backend, self._whole, target.decoder.context + NODES, masks
        )
        self.candidates = candidates = Candidates(target)
        self._cache = cache = backend.new_cache(
            len(own.layers), own.kv_heads, own.head_dim, target.pool.size, target.pool.cache.block_tables
        )
        self._buffers = [
            torch.empty(batch.max_rows, width, dtype=backend.dtype, device=backend.device)
            for width in (*[own.hidden] * 3, 2 * own.kv_heads * own.head_dim)
        ]
        self._graphs = GraphRunner(
            backend, lambda rows: candidates.propose(decoder.forward(cache, rows)), batch.max_outputs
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

    def run(self, inputs: list[SequenceInput]) -> None:
        """Ranks the tokens after each chain's root, and leaves the best ones in the batch's drafts.

        Node j of the block predicts its own token. So the anchors go last, without logits, and the
        others' logits serve as those of a chain's nodes 0, 1, ...
        """
        ranked: list[Row] = []
        for each in inputs:
            each.first, rows = len(ranked), each.outputs
            ranked += rows[:-1]
            self._pool.reserve(each.block_table, each.stop + len(rows), each.req_index)
            # Penalties must not count stale drafts.
            write(self._batch.drafts[each.req_index], [self.config.mask_token] * (len(rows) - 1))
        causal = [each.outputs for each in inputs]
        whole = [[row._replace(ancestors=rows[-1].ancestors) for row in rows] for rows in causal]
        for batch, blocks in ((self._causal, causal), (self._whole, whole)):
            batch.write([mask for rows in blocks for mask in rows[1:]], [rows[0] for rows in blocks])
        self._batch.write(ranked)
        count = len(ranked) + len(inputs)
        self._last_rows = count if self._graphs.run(count) else 0

    @property
    def last_rows(self) -> int:
        return self._last_rows

    def warm_up(self) -> None:
        for batch in (self._batch, self._whole, self._causal):
            batch.write([])
        self._graphs.warm_up()


class DFlashProposer(Proposer):
    """Has no state of its own, since the target's pass stores the context and owns the pages."""

    def __init__(self, request: RequestState, model: DFlash, block_table: BlockTable) -> None:
        super().__init__(request)
        self._model, self._block_table, self.first_pass_rows = model, block_table, model.config.size

    def _block(self, length: int) -> SequenceInput:
        rows = Draft.chain([0] * length).rows(self.request.root)
        return SequenceInput.of(self._block_table, self.request.tokens, rows)

    def begin(self, depth: int, rows: float = math.inf) -> int:
        return min(depth, self._model.block_size)

    def propose(self, paths: list[Path]) -> Drafting[list[list[Ranking]]]:
        yield [block := self._block(depth := self._model.block_size)]
        return [self._model.candidates.rankings(block.first, depth, self.request.settings.temperature)]

    def chain(self, length: int) -> Drafting[Draft]:
        yield [self._block(length)]
        return Draft(list(range(length)), [])
