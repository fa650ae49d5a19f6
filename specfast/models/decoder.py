"""The forward pass, written once for prefill, plain decoding and trees, and for every back end."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from specfast.backends.base import Backend
from specfast.backends.state import ForwardBatch, KVCache
from specfast.distributed.group import TensorParallelGroup
from specfast.models.config import ModelConfig
from specfast.models.weights import PackedWeights


class Decoder:
    """Owns the buffers of one model. `forward` reads `batch` and leaves its result in `logits`.

    Args:
        layer_masks: For each layer, the rows of `batch` with the ancestors that this layer lets
            them see. By default every layer uses those of `batch`.
        group: Under tensor parallelism, the config and the weights are this rank's shard.
    """

    needs_all_rows = False  # With True, the last layer also runs the rows that get no logits.

    def __init__(
        self,
        config: ModelConfig,
        weights: PackedWeights,
        backend: Backend,
        batch: ForwardBatch,
        context: int,
        layer_masks: Sequence[ForwardBatch] = (),
        group: TensorParallelGroup | None = None,
    ) -> None:
        self.config, self.weights, self.backend = config, weights, backend
        self.batch, self.context, self.group = batch, context, group
        self._masks = layer_masks or [batch] * len(config.layers)
        ropes = {mixer.rope for mixer in config.mixers}
        tables = {rope: rope.table(context).to(backend.device) for rope in ropes if rope}
        self.rope_tables = [tables[mixer.rope] if mixer.rope else None for mixer in config.mixers]

        new = partial(torch.empty, batch.max_rows, dtype=backend.dtype, device=backend.device)
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self._residual, self._delta = new(config.hidden), new(config.hidden)
        # After a pass, this holds each output row's last hidden state.
        self.hidden = self._residual if config.post_norm else new(config.hidden)
        self._qkv, self._attended = new(queries + 2 * keys), new(queries)
        self._inner = {width: new(width) for width in {layer.mlp.width for layer in config.layers}}
        self._projected = new(config.embedding_width or 0)
        self._terms = new(group.count if group else 0, config.hidden).flatten(0, 1)
        self.logits = torch.empty(
            batch.max_outputs, config.vocabulary, dtype=torch.float32, device=backend.device
        )

    def forward(self, cache: KVCache, rows: int, aux: Mapping[int, Tensor] | None = None) -> Tensor:
        """Runs a pass with room for `rows` rows, of which the batch says how many are live.

        `aux` has a buffer for each auxiliary hidden state to keep. They are numbered as in
        transformers: n is the input of layer n, and the last is the output of the final norm.
        """
        ops, batch, count, weights = self.backend, self.batch, self.batch.count, self.weights
        residual, x, own, projected = (
            buffer[:rows] for buffer in (self._residual, self.hidden, self._delta, self._projected)
        )
        delta: Tensor | None = None

        def keep(number: int, hidden: Tensor) -> None:
            if aux and number in aux:
                ops.add_norm(hidden, None, None, aux[number], count)

        ops.embed(weights.embedding, batch, projected if weights.project_in else residual)
        if weights.project_in:
            ops.linear(projected, weights.project_in, residual, count)
        if weights.positions:
            ops.embed(weights.positions, batch, delta := own, by_position=True)
        for index, layer in enumerate(weights.layers):
            ops.add_norm(residual, delta, layer.mixer_norm, x, count)
            keep(index, residual)
            if index == len(weights.layers) - 1 and not (aux or self.group or self.needs_all_rows):
                count = batch.outputs  # The other rows only need their keys and values stored.
            self._attention(index, cache, x, own, count)
            ops.add_norm(residual, self._all_gather(own), layer.mlp_norm, x, count)
            self._mlp(index, x, own, count)
            delta = self._all_gather(own)
        ops.add_norm(residual, delta, weights.norm, x, count)
        keep(len(weights.layers), x)
        if weights.project_out:
            ops.linear(x, weights.project_out, projected, batch.outputs)
        if weights.head:
            ops.linear(
                projected if weights.project_out else x, weights.head, self.logits[:rows], batch.outputs
            )
        return self.logits[:rows]

    def _project(self, index: int, x: Tensor, qkv: Tensor) -> None:
        self.backend.linear(x, self.weights.layers[index].mixer.qkv, qkv, self.batch.count)

    def _attention(self, index: int, cache: KVCache, x: Tensor, out: Tensor, count: Tensor) -> None:
        """Stores the keys and values of all rows, and writes the results of the first `count`."""
        ops, batch, config = self.backend, self.batch, self.config.layers[index].mixer
        weights, qkv, attended = (
            self.weights.layers[index].mixer,
            self._qkv[: len(x)],
            self._attended[: len(x)],
        )
        self._project(index, x, qkv)
        ops.rope_store(qkv, self.rope_tables[index], cache, index, batch, weights.qk_norm)
        ops.attend(qkv, cache, index, self._masks[index], attended, config.window, config.scale)
        ops.linear(attended, weights.out, out, count)

    def _mlp(self, index: int, x: Tensor, out: Tensor, count: Tensor) -> None:
        config, weights = self.config.layers[index].mlp, self.weights.layers[index].mlp
        inner = self._inner[config.width][: len(x)]
        self.backend.linear(x, weights.up, inner, count, config.activation)
        self.backend.linear(inner, weights.down, out, count)

    def _all_gather(self, own: Tensor) -> Tensor:
        """Returns all ranks' terms of a sum, for `add_norm` to add in the order of the ranks.

        An all-reduce would choose its order by the number of rows, and so change a row's bits.
        """
        if self.group is None:
            return own
        terms = self._terms[: self.group.count * len(own)]
        self.backend.collective(partial(self.group.gather, own, terms, self.batch.count))
        return terms
