"""A model that has been checked and sized, and of which no weight has been read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from specfast.backends.base import Backend, Format
from specfast.cache import bytes_per_token
from specfast.models import dflash
from specfast.models.checkpoint import Stored, stored_format
from specfast.models.config import Config
from specfast.models.decoder import Weights
from specfast.models.files import ModelFiles
from specfast.models.packing import weight_bytes
from specfast.models.shard import Shard
from specfast.models.weights import Reader, find_tensors, placeholders, tensor_shapes


@dataclass(frozen=True)
class Opened:
    name: str
    shard: Shard
    tensors: Mapping[str, Stored]
    format: Format
    block: dflash.BlockConfig | None = None

    @classmethod
    def estimate(
        cls, name: str, shard: Shard, quantize: Format | None = None, block: dflash.BlockConfig | None = None
    ) -> "Opened":
        """The least that it can be, from its config alone."""
        config = shard.whole
        shapes = dflash.tensor_shapes(block) if block else tensor_shapes(config)
        format = "table4" if config.four_bit else quantize or "bfloat16"
        return cls(name, shard, placeholders(shapes, config), format, block)

    def found_in(self, files: ModelFiles, format: Format | None) -> "Opened":
        """With its real tensors, by default in the format that they are stored in."""
        tensors = (
            dflash.find_tensors(files, self.block) if self.block else find_tensors(files, self.shard.whole)
        )
        return replace(self, tensors=tensors, format=format or stored_format(tensors))

    def with_ranks(self, count: int) -> "Opened":
        """As the first of so many ranks has it, which holds the most."""
        return replace(self, shard=Shard(self.shard.whole, 0, count))

    def config(self, vocabulary: int) -> Config:
        """A draft model must not propose ids that only its own padding has."""
        return replace(self.shard.config, vocabulary=min(self.shard.whole.vocabulary, vocabulary))

    def weights(self, vocabulary: int) -> Weights:
        return Reader(self.tensors, self.shard, self.format).weights(vocabulary)

    def weight_bytes(self, backend: Backend) -> int:
        if self.block:
            return dflash.StoredBlock(self.tensors, self.block, self.format).size(backend)
        return weight_bytes(self.weights(self.shard.whole.vocabulary), backend)

    def bytes_per_token(self, backend: Backend) -> int:
        return bytes_per_token(self.shard.config, backend)
