"""Drafts with EAGLE-3 (arXiv 2503.01840), one layer that reads the target's hidden states.

Its position t pairs the feature of the target's position t with token t + 1. The target's pass stores
its features behind its own block tables. A drafted node has none, and takes its parent's output instead.
An MTP layer runs as the same drafter, and differs only in how it joins the two.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from specfast.backends.base import Backend, Norm, Weight
from specfast.backends.state import PAGE, HiddenCache
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.tensors import StackedTensor, StoredTensor
from specfast.drafters import catalog
from specfast.drafters.kinds.draft_model import AutoregressiveProposer
from specfast.drafters.kinds.trained import (
    NEUTRAL,
    TrainedConfig,
    TrainedDrafter,
    TrainedSpec,
    TrainedWeights,
    check_target,
    flattened,
    hidden_state_ids,
)
from specfast.drafters.registry import DrafterSpec, register
from specfast.errors import ModelError
from specfast.loader.loader import Loader
from specfast.loader.packing import bytes_read
from specfast.models.config import ModelConfig
from specfast.models.families.common import llama_like, with_windows
from specfast.models.layers.attention import Attention
from specfast.models.layers.base import Workspace
from specfast.models.stored import M, N, StoredMatrix, StoredNorm, WeightReader
from specfast.models.weights import HEAD, read_layers
from specfast.runtime.block_table import BlockTable
from specfast.runtime.kv_pool import KVPool
from specfast.runtime.model_runner import ModelRunner, SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import AuxHiddenStates, Target

_EMBEDDING = "embed_tokens.weight"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class _TwoInputAttention(Attention[Any, Any]):
    """Its `qkv` projects the token's embedding, and `feature_qkv` adds the feature's share."""

    feature_qkv: Any

    def project(self, x: Tensor, qkv: Tensor, count: Tensor, work: Workspace) -> None:
        share = work.buffer("the feature's share", self.config.qkv_width)[: len(x)]
        super().project(work.buffer("embedded", x.shape[1])[: len(x)], qkv, count, work)
        work.ops.linear(x, self.feature_qkv, share, count)
        work.ops.add_norm(qkv, share, None, qkv, count)


@dataclass(frozen=True)
class EagleWeights(TrainedWeights[M, N]):
    aux_norms: list[N]  # There is one for each auxiliary hidden state, or none.
    embedding_norm: N | None
    feature_norm: N | None  # A row's feature gets this norm before the layer.


@dataclass(frozen=True)
class Eagle3Spec(TrainedSpec[TrainedConfig]):
    prefix_cache: bool = False
    norm_before_residual: bool = False  # The residual stream starts from the normed feature.
    norm_output: bool = False  # A child gets its parent's output after the final norm.
    fc_norm: bool = False  # Each auxiliary hidden state has a norm of its own.
    # With True, as in an MTP layer, the feature is the target's hidden state itself, and the layer's only
    # input is `fc` of the embedding and the feature.
    fuses_input: bool = False

    def select(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        if "mask_hidden" in tensors:
            raise ModelError(f"{self.name}: P-EAGLE drafters are not supported: take an EAGLE-3 one")
        return {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}

    def read(self, reader: WeightReader) -> EagleWeights[StoredMatrix, StoredNorm]:
        decoder = self.config.decoder
        target = self.config.target
        states = len(self.config.aux_layers)
        (layer,), norm = read_layers(decoder.with_attention(inputs=2), reader)
        (joined,) = layer.mixer.qkv.parts
        of_token, of_feature = (
            [StackedTensor(*(part.cut(1, slice(first, first + decoder.hidden)) for part in joined.parts))]
            for first in (0, decoder.hidden)
        )
        attention = _TwoInputAttention(
            **vars(layer.mixer) | {"qkv": replace(layer.mixer.qkv, parts=of_token)},
            feature_qkv=StoredMatrix(of_feature, reader.format),
        )
        # The residual stream is the feature's. The layer's own input norm is for the token.
        hidden_norm = self.norm(reader, "layers.0.hidden_norm")
        embedding = None
        if _EMBEDDING in self.tensors or decoder.hidden != target.hidden:
            embedding = reader.matrix(reader.tensor(_EMBEDDING, target.vocabulary, decoder.hidden))
        return EagleWeights(
            [replace(layer, mixer=attention, mixer_norm=None if self.norm_before_residual else hidden_norm)],
            norm,
            embedding,
            head=reader.matrix(reader.tensor(HEAD, decoder.vocabulary, decoder.hidden)),
            fc=self.fc(reader, states),
            aux_norms=[
                self.norm(reader, f"fc_norm.{i}", target.hidden) for i in range(states) if self.fc_norm
            ],
            embedding_norm=layer.mixer_norm,
            feature_norm=hidden_norm if self.norm_before_residual else None,
        )

    def bytes_per_token(self, backend: Backend) -> int:
        return super().bytes_per_token(backend) + self.config.decoder.hidden * backend.dtype.itemsize


def _is_eagle(config: Fields) -> bool:
    """The authors' own configs claim to be a Llama, and differ from one only by `draft_vocab_size`."""
    if kind := config.get("speculators_model_type"):
        return "eagle" in str(kind)
    named = str(config.get("architectures"))
    return "eagle" in named.lower() or bool(config.get("draft_vocab_size") and "ForCausalLM" in named)


