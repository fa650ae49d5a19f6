"""Drafts with EAGLE-3 (arXiv 2503.01840), one layer that reads the target's hidden states.

Its position t pairs the feature of the target's position t with token t + 1. The target's pass stores
its features behind its own block tables. A drafted node has none, and takes its parent's output instead.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Generic

from torch import Tensor

from specfast.backends.base import Backend, Norm, Weight
from specfast.backends.state import NODES, PAGE, HiddenCache
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.tensors import StackedTensor, StoredTensor
from specfast.drafters.base import Proposer, Speculator
from specfast.drafters.kinds.trained import (
    NEUTRAL,
    TrainedConfig,
    TrainedSpec,
    activations,
    check_target,
    flattened,
    fuse,
    hidden_state_ids,
    propose,
)
from specfast.drafters.registry import DrafterSpec, register
from specfast.errors import ModelError
from specfast.loader.loader import Loader
from specfast.loader.packing import weight_bytes
from specfast.models.config import ModelConfig
from specfast.models.decoder import Decoder
from specfast.models.families.common import with_windows
from specfast.models.families.llama import llama_like
from specfast.models.layers.attention import Attention, AttentionConfig
from specfast.models.layers.base import Shapes, Workspace
from specfast.models.shapes import HEAD, layer_shapes
from specfast.models.stored import M, N, StoredMatrix, StoredNorm
from specfast.models.weights import LayerWeights, ModelWeights, PackedWeights
from specfast.runtime.block_table import BlockTable
from specfast.runtime.kv_pool import KVPool
from specfast.runtime.model_runner import ModelRunner, SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import AuxHiddenStates, Target
from specfast.runtime.tree import root_row

_EMBEDDING = "embed_tokens.weight"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Eagle3Config(TrainedConfig):
    norm_before_residual: bool = False  # The residual stream starts from the normed feature.
    norm_output: bool = False  # A child gets its parent's output after the final norm.
    fc_norm: bool = False  # Each auxiliary hidden state has a norm of its own.

    @property
    def feature_norms(self) -> list[str]:
        return [f"fc_norm.{index}" for index in range(len(self.aux_layers)) if self.fc_norm]


@dataclass(frozen=True)
class Eagle3Weights(Generic[M, N]):
    features: list[M]
    feature_norms: list[N]
    layer: LayerWeights[N]  # Its queries, keys and values are the share that the token contributes.
    hidden_norm: N
    hidden_qkv: M  # This gives the feature's share.
    norm: N
    head: M
    embedding: M | None  # Without one, it uses the target's.


@dataclass(frozen=True)
class Eagle3Spec(TrainedSpec[Eagle3Config]):
    def shapes(self) -> Shapes:
        decoder = self.config.decoder
        target = self.config.target
        shapes = layer_shapes(decoder)
        shapes |= dict.fromkeys(("layers.0.hidden_norm.weight", "norm.weight"), (decoder.hidden,))
        for projection in decoder.of_kind(AttentionConfig)[
            0
        ].qkv_names:  # It reads the token and the feature.
            name = f"layers.0.{projection}.weight"
            shapes[name] = shapes[name][0], 2 * decoder.hidden
        shapes |= {f"{name}.weight": (target.hidden,) for name in self.config.feature_norms}
        if _EMBEDDING in self.tensors or decoder.hidden != target.hidden:
            shapes[_EMBEDDING] = target.vocabulary, decoder.hidden
        features = len(self.config.aux_layers) * target.hidden
        return shapes | {"fc.weight": (decoder.hidden, features), HEAD: (decoder.vocabulary, decoder.hidden)}

    def select(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        if "mask_hidden" in tensors:
            raise ModelError(f"{self.name}: P-EAGLE drafters are not supported: take an EAGLE-3 one")
        return {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}

    def stored(self) -> Eagle3Weights[StoredMatrix, StoredNorm]:
        hidden = self.config.decoder.hidden
        (layer,) = self.layers()
        (joined,) = layer.mixer.qkv.parts
        of_token, of_feature = (
            [StackedTensor(*(part.cut(1, slice(first, first + hidden)) for part in joined.parts))]
            for first in (0, hidden)
        )
        attention = replace(layer.mixer, qkv=StoredMatrix(of_token, self.format, layer.mixer.qkv.bias))
        return Eagle3Weights(
            self.features(),
            [self.norm(name, self.config.target.hidden) for name in self.config.feature_norms],
            replace(layer, mixer=attention),
            self.norm("layers.0.hidden_norm"),
            StoredMatrix(of_feature, self.format),
            self.norm("norm"),
            self.matrix(HEAD),
            self.matrix(_EMBEDDING) if _EMBEDDING in self.tensors else None,
        )

    def bytes_per_token(self, backend: Backend) -> int:
        return super().bytes_per_token(backend) + self.config.decoder.hidden * backend.dtype.itemsize

    def build(self, weights: Any, target: Target, prefix_cache: bool) -> "Eagle3":
        return Eagle3(self, weights, target, prefix_cache)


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
    stored = Fields(files.json("config.json"), files.name)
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
    flags = map(config.flag, ("norm_before_residual", "norm_output", "fc_norm"))
    return Eagle3Spec.open(files, loader, Eagle3Config(decoder, target, _aux_layers(config, target), *flags))


class FeatureDrafter(Speculator):
    """A decoder of one layer, whose input at each position is a token and a feature of the target's."""

    samples = True

    def __init__(
        self, config: ModelConfig, weights: PackedWeights, target: Target, prefix_cache: bool
    ) -> None:
        backend = target.decoder.backend
        batch = target.decoder.batch
        self.target = target
        self.decoder = Decoder(config, weights, backend, batch, target.decoder.context)
        self.pool = KVPool(
            config, backend, target.pool.size, target.decoder.context, batch.max_batch, prefix_cache
        )
        states = self.decoder.hidden.new_empty(target.pool.size * PAGE, config.hidden)
        self.features = HiddenCache(states, target.pool.cache.block_tables)
        self.embedded = activations(target, config.hidden)  # This has the embeddings of a pass's tokens.

    def proposer(self, request: RequestState, block_table: BlockTable) -> "Eagle3Proposer":
        return Eagle3Proposer(request, self.pool, self.target.pool, block_table)


