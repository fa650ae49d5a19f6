"""Drafts with the multi-token prediction (MTP) layer that a checkpoint of Qwen3.5 or later brings along.

As in EAGLE-3, its position t pairs the target's hidden state at t with token t + 1, and a drafted node takes
its parent's output instead. It shares the target's embedding and head.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic

from specfast.backends.base import Backend, Norm, Weight
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.gguf.files import model_tensors
from specfast.checkpoint.quantized.exports import merge_quantized
from specfast.checkpoint.tensors import StoredTensor, check_tensors
from specfast.drafters.kinds.eagle3 import FeatureDrafter
from specfast.drafters.kinds.trained import TrainedConfig, TrainedSpec, activations, fuse
from specfast.drafters.registry import DrafterSpec
from specfast.loader.loader import Loader
from specfast.loader.packing import bytes_read
from specfast.models.layers.attention import AttentionConfig
from specfast.models.layers.base import Shapes
from specfast.models.shapes import MTP, layer_shapes, renamed
from specfast.models.stored import M, N, StoredMatrix, StoredNorm
from specfast.models.weights import LayerWeights, ModelWeights
from specfast.runtime.model_runner import ModelRunner
from specfast.runtime.target import AuxHiddenStates, Target

_NORMS = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"


@dataclass(frozen=True)
class MtpWeights(Generic[M, N]):
    embedding_norm: N
    hidden_norm: N
    norm: N
    features: list[M]  # These project the embedding and the hidden state.
    layer: LayerWeights[N]


@dataclass(frozen=True)
class MtpSpec(TrainedSpec[TrainedConfig]):
    def shapes(self) -> Shapes:
        hidden = self.config.decoder.hidden
        norms: Shapes = {f"{name}.weight": (hidden,) for name in _NORMS}
        return layer_shapes(self.config.decoder) | norms | {"fc.weight": (hidden, 2 * hidden)}

    def find_tensors(self, files: ModelFiles) -> Mapping[str, StoredTensor]:
        found = renamed(_mtp_tensors(files), self.config.decoder)
        found = merge_quantized(files.name, found, self.shapes(), self.config.decoder.quantization)
        check_tensors(f"the MTP layer of {files.name}", found, self.shapes())
        return found

    def stored(self) -> MtpWeights[StoredMatrix, StoredNorm]:
        hidden = self.config.decoder.hidden
        halves = (self.tensors["fc.weight"].cut(1, slice(first, first + hidden)) for first in (0, hidden))
        embedding_norm, hidden_norm, norm = map(self.norm, _NORMS)
        features = [self.reader.matrix(half) for half in halves]
        return MtpWeights(embedding_norm, hidden_norm, norm, features, self.layers()[0])

    def bytes_per_token(self, backend: Backend) -> int:
        return super().bytes_per_token(backend) + self.config.decoder.hidden * backend.dtype.itemsize

    def build(self, weights: Any, target: Target, prefix_cache: bool) -> "Mtp":
        return Mtp(self, weights, target, prefix_cache)


def _mtp_tensors(files: ModelFiles) -> dict[str, StoredTensor]:
    tensors = model_tensors(files)
    return {name.removeprefix(MTP): tensors[name] for name in tensors if name.startswith(MTP)}


def has_mtp(loader: Loader) -> bool:
    return loader.config.is_recurrent and any(name.startswith("fc.") for name in _mtp_tensors(loader.files))


def open_mtp(loader: Loader) -> DrafterSpec:
    target = loader.config
    layer = replace(target.layers[0], mixer=target.of_kind(AttentionConfig)[0])
    config = TrainedConfig(replace(target, layers=(layer,)), target, [len(target.layers)])
    return MtpSpec.open(loader.files, loader, config)


class Mtp(FeatureDrafter):
    def __init__(
        self, spec: MtpSpec, weights: MtpWeights[Weight, Norm], target: Target, prefix_cache: bool
    ) -> None:
        backend = target.decoder.backend
        head = target.decoder.weights.head
        assert head
        model = ModelWeights([weights.layer], weights.norm, target.decoder.weights.embedding, head)
        super().__init__(spec.config.decoder, model, target, prefix_cache)
        head_bytes = backend.weight_bytes(head.channels, head.columns, head.format)
        self.bytes_per_pass = bytes_read(spec.stored(), backend) + head_bytes
        self._weights = weights
        self._sums = self.decoder.residual, activations(target, spec.config.decoder.hidden)
        self.runner = ModelRunner(self.decoder, self.pool, self._draft_pass)
        target.keep_aux_hidden_states(spec.config.aux_layers, self._store_features)

    def _store_features(self, aux: AuxHiddenStates) -> None:
        (last_hidden,) = aux.values()
        self.decoder.backend.store_hidden(last_hidden, self.features, self.decoder.batch, drafted=False)

    def _draft_pass(self, rows: int) -> None:
        ops = self.decoder.backend
        batch = self.decoder.batch
        embedded = self.embedded[:rows]
        hidden = self.decoder.hidden[:rows]
        ops.embed(self.decoder.weights.embedding, batch, embedded)
        ops.load_hidden(self.features, batch, hidden)
        ops.add_norm(embedded, None, self._weights.embedding_norm, embedded, batch.count)
        ops.add_norm(hidden, None, self._weights.hidden_norm, hidden, batch.count)
        fuse(ops, [embedded, hidden], self._weights.features, None, self._sums, batch.count)
        logits = self.decoder.transform(self.pool.cache, rows)
        ops.store_hidden(hidden, self.features, batch, drafted=True)
        self.target.propose(logits, batch)