def _aux_layers(config: Fields, target: ModelConfig) -> list[int]:
    """Each trainer has its own place for the layers, and most of them count outputs rather than inputs."""
    section = Fields(config.section("eagle_config"), config.model)
    count = len(target.layers)
    if not section.flag("use_aux_hidden_state", True):
        raise config.refuse("use_aux_hidden_state = false in its config is not supported")
    if config.get("target_layer_ids") is not None:
        return hidden_state_ids(config, "target_layer_ids", [], target, shift=1)
    # Files that start at 2 have counted inputs after all.
    if isinstance(ids := section.get(_LAYER_IDS), list):
        return hidden_state_ids(section, _LAYER_IDS, [], target, shift=0 if ids[:1] == [2] else 1)
    return hidden_state_ids(config, _LAYER_IDS, [2, count // 2, count - 3], target, shift=0)


@register(_is_eagle, priority=-1)
def open_eagle3(files: ModelFiles, loader: Loader) -> DrafterSpec:
    corrections = catalog.load().config_corrections.get(files.name, {})
    stored = Fields(files.json("config.json"), files.name).with_values(**corrections)
    target = loader.config
    kind = stored.get("speculators_model_type")
    named = str(stored.get("architectures"))
    if kind not in (None, "eagle3") or not (
        kind or "eagle3" in named.lower() or stored.get("draft_vocab_size")
    ):
        raise stored.refuse(f"of the EAGLE drafters, only EAGLE-3 is supported, not {kind or named}")
    config = flattened(stored, {**NEUTRAL, "norm_before_fc": False, "num_hidden_layers": 1})
    check_target(config, target, "target_hidden_size" if config.get("target_hidden_size") else "hidden_size")
    qwen3 = "Qwen3Eagle3Model" in named or bool(kind and config.get("model_type", "qwen3") == "qwen3")
    decoder = llama_like(config, head_dim=128 if qwen3 else None, qk_norm=qwen3)
    # Its own max_position_embeddings is only the length that it was trained on.
    decoder = with_windows(config, replace(decoder, context=target.context), [False])
    decoder = replace(
        decoder, vocabulary=config.size("draft_vocab_size", target.vocabulary, target.vocabulary)
    )
    flags = {key: config.flag(key) for key in ("norm_before_residual", "norm_output", "fc_norm")}
    described = TrainedConfig(decoder, target, _aux_layers(config, target))
    return Eagle3Spec.open(files, loader, described, drafter=Eagle, prefix_cache=loader.prefix_cache, **flags)


class Eagle(TrainedDrafter):
    """A decoder of one layer, whose input at each position is a token and a feature of the target's."""

    weights: EagleWeights[Weight, Norm]

    def __init__(self, spec: Eagle3Spec, weights: EagleWeights[Weight, Norm], target: Target) -> None:
        super().__init__(spec, weights, target, target.batch, target.decoder.context)
        self._fuses_input = spec.fuses_input
        self._norm_output = spec.norm_output
        self.bytes_per_pass += bytes_read(spec.stored.fc if spec.fuses_input else [], self.ops)
        self.pool = KVPool(
            self.config.decoder,
            self.ops,
            target.pool.size,
            self.decoder.context,
            target.batch.max_batch,
            spec.prefix_cache,
        )
        states = self.decoder.hidden.new_empty(target.pool.size * PAGE, self.config.decoder.hidden)
        self._features = HiddenCache(states, target.pool.cache.block_tables)
        self.runner = ModelRunner(self.decoder, self.pool, self._draft_pass)
        target.keep_aux_hidden_states(self.config.aux_layers, self._store_features)

    def proposer(self, request: RequestState, block_table: BlockTable) -> "EagleProposer":
        return EagleProposer(request, self, block_table)

    def _store_features(self, aux: AuxHiddenStates) -> None:
        states = [aux[number] for number in self.config.aux_layers]
        for index, norm in enumerate(self.weights.aux_norms):
            normed = self.buffer(f"normed state {index}", self.config.target.hidden)[: len(states[index])]
            self.ops.add_norm(states[index], None, norm, normed, self.batch.count)
            states[index] = normed
        features = states[0]
        if not self._fuses_input:
            features = self.buffer("features", self.config.decoder.hidden)[: len(features)]
            self.fuse(states, None, features)
        self.ops.store_hidden(features, self._features, self.batch, drafted=False)

    def _draft_pass(self, rows: int) -> None:
        embedded = self.buffer("embedded", self.config.decoder.hidden)[:rows]
        residual = self.decoder.residual[:rows]
        hidden = self.decoder.hidden[:rows]
        features = hidden if self._fuses_input else residual
        self.ops.embed(self.decoder.weights.embedding, self.batch, embedded)
        self.ops.add_norm(embedded, None, self.weights.embedding_norm, embedded, self.batch.count)
        self.ops.load_hidden(self._features, self.batch, features)
        if self.weights.feature_norm:
            self.ops.add_norm(features, None, self.weights.feature_norm, features, self.batch.count)
        if self._fuses_input:
            self.fuse([embedded, features], None, residual)
        logits = self.decoder.transform(self.pool.cache, rows)
        self.ops.store_hidden(
            hidden if self._norm_output else residual, self._features, self.batch, drafted=True
        )
        self.propose(logits, self.batch)


class EagleProposer(AutoregressiveProposer):
    """Reads all that it has missed in its next first pass, since such rows only need keys and values."""

    def __init__(self, request: RequestState, drafter: Eagle, targets_table: BlockTable) -> None:
        # Its tokens are the request's without the first, on which its cache still depends.
        super().__init__(request, drafter.pool, request.scope.pages + str(request.tokens[0]).encode())
        self._targets_pool = drafter.target.pool
        self._targets_table = targets_table

    def begin(self, depth: int, rows: float = math.inf) -> int:
        self._seen += self.request.tokens[len(self._seen) + 1 :]
        self._pool.match_prefix(self._block_table, self._seen, len(self._seen) - 1)
        return depth if self._reserve() else 0

    def first_pass(self, depth: int, nodes: int) -> SequenceInput:
        self._targets_pool.reserve(
            self._targets_table, len(self.request.tokens) + nodes, self.request.req_index
        )
        return super().first_pass(depth, nodes)