class _Eagle3Attention(Attention):
    """Projects the token's embedding, and adds the feature's share of the queries, keys and values."""

    def __init__(
        self,
        config: AttentionConfig,
        weights: Eagle3Weights[Weight, Norm],
        workspace: Workspace,
        embedded: Tensor,
    ) -> None:
        super().__init__(config, weights.layer.mixer, workspace)
        self._embedded = embedded
        self._hidden_qkv = weights.hidden_qkv
        self._share = workspace.buffer("the feature's share", config.qkv_width)

    def project(self, x: Tensor, qkv: Tensor) -> None:
        share = self._share[: len(x)]
        super().project(self._embedded[: len(x)], qkv)
        self.ops.linear(x, self._hidden_qkv, share, self.batch.count)
        self.ops.add_norm(qkv, share, None, qkv, self.batch.count)


class Eagle3(FeatureDrafter):
    def __init__(
        self, spec: Eagle3Spec, weights: Eagle3Weights[Weight, Norm], target: Target, prefix_cache: bool
    ) -> None:
        self._config = config = spec.config
        self._weights = weights
        # The residual stream is the feature's. The layer's own input norm is for the token.
        layer = replace(
            weights.layer, mixer_norm=None if config.norm_before_residual else weights.hidden_norm
        )
        embedding = weights.embedding or target.decoder.weights.embedding
        super().__init__(
            config.decoder, ModelWeights([layer], weights.norm, embedding, weights.head), target, prefix_cache
        )
        (attention,) = config.decoder.of_kind(AttentionConfig)
        self.decoder.layers[0].mixer = _Eagle3Attention(
            attention, weights, self.decoder.workspace, self.embedded
        )
        stored = spec.stored()
        self.bytes_per_pass = weight_bytes(
            [stored.layer, stored.hidden_qkv, stored.head], self.decoder.backend
        )
        self._columns = spec.columns(self.decoder.backend.device)
        self._sums = [activations(target, config.decoder.hidden) for _ in range(2)]
        self._normed = [activations(target, config.target.hidden) for _ in weights.feature_norms]
        self.runner = ModelRunner(self.decoder, self.pool, self._draft_pass)
        target.keep_aux_hidden_states(config.aux_layers, self._store_features)

    def _store_features(self, aux: AuxHiddenStates) -> None:
        ops = self.decoder.backend
        batch = self.decoder.batch
        states = [aux[number] for number in self._config.aux_layers]
        for index, norm in enumerate(self._weights.feature_norms):
            normed = self._normed[index][: len(states[index])]
            ops.add_norm(states[index], None, norm, normed, batch.count)
            states[index] = normed
        features = fuse(ops, states, self._weights.features, None, self._sums, batch.count)
        ops.store_hidden(features, self.features, batch, drafted=False)

    def _draft_pass(self, rows: int) -> None:
        ops = self.decoder.backend
        batch = self.decoder.batch
        embedded = self.embedded[:rows]
        residual = self.decoder.residual[:rows]
        ops.embed(self.decoder.weights.embedding, batch, embedded)
        ops.add_norm(embedded, None, self._weights.layer.mixer_norm, embedded, batch.count)
        ops.load_hidden(self.features, batch, residual)
        if self._config.norm_before_residual:
            ops.add_norm(residual, None, self._weights.hidden_norm, residual, batch.count)
        logits = self.decoder.transform(self.pool.cache, rows)
        output = self.decoder.hidden[:rows] if self._config.norm_output else residual
        ops.store_hidden(output, self.features, batch, drafted=True)
        propose(self.target, logits, self._columns, batch)


class Eagle3Proposer(Proposer):
    """Reads all that it has missed in its next first pass, since such rows only need keys and values."""

    first_pass_rows = 2

    def __init__(
        self, request: RequestState, pool: KVPool, targets_pool: KVPool, targets_table: BlockTable
    ) -> None:
        super().__init__(request)
        self._pool = pool
        self._targets_pool = targets_pool
        self._targets_table = targets_table
        # Its tokens are the request's without the first, on which its cache still depends.
        self._tokens: list[int] = []
        self._block_table = BlockTable(salt=request.scope.pages + str(request.tokens[0]).encode())

    def begin(self, depth: int, rows: float = math.inf) -> int:
        tokens = self._tokens
        tokens += self.request.tokens[len(tokens) + 1 :]
        self._pool.match_prefix(self._block_table, tokens, len(tokens) - 1)
        if self._pool.try_reserve(self._block_table, len(tokens) + NODES, self.request.req_index):
            return depth
        self.release()
        return 0

    def first_pass(self, depth: int, nodes: int) -> SequenceInput:
        request = self.request
        tokens = self._tokens
        self._targets_pool.reserve(self._targets_table, len(request.tokens) + nodes, request.req_index)
        root = root_row(tokens[-1], len(tokens) - 1, len(request.tokens), request.req_index)
        return SequenceInput.of(self._block_table, tokens, [root], nodes)

    def release(self) -> None:
        self._pool.release(self._block_table)
