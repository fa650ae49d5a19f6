"""Describes a model well enough to size it, before any of its weights is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from specfast.backends.base import Backend
from specfast.backends.formats import BFLOAT16, WeightFormat
from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.tensors import StoredTensor, stored_format
from specfast.loader.packing import matrices, weight_bytes
from specfast.loader.shard import Shard
from specfast.models.shapes import estimated_tensors, find_tensors
from specfast.models.stored import WeightReader
from specfast.models.weights import StoredWeights, read_weights
from specfast.runtime.kv_pool import bytes_per_token

Spec = TypeVar("Spec", bound="ModelSpec")


@dataclass(frozen=True)
class ModelSpec:
    """A drafter with tensors of its own overrides `find_tensors` and `stored`."""

    name: str
    shard: Shard
    tensors: Mapping[str, StoredTensor]
    format: WeightFormat
    exact: bool = field(default=False, kw_only=True)  # This is as in `StoredMatrix.of`.
    files: ModelFiles | None = field(default=None, kw_only=True)  # An estimate has none.

    @classmethod
    def estimate(cls, name: str, shard: Shard, quantize: WeightFormat | None = None) -> "ModelSpec":
        """Returns the smallest model that the config allows, with placeholders for its tensors."""
        return cls(name, shard, estimated_tensors(shard.whole), quantize or BFLOAT16)

    def find_tensors(self, files: ModelFiles) -> Mapping[str, StoredTensor]:
        return find_tensors(files, self.shard.whole)

    def found_in(self: Spec, files: ModelFiles, format: WeightFormat | None) -> Spec:
        """Returns the model with its real tensors, by default in the format that they are stored in."""
        tensors = self.find_tensors(files)
        apart = tuple(
            {f".{name}" for sublayer in self.shard.whole.sublayers for name in sublayer.unquantized}
        )
        usual = stored_format({name: tensor for name, tensor in tensors.items() if not name.endswith(apart)})
        return replace(self, tensors=tensors, format=format or usual, files=files)

    @property
    def reader(self) -> WeightReader:
        return WeightReader(self.tensors, self.format, self.shard.rank, self.exact)

    @cached_property
    def stored(self) -> Any:
        """The weights to pack. Sizing and loading share them, since listing many experts takes a while."""
        return read_weights(self.shard.whole, self.reader, self.shard.whole.vocabulary)

    def weights(self, vocabulary: int) -> StoredWeights:
        """Returns the weights with the embedding and the head cut to `vocabulary`."""
        is_whole = vocabulary == self.shard.whole.vocabulary
        return self.stored if is_whole else read_weights(self.shard.whole, self.reader, vocabulary)

    def weight_bytes(self, backend: Backend) -> int:
        return weight_bytes(self.stored, backend)

    def buffer_bytes(self, backend: Backend) -> int:
        """Estimates the memory of a pass's activations: an input and an output for each shape of matrix.

        All layers use the same buffers, and a row has outputs only for the experts that it has chosen.
        """
        shapes = {(matrix.parts[0].shape, matrix.share) for matrix in matrices(self.stored.layers)}
        width = sum(round(channels * share) + columns for (channels, columns), share in shapes)
        return backend.buckets[-1] * width * backend.dtype.itemsize

    def bytes_per_token(self, backend: Backend) -> int:
        return bytes_per_token(self.shard.config, backend)
