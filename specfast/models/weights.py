"""Finds the decoder's weights among a checkpoint's tensors, by the family's layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specfast.backends.base import Format
from specfast.models import four_bit
from specfast.models.checkpoint import Index, Stacked, Stored, check_tensors, read_headers, stored_format
from specfast.models.config import Config
from specfast.models.decoder import Layer, Weights
from specfast.models.files import ModelFiles
from specfast.models.packing import Matrix, StoredNorm
from specfast.models.shard import Shard

HEAD = "lm_head.weight"

Shapes = dict[str, tuple[int, ...]]


def _norm_shapes(config: Config, name: str) -> Shapes:
    kinds = {"rms": ["weight"], "layer": ["weight", "bias"], "layer without weights": []}[config.norm]
    return {f"{name}.{kind}": (config.hidden,) for kind in kinds}


def layer_shapes(config: Config) -> Shapes:
    names, hidden = config.layout, config.hidden
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    widths = [queries, keys, keys] if len(names.qkv) == 3 else [queries + 2 * keys]
    layer = _norm_shapes(config, names.attention_norm) | _norm_shapes(config, names.mlp_norm)
    for name, channels, columns, biased in (
        *((name, width, hidden, config.qkv_bias) for name, width in zip(names.qkv, widths, strict=True)),
        (names.attention_out, hidden, queries, config.out_bias),
        *((name, config.intermediate, hidden, config.mlp_bias) for name in names.up),
        (names.down, hidden, config.intermediate, config.mlp_bias),
    ):
        layer[f"{name}.weight"] = (channels, columns)
        if biased:
            layer[f"{name}.bias"] = (channels,)
    if config.head_norm:
        layer |= {f"{name}.weight": (config.head_dim,) for name in names.head_norms}
    return {
        f"{names.layers}.{i}.{name}": shape for i in range(config.layers) for name, shape in layer.items()
    }


def tensor_shapes(config: Config) -> Shapes:
    """The names are without the layout's base, and each matrix is [channels, columns]."""
    names, table = config.layout, (config.vocabulary, config.projected or config.hidden)
    shapes: Shapes = {f"{names.embedding}.weight": table, HEAD: table}
    if names.positions:
        shapes[f"{names.positions}.weight"] = (names.first_position + config.context, config.hidden)
    if config.projected:
        inward, outward = (f"{name}.weight" for name in names.projections)
        shapes |= {inward: (config.hidden, config.projected), outward: (config.projected, config.hidden)}
    return shapes | (_norm_shapes(config, names.norm) if config.final_norm else {}) | layer_shapes(config)


def find_tensors(files: ModelFiles, config: Config) -> dict[str, Stored]:
    """Checks every name and shape before any weight is read. The result is as `tensor_shapes` has it."""
    names, found = config.layout, four_bit.gathered(files.name, read_headers(files))
    base = names.base if any(name.startswith(names.base) for name in found) else ""
    tensors = {name: tensor for name, tensor in found.items() if not name.endswith(names.buffers)}
    if names.transposed:  # bitsandbytes has already turned those that it quantised
        for name, tensor in tensors.items():
            if name.startswith(f"{base}{names.layers}.") and len(tensor.shape) == 2 and not tensor.coding:
                tensors[name] = tensor.transpose()
    embedding = f"{base}{names.embedding}.weight"
    if config.tied and (either := tensors.get(embedding) or tensors.get(HEAD)):
        tensors = {embedding: either, HEAD: either, **tensors}
    shapes = {name if name == HEAD else base + name: shape for name, shape in tensor_shapes(config).items()}
    check_tensors(files.name, tensors, shapes)
    return {name.removeprefix(base): tensor for name, tensor in tensors.items()}


def placeholders(
    shapes: Shapes, config: Config, fill: Callable[[list[int]], Tensor] = torch.empty
) -> dict[str, Stored]:
    """Tensors with no file behind them, for sizing a model before it is downloaded."""

    def read(index: Index) -> Tensor:
        return fill([part.stop - part.start for part in index])

    tensors = {name: Stored.whole(read, "BF16", shape) for name, shape in shapes.items()}
    if config.tied and HEAD in tensors:
        tensors[HEAD] = tensors[f"{config.layout.embedding}.weight"]
    return tensors


