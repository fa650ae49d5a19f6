"""Arranges a checkpoint's tensors as the weights of one rank's decoder, without reading them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specfast.backends.base import Backend, Norm, Source, Weight
from specfast.backends.formats import FLOAT32, INT8, WeightFormat
from specfast.checkpoint.tensors import Layout, StackedTensor, StoredTensor, stored_format
from specfast.loader.shard import Shard
from specfast.models.config import NormConfig
from specfast.models.shapes import HEAD
from specfast.models.weights import AttentionWeights, LayerWeights, MlpWeights, ModelWeights


@dataclass(eq=False)
class StoredMatrix:
    """A matrix that is still on disk, and the format that it will be packed in."""

    parts: Sequence[StackedTensor]
    format: WeightFormat
    bias: Sequence[Source] = ()  # There is one for each part, or none.
    dequantized: bool = False  # The checkpoint has quantised it, but its codes cannot be kept.
    rest: "StoredMatrix | None" = None  # This has further channels, which are stored in another way.

    @classmethod
    def of(
        cls,
        parts: Sequence[StackedTensor],
        format: WeightFormat,
        bias: Sequence[StackedTensor] = (),
        exact: bool = False,
    ) -> "StoredMatrix":
        """Takes `format` for all that the checkpoint has not quantised, and keeps the codes of the rest.

        With `exact`, what is computed as it is read stays in float32, unless the format is a quantised one.
        """

        def without_codes(piece: StoredTensor) -> WeightFormat:
            if piece.held_as is None:
                return FLOAT32 if piece.quant_state else format
            if format.group_size:
                return format
            return FLOAT32 if exact else piece.held_as if piece.held_as.group_size else format

        pieces = [piece for part in parts for piece in part.parts]
        layouts = [piece.layout or Layout(without_codes(piece)) for piece in pieces]
        same = next((i for i, each in enumerate(layouts) if not each.matches(layouts[0])), len(pieces))
        if same == len(pieces):
            lost = not layouts[0].format.imported and any(piece.quant_state for piece in pieces)
            return cls(parts, layouts[0].format, bias, dequantized=lost)
        if len(parts) == 2:  # A gate and its up projection run as one, so they need one format.
            widest = max(map(without_codes, pieces), key=lambda each: each.bits)
            return cls(parts, widest, bias, dequantized=any(piece.quant_state for piece in pieces))
        first, rest = (
            cls.of(
                [StackedTensor(*pieces[some])],
                format,
                [StackedTensor(*each.parts[some]) for each in bias],
                exact,
            )
            for some in (slice(same), slice(same, None))
        )
        return replace(first, rest=rest)

    @property
    def pieces(self) -> list["StoredMatrix"]:
        return [self, *(self.rest.pieces if self.rest else ())]

    def size(self, backend: Backend) -> int:
        (channels, columns), order = (
            self.parts[0].shape,
            self.parts[0].order if self.format.imported else None,
        )
        own = backend.weight_bytes(channels, columns if order is None else len(order), self.format)
        return len(self.parts) * own + (self.rest.size(backend) if self.rest else 0)

    def pack(self, backend: Backend, importance: Tensor | None = None) -> Weight:
        bias = torch.stack([part[:] for part in self.bias]) if self.bias else None
        weight = backend.pack(self.parts, self.format, bias, importance)
        return replace(weight, rest=self.rest.pack(backend, importance)) if self.rest else weight


@dataclass(eq=False)
class StoredNorm:
    """A norm that is still on disk."""

    gain: Source
    eps: float
    bias: Source | None = None
    shape: tuple[int, ...] = (-1,)

    def load(self, backend: Backend) -> Norm:
        def read(source: Source) -> Tensor:
            return source[:].to(backend.device, torch.float32, copy=True).view(self.shape)

        return Norm(read(self.gain), self.eps, None if self.bias is None else read(self.bias))


StoredWeights = ModelWeights[StoredMatrix, StoredNorm]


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
            return StoredNorm(self.tensors[f"{name}.weight"], config.eps, self.tensors.get(f"{name}.bias"))
        ones = torch.ones(self.shard.whole.hidden)
        return StoredNorm(ones, config.eps, 0 * ones if config.kind == "layer" else None)

    def layers(self) -> list[LayerWeights[StoredMatrix, StoredNorm]]:
        config, layers = self.shard.whole, []
        for index in range(len(config.layers)):
            norms: tuple[StoredNorm | None, StoredNorm | None] = self._norms(index)
            if config.post_norm:  # The norm after one sublayer is the norm before the next.
                norms = self._norms(index - 1)[1] if index else None, norms[0]
            layers.append(LayerWeights(norms[0], self._attention(index), norms[1], self._mlp(index)))
        return layers

    def _name(self, index: int, name: str) -> str:
        return f"{self.shard.whole.names.layers}.{index}.{name}"

    def _norms(self, index: int) -> tuple[StoredNorm, StoredNorm]:
        names, layer = self.shard.whole.names, self.shard.whole.layers[index]
        mixer = self.norm(self._name(index, names.mixer_norm), layer.mixer_norm)
        return mixer, self.norm(self._name(index, names.mlp_norm), layer.mlp_norm)

    def _attention(self, index: int) -> AttentionWeights[StoredMatrix, StoredNorm]:
        config, heads, qk_norm = self.shard.whole, self.shard.heads, None
        if norm := config.layers[index].mixer.qk_norm:
            gains = (self.tensors[f"{self._name(index, name)}.weight"] for name in config.names.qk_norms)
            qk_norm = StoredNorm(StackedTensor(*gains), norm.eps, shape=(2, -1))
        columns = range(heads.start * config.head_dim, heads.stop * config.head_dim)
        out = self._row_parallel(self._name(index, config.names.attention_out), columns)
        return AttentionWeights(self.qkv(index), qk_norm, out)

    def _mlp(self, index: int) -> MlpWeights[StoredMatrix]:
        names, channels = self.shard.whole.names, self.shard.channels(self.shard.whole.layers[index].mlp)
        up = self._column_parallel([[(self._name(index, name), channels)] for name in names.up])
        return MlpWeights(up, self._row_parallel(self._name(index, names.down), channels))

    def qkv(self, index: int, queries: bool = True) -> StoredMatrix:
        """Returns a layer's query, key and value projections as one matrix, or only the last two."""
        shard, config, names = self.shard, self.shard.whole, self.shard.whole.names
        fused, size = len(names.qkv) == 1, config.head_dim
        starts = (0, config.heads, config.heads + config.kv_heads) if fused else (0, 0, 0)
        heads = shard.heads if queries else [], shard.kv_heads, shard.kv_heads
        pieces = [
            (self._name(index, name), range((start + run.start) * size, (start + run.stop) * size))
            for name, start, some in zip(names.qkv * 3 if fused else names.qkv, starts, heads, strict=True)
            for run in _runs(some)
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


def _runs(numbers: Sequence[int]) -> list[range]:
    """Groups consecutive numbers into ranges."""
    runs: list[range] = []
    for number in numbers:
        start = runs.pop().start if runs and runs[-1].stop == number else number
        runs.append(range(start, number + 1))
    return runs
