"""Drafts with EAGLE-3 (arXiv 2503.01840), one layer that reads the target's hidden states.

Its position t pairs the feature of the target's position t with token t + 1. The target's pass stores
its features behind its own block tables. A drafted node has none, and takes its parent's output instead.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from specfast.backends.base import Backend, Norm, Weight
from specfast.backends.state import NODES, PAGE, HiddenCache, KVCache
from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.tensors import StackedTensor, StoredTensor
from specfast.drafters.base import Proposer, Speculator
from specfast.drafters.registry import DrafterSpec, register
from specfast.drafters.trained import (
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
from specfast.errors import ModelError
from specfast.loader.loader import Loader
from specfast.loader.packing import weight_bytes
from specfast.loader.stored import StoredMatrix, StoredNorm
from specfast.models.config import ModelConfig
from specfast.models.decoder import Decoder
from specfast.models.families.common import with_windows
from specfast.models.families.llama import llama_like
from specfast.models.shapes import HEAD, Shapes, layer_shapes
from specfast.models.weights import LayerWeights, M, ModelWeights, N
from specfast.runtime.block_table import BlockTable
from specfast.runtime.kv_pool import KVPool
from specfast.runtime.model_runner import ModelRunner, SequenceInput
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import AuxHiddenStates, Target
from specfast.runtime.tree import root_row

_EMBEDDING, _LAYER_IDS = "embed_tokens.weight", "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Eagle3Config(TrainedConfig):
    norm_before_residual: bool = False  # The residual stream starts from the normed feature.
    norm_output: bool = False  # A child gets its parent's output after the final norm.
    fc_norm: bool = False  # Each auxiliary hidden state has a norm of its own.


@dataclass(frozen=True)
class Eagle3Weights(Generic[M, N]):
    features: list[M]
    feature_norms: list[N]
    layer: LayerWeights[M, N]  # Its queries, keys and values are the share that the token contributes.
    hidden_norm: N
    hidden_qkv: M  # This gives the feature's share.
    norm: N
    head: M
    embedding: M | None  # Without one, it uses the target's.


@dataclass(frozen=True)
class Eagle3Spec(TrainedSpec[Eagle3Config]):
    def shapes(self) -> Shapes:
        own, target, count = self.config.decoder, self.config.target, len(self.config.aux_layers)
        shapes = layer_shapes(own) | dict.fromkeys(
            ("layers.0.hidden_norm.weight", "norm.weight"), (own.hidden,)
        )
        for name in (f"layers.0.{projection}.weight" for projection in own.names.qkv):
            shapes[name] = shapes[name][0], 2 * own.hidden
        shapes |= {
            f"fc_norm.{index}.weight": (target.hidden,) for index in range(count * self.config.fc_norm)
        }
        if _EMBEDDING in self.tensors or own.hidden != target.hidden:
            shapes[_EMBEDDING] = target.vocabulary, own.hidden
        return shapes | {"fc.weight": (own.hidden, count * target.hidden), HEAD: (own.vocabulary, own.hidden)}

    def select(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        if "mask_hidden" in tensors:
            raise ModelError(f"{self.name}: P-EAGLE drafters are not supported: take an EAGLE-3 one")
        return {name.replace("midlayer.", "layers.0."): each for name, each in tensors.items()}

    def stored(self) -> Eagle3Weights[StoredMatrix, StoredNorm]:
        mapper, own = self.mapper, self.config.decoder
        (layer,), norm = mapper.layers(), own.layers[0].mixer_norm
        (joined,), bias = layer.mixer.qkv.parts, layer.mixer.qkv.bias
        of_token, of_feature = (
            [StackedTensor(*(each.cut(1, slice(at, at + own.hidden)) for each in joined.parts))]
            for at in (0, own.hidden)
        )
        return Eagle3Weights(
            self.features(),
            [
                mapper.norm(f"fc_norm.{i}", norm)
                for i in range(len(self.config.aux_layers) * self.config.fc_norm)
            ],
            replace(layer, mixer=replace(layer.mixer, qkv=StoredMatrix(of_token, self.format, bias))),
            mapper.norm("layers.0.hidden_norm", norm),
            StoredMatrix(of_feature, self.format),
            mapper.norm("norm", norm),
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
    section, count = Fields(config.section("eagle_config"), config.model), len(target.layers)
    if not section.flag("use_aux_hidden_state", True):
        raise config.refuse("use_aux_hidden_state = false in its config is not supported")
    if config.get("target_layer_ids") is not None:
        return hidden_state_ids(config, "target_layer_ids", [], target, shift=1)
    # Files that start at 2 have counted inputs after all.
    if isinstance(ids := section.get(_LAYER_IDS), list):
        return hidden_state_ids(section, _LAYER_IDS, [], target, shift=int(ids[:1] != [2]))
    return hidden_state_ids(config, _LAYER_IDS, [2, count // 2, count - 3], target, shift=0)


@register(_is_eagle, priority=-1)
def open_eagle3(files: ModelFiles, loader: Loader) -> DrafterSpec:
    stored, target = Fields(files.json("config.json"), files.name), loader.config
    kind, named = stored.get("speculators_model_type"), str(stored.get("architectures"))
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


class _Eagle3Decoder(Decoder):
    def __init__(self, config: Eagle3Config, weights: Eagle3Weights[Weight, Norm], target: Target) -> None:
        own, shared = config.decoder, target.decoder
        model = ModelWeights(
            [weights.layer], weights.norm, weights.embedding or shared.weights.embedding, weights.head
        )
        super().__init__(own, model, shared.backend, shared.batch, shared.context)
        states = torch.empty(
            target.pool.size * PAGE, own.hidden, dtype=self.backend.dtype, device=self.backend.device
        )
        self.features = HiddenCache(states, target.pool.cache.block_tables)
        self._options, self._own = config, weights
        self._tokens, self._shares = activations(target, own.hidden), torch.empty_like(self._qkv)

    def forward(self, cache: KVCache, rows: int, aux: AuxHiddenStates | None = None) -> Tensor:
        ops, batch, weights, outputs = self.backend, self.batch, self._own, self.batch.outputs
        residual, x, delta, tokens = (
            each[:rows] for each in (self._residual, self.hidden, self._delta, self._tokens)
        )
        ops.embed(self.weights.embedding, batch, tokens)
        ops.add_norm(tokens, None, weights.layer.mixer_norm, tokens, batch.count)
        ops.load_hidden(self.features, batch, residual)
        normed = residual if self._options.norm_before_residual else x
        ops.add_norm(residual, None, weights.hidden_norm, normed, batch.count)
        self._attention(0, cache, normed, delta, outputs)
        ops.add_norm(residual, delta, weights.layer.mlp_norm, x, outputs)
        self._mlp(0, x, delta, outputs)
        ops.add_norm(residual, delta, weights.norm, x, outputs)
        ops.store_hidden(x if self._options.norm_output else residual, self.features, batch, drafted=True)
        ops.linear(x, weights.head, self.logits[:rows], outputs)
        return self.logits[:rows]

    def _project(self, index: int, x: Tensor, qkv: Tensor) -> None:
        share, count = self._shares[: len(x)], self.batch.count
        super()._project(index, self._tokens[: len(x)], qkv)
        self.backend.linear(x, self._own.hidden_qkv, share, count)
        self.backend.add_norm(qkv, share, None, qkv, count)


class Eagle3(Speculator):
    samples = True

    def __init__(
        self, spec: Eagle3Spec, weights: Eagle3Weights[Weight, Norm], target: Target, prefix_cache: bool
    ) -> None:
        backend, batch, config, stored = (
            target.decoder.backend,
            target.decoder.batch,
            spec.config,
            spec.stored(),
        )
        self.bytes_per_pass = weight_bytes([stored.layer, stored.hidden_qkv, stored.head], backend)
        self.target, self.decoder = target, _Eagle3Decoder(config, weights, target)
        self.pool = KVPool(
            config.decoder, backend, target.pool.size, target.decoder.context, batch.max_batch, prefix_cache
        )
        columns = spec.columns(backend.device)
        sums = [activations(target, config.decoder.hidden) for _ in range(2)]
        normed = [activations(target, config.target.hidden) for _ in weights.feature_norms]

        def store_features(aux: AuxHiddenStates) -> None:
            states = [aux[number] for number in config.aux_layers]
            for index, norm in enumerate(weights.feature_norms):
                backend.add_norm(
                    states[index], None, norm, out := normed[index][: len(states[index])], batch.count
                )
                states[index] = out
            features = fuse(backend, states, weights.features, None, sums, batch.count)
            backend.store_hidden(features, self.decoder.features, batch, drafted=False)

        def ops(rows: int) -> None:
            propose(target, self.decoder.forward(self.pool.cache, rows), columns, batch)

        self.runner = ModelRunner(self.decoder, self.pool, ops)
        target.keep_aux_hidden_states(config.aux_layers, store_features)

    def proposer(self, request: RequestState, block_table: BlockTable) -> "Eagle3Proposer":
        return Eagle3Proposer(request, self.pool, self.target.pool, block_table)


class Eagle3Proposer(Proposer):
    """Reads all that it has missed in its next first pass, since such rows only need keys and values."""

    first_pass_rows = 2

    def __init__(
        self, request: RequestState, pool: KVPool, targets_pool: KVPool, targets_table: BlockTable
    ) -> None:
        super().__init__(request)
        self._pool, self._targets_pool, self._targets_table = pool, targets_pool, targets_table
        # Its tokens are the request's without the first, on which its cache still depends.
        self._tokens: list[int] = []
        self._block_table = BlockTable(salt=request.scope.pages + str(request.tokens[0]).encode())

    def begin(self, depth: int, rows: float = math.inf) -> int:
        pool, table, tokens = self._pool, self._block_table, self._tokens
        tokens += self.request.tokens[len(tokens) + 1 :]
        pool.match_prefix(table, tokens, len(tokens) - 1)
        if pool.try_reserve(table, len(tokens) + NODES, self.request.req_index):
            return depth
        self.release()
        return 0

    def first_pass(self, depth: int, nodes: int) -> SequenceInput:
        request, tokens = self.request, self._tokens
        self._targets_pool.reserve(self._targets_table, len(request.tokens) + nodes, request.req_index)
        root = root_row(tokens[-1], len(tokens) - 1, len(request.tokens), request.req_index)
        return SequenceInput.of(self._block_table, tokens, [root], nodes)

    def release(self) -> None:
        self._pool.release(self._block_table)
