"""Arranges a checkpoint's tensors as the weights of one rank's decoder, without reading them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from specfast.backends.formats import INT8, WeightFormat
from specfast.checkpoint.tensors import StackedTensor, StoredTensor, stored_format
from specfast.loader.shard import Shard
from specfast.loader.stored import StoredMatrix, StoredNorm, StoredWeights
from specfast.models.config import Attention, NormConfig, Recurrence
from specfast.models.shapes import HEAD
from specfast.models.weights import LayerWeights, MixerWeights, MlpWeights, ModelWeights, RecurrenceWeights


@dataclass(frozen=True)
class WeightMapper:
    """Fuses and slices the tensors that `tensor_shapes` names into one rank's matrices and norms."""

    tensors: Mapping[str, StoredTensor]
    shard: Shard
    format: WeightFormat
    exact: bool = False  # This is as in `StoredMatrix.of`.

    def weights(self, vocabulary: int) -> StoredWeights:
        """Returns all weights, with the embedding and the head cut to `vocabulary` tokens."""
        config, tensors = self.shard.whole, self.tensors
        names, embedding = config.names, tensors[f"{config.names.embedding}.weight"]
        wide = INT8 if self.format.bits < 8 else self.format  # The head suffers most from fewer bits.

        def matrix(tensor: StoredTensor, format: WeightFormat = wide) -> StoredMatrix:
            return StoredMatrix.of([StackedTensor(tensor)], format, exact=self.exact)

        inputs, positions = matrix(embedding.cut(0, slice(vocabulary))), None
        head = inputs if tensors[HEAD] is embedding else matrix(tensors[HEAD].cut(0, slice(vocabulary)))
        if names.positions:  # A pass reads next to nothing of this table, so quantising would only lose.
            rows = tensors[f"{names.positions}.weight"].cut(0, slice(names.first_position, None))
            positions = matrix(rows, stored_format({"": rows}) if wide.group_size else wide)
        inward, outward = (
            matrix(tensors[f"{name}.weight"]) if config.embedding_width else None
            for name in names.projections
        )
        norm = self.norm(names.norm, config.final_norm) if config.final_norm else None
        if config.post_norm:
            norm = self._norms(len(config.layers) - 1)[1]
        if self.shard.rank:
            return ModelWeights(self.layers(), norm, inputs, None, positions, inward)
        return ModelWeights(self.layers(), norm, inputs, head, positions, inward, outward)

    def norm(self, name: str, config: NormConfig) -> StoredNorm:
        if config.affine:
            gain, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
            return StoredNorm(gain, config.eps, bias, adjust=partial(_gain, config))
        ones = torch.ones(self.shard.whole.hidden)
        return StoredNorm(ones, config.eps, 0 * ones if config.kind == "layer" else None)

    def layers(self) -> list[LayerWeights[StoredMatrix, StoredNorm]]:
        config, layers = self.shard.whole, []
        for index, layer in enumerate(config.layers):
            norms: tuple[StoredNorm | None, StoredNorm | None] = self._norms(index)
            if config.post_norm:  # The norm after one sublayer is the norm before the next.
                norms = self._norms(index - 1)[1] if index else None, norms[0]
            mixer = (
                self._attention(index, layer.mixer)
                if isinstance(layer.mixer, Attention)
                else self._recurrence(index, layer.mixer)
            )
            after = (
                self.norm(self._name(index, name), layer.result_norm)
                for name in config.names.result_norms
                if layer.result_norm
            )
            layers.append(LayerWeights(norms[0], mixer, norms[1], self._mlp(index), *after))
        return layers

    def _name(self, index: int, name: str) -> str:
        return f"{self.shard.whole.names.layers}.{index}.{name}"

    def _norms(self, index: int) -> tuple[StoredNorm, StoredNorm]:
        names, layer = self.shard.whole.names, self.shard.whole.layers[index]
        mixer = self.norm(self._name(index, names.mixer_norm), layer.mixer_norm)
        return mixer, self.norm(self._name(index, names.mlp_norm), layer.mlp_norm)

    def _attention(self, index: int, own: Attention) -> MixerWeights[StoredMatrix, StoredNorm]:
        config, heads, size, qk_norm, gate = (
            self.shard.whole,
            self.shard.heads,
            self.shard.whole.head_dim,
            None,
            None,
        )
        if norm := own.qk_norm:
            gains = (self.tensors[f"{self._name(index, name)}.weight"] for name in config.names.qk_norms)
            ordered = StackedTensor(*(gain.cut(0, part) for gain in gains for part in self._head_order(own)))
            qk_norm = StoredNorm(ordered, norm.eps, shape=(2, -1), adjust=partial(_gain, norm))
        if own.gated:
            name = self._name(index, config.names.qkv[0])
            gate = self._column_parallel(
                [[(name, _span(2 * head + 1, 2 * head + 2, size)) for head in heads]]
            )
        out = self._row_parallel(
            self._name(index, config.names.attention_out), _span(heads.start, heads.stop, size)
        )
        return MixerWeights(self.qkv(index), qk_norm, out, gate)

    def _head_order(self, own: Attention) -> list[range]:
        return own.rope.channel_order() if own.rope else [range(self.shard.whole.head_dim)]

    def _recurrence(self, index: int, own: Recurrence) -> MixerWeights[StoredMatrix, StoredNorm]:
        name, keys, heads = (
            self._name(index, self.shard.whole.names.recurrence),
            self.shard.part(own.key_heads),
            self.shard.part(own.value_heads),
        )
        values, first = _span(heads.start, heads.stop, own.value_dim), 2 * own.key_heads * own.key_dim
        channels = [_span(keys.start + start, keys.stop + start, own.key_dim) for start in (0, own.key_heads)]
        channels.append(range(first + values.start, first + values.stop))
        inputs = [*(("qkv", each) for each in channels), ("z", values), ("b", heads), ("a", heads)]
        taps = StackedTensor(*(self.tensors[f"{name}.conv1d.weight"].cut(0, each) for each in channels))
        decay = StackedTensor(
            *(self.tensors[f"{name}.{part}"].cut(0, heads) for part in ("A_log", "dt_bias"))
        )
        constants = RecurrenceWeights(
            StoredNorm(taps, 0, shape=(-1, own.taps), adjust=torch.t),
            StoredNorm(decay, 0, shape=(2, -1)),
            self.norm(f"{name}.norm", own.norm),
        )
        qkv = self._column_parallel([[(f"{name}.in_proj_{part}", rows) for part, rows in inputs]])
        return MixerWeights(qkv, None, self._row_parallel(f"{name}.out_proj", values), recurrence=constants)

    def _mlp(self, index: int) -> MlpWeights[StoredMatrix]:
        names, mlp = self.shard.whole.names, self.shard.whole.layers[index].mlp
        if experts := mlp.experts:
            routed = self._experts(index, names.router, names.expert, experts.count, mlp.width, experts.top_k)
            if not experts.shared_width:
                return routed
            return replace(
                routed,
                shared=self._experts(
                    index, names.shared_router, names.shared_expert, 1, experts.shared_width, 1
                ),
            )
        channels = self.shard.channels(mlp.width)
        parts = [(name, channels) for name in names.up]
        if names.fused_up:
            parts = [
                (names.fused_up, range(start + channels.start, start + channels.stop))
                for start in (0, mlp.width)
            ]
        up = self._column_parallel([[(self._name(index, name), rows)] for name, rows in parts])
        return MlpWeights(up, self._row_parallel(self._name(index, names.down), channels))

    def _experts(
        self, index: int, router: str, names: Sequence[str], count: int, width: int, top_k: int
    ) -> MlpWeights[StoredMatrix]:
        """Each rank has a share of every expert's channels. The router is small, so it is never quantised."""

        def stacked(name: str, dimension: int) -> StackedTensor:
            own = (
                self.tensors[f"{self._name(index, name.format(expert))}.weight"] for expert in range(count)
            )
            return StackedTensor(*(each.cut(dimension, channels) for each in own))

        channels, logits = self.shard.channels(width), self.tensors[f"{self._name(index, router)}.weight"]
        up, down = (
            replace(StoredMatrix.of(parts, self.format, exact=self.exact, experts=True), share=top_k / count)
            for parts in ([stacked(name, 0) for name in names[:2]], [stacked(names[2], 1)])
        )
        return MlpWeights(
            up, down, StoredMatrix.of([StackedTensor(logits)], stored_format({"": logits}), exact=self.exact)
        )

    def qkv(self, index: int, queries: bool = True) -> StoredMatrix:
        """Returns a layer's query, key and value projections as one matrix, or only the last two."""
        shard, config, names = self.shard, self.shard.whole, self.shard.whole.names
        own, fused, size = cast(Attention, config.layers[index].mixer), len(names.qkv) == 1, config.head_dim
        starts = (0, config.heads, config.heads + config.kv_heads) if fused else (0, 0, 0)
        heads = (
            [head * (1 + own.gated) for head in shard.heads] if queries else [],
            shard.kv_heads,
            shard.kv_heads,
        )
        orders = self._head_order(own), self._head_order(own), [range(size)]
        pieces = [
            (self._name(index, name), run)
            for name, start, some, order in zip(
                names.qkv * 3 if fused else names.qkv, starts, heads, orders, strict=True
            )
            for run in _joined(
                range((start + head) * size + part.start, (start + head) * size + part.stop)
                for head in some
                for part in order
            )
        ]
        return self._column_parallel([pieces])

    def _column_parallel(self, parts: Sequence[Sequence[tuple[str, range]]]) -> StoredMatrix:
        """Returns a matrix whose parts each stack the given output channels of the named projections."""

        def stacked(kind: str) -> list[StackedTensor]:
            return [
                StackedTensor(*(self.tensors[f"{name}.{kind}"].cut(0, rows) for name, rows in part))
                for part in parts
            ]

        biased = f"{parts[0][0][0]}.bias" in self.tensors
        return StoredMatrix.of(stacked("weight"), self.format, stacked("bias") if biased else (), self.exact)

    def _row_parallel(self, name: str, inputs: range) -> StoredMatrix:
        """Returns a projection's share for some of its inputs. Only rank 0 adds the bias."""
        bias = self.tensors.get(f"{name}.bias")
        part = StackedTensor(self.tensors[f"{name}.weight"].cut(1, inputs))
        return StoredMatrix.of(
            [part], self.format, [StackedTensor(bias)] if bias and self.shard.rank == 0 else (), self.exact
        )


def _gain(config: NormConfig, stored: Tensor) -> Tensor:
    return (stored + config.offset) * config.factor


def _span(start: int, stop: int, size: int) -> range:
    """Returns the channels of some heads."""
    return range(start * size, stop * size)


def _joined(parts: Iterable[range]) -> list[range]:
    """Joins each range to the one before, if it follows on from that."""
    runs: list[range] = []
    for part in parts:
        runs.append(
            range(runs.pop().start if runs and runs[-1].stop == part.start else part.start, part.stop)
        )
    return runs
