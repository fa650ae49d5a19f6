"""Drafts with the multi-token prediction (MTP) layer that a checkpoint of Qwen3.5 or later brings along.

As in EAGLE-3, its position t pairs the target's hidden state at t with token t + 1, and a drafted node takes
its parent's output instead. It shares the target's embedding and head.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from specfast.backends.base import Backend, Norm, Weight
from specfast.backends.state import PAGE, HiddenCache, KVCache
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf_files import model_tensors
from specfast.checkpoint.quantized import merge_quantized
from specfast.checkpoint.tensors import StackedTensor, StoredTensor, check_tensors
from specfast.drafters.base import Speculator
from specfast.drafters.eagle3 import Eagle3Proposer
from specfast.drafters.registry import DrafterSpec
from specfast.drafters.trained import TrainedConfig, TrainedSpec, activations, fuse
from specfast.loader.loader import Loader
from specfast.loader.packing import bytes_read
from specfast.loader.stored import StoredMatrix, StoredNorm
from specfast.models.decoder import Decoder
from specfast.models.shapes import MTP, Shapes, layer_shapes, with_single_experts
from specfast.models.weights import LayerWeights, M, ModelWeights, N
from specfast.runtime.block_table import BlockTable
from specfast.runtime.kv_pool import KVPool
from specfast.runtime.model_runner import ModelRunner
from specfast.runtime.request_state import RequestState
from specfast.runtime.target import AuxHiddenStates, Target

_NORMS = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"


@dataclass(frozen=True)
class MtpWeights(Generic[M, N]):
    norms: list[N]  # They are in the order of _NORMS.
    features: list[M]  # These project the embedding and the hidden state.
    layer: LayerWeights[M, N]


@dataclass(frozen=True)
class MtpSpec(TrainedSpec[TrainedConfig]):
    def shapes(self) -> Shapes:
        own = self.config.decoder
        return (
            layer_shapes(own)
            | {f"{name}.weight": (own.hidden,) for name in _NORMS}
            | {"fc.weight": (own.hidden, 2 * own.hidden)}
        )

    def find_tensors(self, files: ModelFiles) -> Mapping[str, StoredTensor]:
        own, config = _mtp_tensors(files), self.config.decoder
        found = merge_quantized(
            files.name, with_single_experts(own, config.names), self.shapes(), config.quantization
        )
        check_tensors(f"the MTP layer of {files.name}", found, self.shapes())
        return found

    def stored(self) -> MtpWeights[StoredMatrix, StoredNorm]:
        mapper, own, joined = self.mapper, self.config.decoder, self.tensors["fc.weight"]
        halves = (joined.cut(1, slice(at, at + own.hidden)) for at in (0, own.hidden))
        return MtpWeights(
            [mapper.norm(name, own.layers[0].mixer_norm) for name in _NORMS],
            [StoredMatrix.of([StackedTensor(each)], self.format) for each in halves],
            mapper.layers()[0],
        )

    def bytes_per_token(self, backend: Backend) -> int:
        return super().bytes_per_token(backend) + self.config.decoder.hidden * backend.dtype.itemsize

    def build(self, weights: Any, target: Target, prefix_cache: bool) -> "Mtp":
        return Mtp(self, weights, target, prefix_cache)


def _mtp_tensors(files: ModelFiles) -> dict[str, StoredTensor]:
    tensors = model_tensors(files)
    return {name.removeprefix(MTP): tensors[name] for name in tensors if name.startswith(MTP)}


def has_mtp(loader: Loader) -> bool:
    return bool(loader.config.recurrences) and any(
        name.startswith("fc.") for name in _mtp_tensors(loader.files)
    )


def open_mtp(loader: Loader) -> DrafterSpec:
    target = loader.config
    decoder = replace(target, layers=(replace(target.layers[0], mixer=target.mixers[0]),))
    return MtpSpec.open(loader.files, loader, TrainedConfig(decoder, target, [len(target.layers)]))


class _MtpDecoder(Decoder):
    def __init__(self, config: TrainedConfig, weights: MtpWeights[Weight, Norm], target: Target) -> None:
        own, shared = config.decoder, target.decoder
        model = ModelWeights([weights.layer], weights.norms[2], shared.weights.embedding, shared.weights.head)
        super().__init__(own, model, shared.backend, shared.batch, shared.context)
        states = torch.empty(
            target.pool.size * PAGE, own.hidden, dtype=self.backend.dtype, device=self.backend.device
        )
        self.features, self._own = HiddenCache(states, target.pool.cache.block_tables), weights
        self._tokens = activations(target, own.hidden)

    def forward(self, cache: KVCache, rows: int, aux: AuxHiddenStates | None = None) -> Tensor:
        ops, batch, weights, outputs = self.backend, self.batch, self._own, self.batch.outputs
        x, delta, tokens = (each[:rows] for each in (self.hidden, self._delta, self._tokens))
        ops.embed(self.weights.embedding, batch, tokens)
        ops.load_hidden(self.features, batch, x)
        for each, norm in zip((tokens, x), weights.norms, strict=False):
            ops.add_norm(each, None, norm, each, batch.count)
        residual = fuse(ops, [tokens, x], weights.features, None, [self._residual, delta], batch.count)
        ops.add_norm(residual, None, weights.layer.mixer_norm, x, batch.count)
        self._attention(0, cache, x, delta, outputs)
        ops.add_norm(residual, delta, weights.layer.mlp_norm, x, outputs)
        self._mlp(0, x, delta, outputs)
        ops.add_norm(residual, delta, self.weights.norm, x, outputs)
        ops.store_hidden(x, self.features, batch, drafted=True)
        assert self.weights.head
        ops.linear(x, self.weights.head, self.logits[:rows], outputs)
        return self.logits[:rows]


class Mtp(Speculator):
    samples = True

    def __init__(
        self, spec: MtpSpec, weights: MtpWeights[Weight, Norm], target: Target, prefix_cache: bool
    ) -> None:
        backend, batch, config, head = (
            target.decoder.backend,
            target.decoder.batch,
            spec.config,
            target.decoder.weights.head,
        )
        assert head
        self.bytes_per_pass = bytes_read(spec.stored(), backend) + backend.weight_bytes(
            head.channels, head.columns, head.format
        )
        self.decoder, self._target = _MtpDecoder(config, weights, target), target
        self.pool = KVPool(
            config.decoder, backend, target.pool.size, target.decoder.context, batch.max_batch, prefix_cache
        )
        self.runner = ModelRunner(
            self.decoder,
            self.pool,
            lambda rows: target.propose(self.decoder.forward(self.pool.cache, rows), batch),
        )
        target.keep_aux_hidden_states(
            config.aux_layers,
            lambda aux: backend.store_hidden(
                aux[config.aux_layers[0]], self.decoder.features, batch, drafted=False
            ),
        )

    def proposer(self, request: RequestState, block_table: BlockTable) -> Eagle3Proposer:
        return Eagle3Proposer(request, self.pool, self._target.pool, block_table)
