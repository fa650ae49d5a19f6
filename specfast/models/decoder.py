"""The forward pass, written once for prefill, plain decoding and trees, and for every back end."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from specfast.backends.base import Backend, DeltaRule, Norm, Weight
from specfast.backends.state import ForwardBatch, KVCache
from specfast.distributed.group import TensorParallelGroup
from specfast.models.config import Attention, Experts, ModelConfig, Recurrence
from specfast.models.weights import MlpWeights, PackedWeights


def _count_alike(kinds: Sequence[object]) -> list[int]:
    """Returns for each entry how many earlier ones are equal to it."""
    return [kinds[:index].count(kind) for index, kind in enumerate(kinds)]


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
        # Each layer has its number among those of its kind, and each that attends its number in its own pool.
        self._numbers = _count_alike([type(layer.mixer) for layer in config.layers])
        self._in_pool = list(zip(config.windowed, _count_alike(config.windowed), strict=True))

        new = partial(torch.empty, batch.max_rows, dtype=backend.dtype, device=backend.device)
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self._residual, self._delta = new(config.hidden), new(config.hidden)
        # After a pass, this holds each output row's last hidden state.
        self.hidden = self._residual if config.post_norm else new(config.hidden)
        self._qkv, self._attended = new(queries + 2 * keys), new(queries)
        mlps = {layer.mlp for layer in config.layers}
        self._inner = {mlp.width: new(mlp.width) for mlp in mlps if not mlp.experts}
        self._routers = {
            count: new(count, dtype=torch.float32)
            for mlp in mlps
            if mlp.experts
            for count in (mlp.experts.count, 1)
        }
        self._shared = new(config.hidden * bool(self._routers))
        self._gates = new(queries * any(mixer.gated for mixer in config.mixers))
        if recurrences := config.recurrences:
            self._inputs, self._read = (
                new(recurrences[0].inputs),
                new(recurrences[0].value_heads * recurrences[0].value_dim),
            )
            # A tree's inputs are kept until it is known which of its nodes are accepted.
            self._kept = self._inputs.new_empty(len(recurrences), batch.max_outputs, recurrences[0].inputs)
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
            (self._recurrence if layer.mixer.recurrence else self._attention)(index, cache, x, own, count)
            ops.add_norm(
                residual, self._result(own, layer.mixer_result_norm, count), layer.mlp_norm, x, count
            )
            self._mlp(index, x, own, count)
            delta = self._result(own, layer.mlp_result_norm, count)
        ops.add_norm(residual, delta, weights.norm, x, count)
        keep(len(weights.layers), x)
        if weights.project_out:
            ops.linear(x, weights.project_out, projected, batch.outputs)
        if weights.head:
            ops.linear(
                projected if weights.project_out else x, weights.head, self.logits[:rows], batch.outputs
            )
        return self.logits[:rows]

    def commit(self, cache: KVCache) -> None:
        """Keeps what the last pass has computed for the accepted nodes, as if they were written in turn."""
        for each in filter(None, (cache, cache.windowed)):
            self.backend.commit(each, self.batch)
        for index, layer in enumerate(self.weights.layers):
            if layer.mixer.recurrence:
                self._recur(index, cache, self._kept[self._numbers[index]], commit=True)

    def _project(self, index: int, x: Tensor, qkv: Tensor) -> None:
        self.backend.linear(x, self.weights.layers[index].mixer.qkv, qkv, self.batch.count)

    def _attention(self, index: int, cache: KVCache, x: Tensor, out: Tensor, count: Tensor) -> None:
        """Stores the keys and values of all rows, and writes the results of the first `count`."""
        ops, batch, config = self.backend, self.batch, cast(Attention, self.config.layers[index].mixer)
        weights, number = self.weights.layers[index].mixer, self._numbers[index]
        qkv, attended, gates = (each[: len(x)] for each in (self._qkv, self._attended, self._gates))
        rope = self.rope_tables[number]
        if cache.windowed:
            slides, number = self._in_pool[number]
            cache = cache.windowed if slides else cache
        self._project(index, x, qkv)
        ops.rope_store(qkv, rope, cache, number, batch, weights.qk_norm)
        ops.attend(qkv, cache, number, self._masks[index], attended, config.window, config.scale)
        if weights.gate:
            ops.linear(x, weights.gate, gates, count)
            ops.gate(attended, gates, count)
        ops.linear(attended, weights.out, out, count)

    def _recurrence(self, index: int, cache: KVCache, x: Tensor, out: Tensor, count: Tensor) -> None:
        inputs, kept = self._inputs[: len(x)], self._kept[self._numbers[index], : len(x)]
        self._project(index, x, inputs)
        self.backend.add_norm(inputs[: len(kept)], None, None, kept, self.batch.outputs)
        self._recur(index, cache, inputs, commit=False)
        self.backend.linear(self._read[: len(x)], self.weights.layers[index].mixer.out, out, count)

    def _recur(self, index: int, cache: KVCache, inputs: Tensor, commit: bool) -> None:
        config, own = (
            cast(Recurrence, self.config.layers[index].mixer),
            self.weights.layers[index].mixer.recurrence,
        )
        assert own and cache.recurrent
        rule = DeltaRule(config.key_heads, config.key_dim, own.taps.gain, own.decay.gain, own.norm)
        self.backend.recur(
            inputs, rule, cache.recurrent, self._numbers[index], self.batch, self._read, commit
        )

    def _mlp(self, index: int, x: Tensor, out: Tensor, count: Tensor) -> None:
        ops, config, weights = self.backend, self.config.layers[index].mlp, self.weights.layers[index].mlp
        if not config.experts:
            inner = self._inner[config.width][: len(x)]
            ops.linear(x, weights.up, inner, count, config.activation)
            return ops.linear(inner, weights.down, out, count)

        def route(own: MlpWeights[Weight], experts: Experts, to: Tensor) -> None:
            assert own.router
            ops.linear(x, own.router, logits := self._routers[experts.count][: len(x)], count)
            ops.experts(
                x, logits, experts.top_k, experts.scoring, own.up, own.down, to, count, config.activation
            )

        route(weights, config.experts, out)
        if weights.shared:
            route(weights.shared, Experts(1, 1, "sigmoid"), shared := self._shared[: len(x)])
            ops.add_norm(out, shared, None, out, count)

    def _result(self, own: Tensor, norm: Norm | None, count: Tensor) -> Tensor:
        """Returns what a sublayer adds to the residual. A norm needs all ranks' terms summed first."""
        terms = self._all_gather(own)
        if norm is None:
            return terms
        self.backend.add_norm(terms[: len(own)], terms[len(own) :] if self.group else None, norm, own, count)
        return own

    def _all_gather(self, own: Tensor) -> Tensor:
        """Returns all ranks' terms of a sum, for `add_norm` to add in the order of the ranks.

        An all-reduce would choose its order by the number of rows, and so change a row's bits.
        """
        if self.group is None:
            return own
        terms = self._terms[: self.group.count * len(own)]
        self.backend.collective(partial(self.group.gather, own, terms, self.batch.count))
        return terms