@dataclass(frozen=True)
class Reader:
    """Describes one rank's weights, and reads none of them."""

    tensors: Mapping[str, Stored]
    shard: Shard
    format: Format

    def weights(self, vocabulary: int) -> Weights:
        """Takes only so many tokens of the embedding and the head. The head is rank 0's."""
        config, tensors = self.shard.whole, self.tensors
        names, embedding = config.layout, tensors[f"{config.layout.embedding}.weight"]
        # Of all matrices the head suffers most from 4 bits.
        wide: Format = "int8" if self.format in ("int4", "table4") else self.format

        def table(tensor: Stored) -> Matrix:
            return Matrix.of([Stacked(tensor.cut(0, slice(vocabulary)))], wide)

        inputs, positions = table(embedding), None
        head = inputs if tensors[HEAD] is embedding else table(tensors[HEAD])
        if names.positions:  # a pass reads next to nothing of it, so quantising would only lose
            rows = tensors[f"{names.positions}.weight"].cut(0, slice(names.first_position, None))
            positions = Matrix.of([Stacked(rows)], stored_format({"": rows}) if wide == "int8" else wide)
        inward, outward = (
            Matrix.of([Stacked(tensors[f"{name}.weight"])], wide) if config.projected else None
            for name in names.projections
        )
        norm = self.norm(names.norm) if config.final_norm else None
        if not config.norm_first:
            norm = self.norm(f"{names.layers}.{config.layers - 1}.{names.mlp_norm}")
        if self.shard.rank:
            return Weights(inputs, self.layers(), norm, None, positions, inward)
        return Weights(inputs, self.layers(), norm, head, positions, inward, outward)

    def norm(self, name: str) -> StoredNorm:
        config = self.shard.whole
        if config.norm == "layer without weights":
            return StoredNorm(torch.ones(config.hidden), config.eps, torch.zeros(config.hidden))
        return StoredNorm(self.tensors[f"{name}.weight"], config.eps, self.tensors.get(f"{name}.bias"))

    def layers(self) -> list[Layer]:
        return [self._layer(index) for index in range(self.shard.whole.layers)]

    def _layer(self, index: int) -> Layer:
        shard, config, names = self.shard, self.shard.whole, self.shard.whole.layout
        prefix, head_norm = f"{names.layers}.{index}.", None
        if config.head_norm:
            gains = Stacked(*(self.tensors[f"{prefix}{name}.weight"] for name in names.head_norms))
            head_norm = StoredNorm(gains, config.eps, shape=(2, -1))
        first: StoredNorm | None = self.norm(prefix + names.attention_norm)
        second: StoredNorm | None = self.norm(prefix + names.mlp_norm)
        if not config.norm_first:  # the norm after one sublayer is the one before the next
            first, second = (
                self.norm(f"{names.layers}.{index - 1}.{names.mlp_norm}") if index else None,
                first,
            )
        queries = range(shard.heads.start * config.head_dim, shard.heads.stop * config.head_dim)
        return Layer(
            attention_norm=first,
            qkv=self.qkv(index),
            head_norm=head_norm,
            attention_out=self._partial(prefix + names.attention_out, queries),
            mlp_norm=second,
            up=self._rows([[(prefix + name, shard.channels)] for name in names.up]),
            down=self._partial(prefix + names.down, shard.channels),
        )

    def qkv(self, index: int, queries: bool = True) -> Matrix:
        shard, config, names = self.shard, self.shard.whole, self.shard.whole.layout
        fused, size = len(names.qkv) == 1, config.head_dim
        starts = (0, config.heads, config.heads + config.kv_heads) if fused else (0, 0, 0)
        heads = shard.heads if queries else [], shard.kv_heads, shard.kv_heads
        pieces = [
            (f"{names.layers}.{index}.{name}", range((start + run.start) * size, (start + run.stop) * size))
            for name, start, some in zip(names.qkv * 3 if fused else names.qkv, starts, heads, strict=True)
            for run in _runs(some)
        ]
        return self._rows([pieces])

    def _rows(self, parts: Sequence[Sequence[tuple[str, range]]]) -> Matrix:
        """Each part is made of some channels of some projections."""

        def stacked(kind: str) -> list[Stacked]:
            return [
                Stacked(*(self.tensors[f"{n}.{kind}"].cut(0, rows) for n, rows in part)) for part in parts
            ]

        biased = f"{parts[0][0][0]}.bias" in self.tensors
        return Matrix.of(stacked("weight"), self.format, stacked("bias") if biased else ())

    def _partial(self, name: str, columns: range) -> Matrix:
        """One of the ranks' terms of a projection. The first has the bias."""
        bias = self.tensors.get(f"{name}.bias")
        part = Stacked(self.tensors[f"{name}.weight"].cut(1, columns))
        return Matrix.of([part], self.format, [bias] if bias and self.shard.rank == 0 else ())


def _runs(numbers: Sequence[int]) -> list[range]:
    runs: list[range] = []
    for number in numbers:
        start = runs.pop().start if runs and runs[-1].stop == number else number
        runs.append(range(start, number + 1))
    return runs
