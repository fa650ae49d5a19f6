"""The forward pass, written once for prefill, plain decoding and trees, and for every back end."""

from collections.abc import Mapping

import torch
from torch import Tensor

from specfast.backends.base import Backend
from specfast.backends.state import ForwardBatch
from specfast.distributed.group import TensorParallelGroup
from specfast.models.cache import LayerCache, ModelCache
from specfast.models.config import ModelConfig
from specfast.models.layers.base import Workspace
from specfast.models.weights import PackedWeights


class Decoder:
    """Owns the buffers of one model. `forward` reads `batch` and leaves its result in `logits`.

    Under tensor parallelism, the config and the weights are this rank's shard.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: PackedWeights,
        backend: Backend,
        batch: ForwardBatch,
        context: int,
        group: TensorParallelGroup | None = None,
    ) -> None:
        self.config = config
        self.weights = weights
        self.backend = backend
        self.batch = batch
        self.context = context
        self.group = group
        self.work = Workspace(backend, batch, context, group)
        self.residual = self.work.buffer("residual", config.hidden)
        # After a pass, this holds each output row's last hidden state.
        self.hidden = self.residual if config.post_norm else self.work.buffer("hidden", config.hidden)
        self.logits = torch.empty(
            batch.max_outputs, config.vocabulary, dtype=torch.float32, device=backend.device
        )

    def forward(self, cache: ModelCache, rows: int, aux: Mapping[int, Tensor] | None = None) -> Tensor:
        """Runs a pass with room for `rows` rows, of which the batch says how many are live.

        `aux` has a buffer for each auxiliary hidden state to keep. They are numbered as in
        transformers: n is the input of layer n, and the last is the output of the final norm.
        """
        residual = self.residual[:rows]
        if self.weights.project_in:
            embedded = self.work.buffer("projected", self.config.embedding_width)[:rows]
            self.backend.embed(self.weights.embedding, self.batch, embedded)
            self.backend.linear(embedded, self.weights.project_in, residual, self.batch.count)
        else:
            self.backend.embed(self.weights.embedding, self.batch, residual)
        if self.weights.embedding_norm:
            self.backend.add_norm(residual, None, self.weights.embedding_norm, residual, self.batch.count)
        if self.weights.per_layer:
            self.weights.per_layer.forward(residual, self.work)
        positions = None
        if self.weights.positions:
            positions = self.work.buffer("result", self.config.hidden)[:rows]
            self.backend.embed(self.weights.positions, self.batch, positions, by_position=True)
        return self.transform(cache, rows, positions, aux)

    def transform(
        self,
        cache: ModelCache,
        rows: int,
        delta: Tensor | None = None,
        aux: Mapping[int, Tensor] | None = None,
    ) -> Tensor:
        """Runs the layers and the head on `residual` plus `delta`, and returns the logits."""
        count = self.batch.count
        residual = self.residual[:rows]
        x = self.hidden[:rows]
        result = self.work.buffer("result", self.config.hidden)[:rows]

        def keep(number: int, hidden: Tensor) -> None:
            if aux and number in aux:
                self.backend.add_norm(hidden, None, None, aux[number], count)

        caches = self._caches(cache)
        last_to_store = max(len(self.config.cache_specs) - 1, 0)
        scale = None
        for index, (config, layer) in enumerate(zip(self.config.layers, self.weights.layers, strict=True)):
            self.backend.add_norm(residual, delta, layer.mixer_norm, x, count, scale)
            keep(index, residual)
            if index == last_to_store and not (aux or self.group or layer.mlp.needs_all_rows):
                count = self.batch.outputs  # The other rows only need their keys and values stored.
            layer.mixer.forward(x, caches[index], result, count, self.work)
            delta = self.work.delta(config.mixer, result, layer.mixer_result_norm, count)
            self.backend.add_norm(residual, delta, layer.mlp_norm, x, count)
            layer.mlp.forward(x, caches[index], result, count, self.work)
            delta = self.work.delta(config.mlp, result, layer.mlp_result_norm, count)
            if layer.extra:
                self.backend.add_norm(residual, delta, None, x, count)
                layer.extra.forward(x, caches[index], result, count, self.work)
                delta = result
            scale = layer.scale
        self.backend.add_norm(residual, delta, self.weights.norm, x, count, scale)
        keep(len(self.config.layers), x)
        if self.weights.project_out:
            projected = self.work.buffer("projected", self.config.embedding_width)[:rows]
            self.backend.linear(x, self.weights.project_out, projected, self.batch.outputs)
            x = projected
        if self.weights.head:
            self.backend.linear(
                x, self.weights.head, self.logits[:rows], self.batch.outputs, self.config.head_activation
            )
        return self.logits[:rows]

    def commit(self, cache: ModelCache) -> None:
        """Keeps what the last pass has computed for the accepted nodes, as if they were written in turn."""
        for paged in cache.paged:
            self.backend.commit(paged, self.batch)
        for layer, layer_cache in zip(self.weights.layers, self._caches(cache), strict=True):
            layer.mixer.commit(layer_cache, self.work)

    def _caches(self, cache: ModelCache) -> list[LayerCache]:
        """Returns the cache that each layer reads, which is its own unless it shares another's."""
        shared = (layer.mixer.shared_layer for layer in self.config.layers)
        return [cache.layers[index if other is None else other] for index, other in enumerate(shared)]
