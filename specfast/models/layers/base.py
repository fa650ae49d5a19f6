"""What every kind of sublayer provides to the loader, the pools and the decoder."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from specfast.backends.base import Backend
from specfast.backends.state import ForwardBatch
from specfast.checkpoint.tensors import StoredTensor
from specfast.models.cache import CacheSpec, LayerCache
from specfast.models.rope import Rope
from specfast.models.stored import Rank, WeightReader


class Workspace:
    """Holds what the layers of one decoder share: the back end, the batch, buffers and RoPE tables.

    A buffer or a table is made on its first use and then stays in place, so a captured pass can hold it.
    That use is never within a CUDA graph's capture, since the back end runs a pass once before it records it.
    """

    def __init__(self, ops: Backend, batch: ForwardBatch, context: int) -> None:
        self.ops = ops
        self.batch = batch
        self.non_causal_batch = batch  # A block drafter puts the same rows here, with more ancestors.
        self._context = context
        self._tensors: dict[Hashable, Tensor] = {}

    def buffer(self, name: Hashable, width: int, dtype: torch.dtype | None = None, rows: int = 0) -> Tensor:
        """Returns room for `rows` rows, by default all of a pass. A name and a width have one buffer."""
        if (name, width) not in self._tensors:
            with torch.inference_mode(False):  # A tensor made in that mode could not be written outside it.
                self._tensors[name, width] = torch.zeros(
                    rows or self.batch.max_rows, width, dtype=dtype or self.ops.dtype, device=self.ops.device
                )
        return self._tensors[name, width]

    def rope_table(self, rope: Rope) -> Tensor:
        if rope not in self._tensors:
            with torch.inference_mode(False):
                self._tensors[rope] = rope.table(self._context).to(self.ops.device)
        return self._tensors[rope]


class Sublayer(ABC):
    """A mixer or an MLP. A kind is a dataclass of its config and weights, which the loader packs."""

    needs_all_rows = False  # With True, even the last layer runs the rows that get no logits.

    @abstractmethod
    def forward(self, x: Tensor, cache: LayerCache, out: Tensor, count: Tensor, work: Workspace) -> None:
        """Writes the results of the first `count` rows to `out`. A mixer caches all rows of the batch."""

    def commit(self, cache: LayerCache, work: Workspace) -> None:  # noqa: B027 (most have nothing to do)
        """Advances a recurrent state along the accepted path of the last pass."""


class SublayerConfig(ABC):
    """Describes a mixer or an MLP. A kind is a frozen dataclass, and names its tensors within a layer."""

    @abstractmethod
    def build(self, reader: WeightReader, hidden: int) -> Sublayer:
        """Returns the share of the reader's rank. A checkpoint must have the tensors that this asks for."""

    @abstractmethod
    def divides_among(self, ranks: int) -> bool: ...

    @abstractmethod
    def shard(self, rank: Rank) -> "SublayerConfig":
        """Returns the narrower sublayer that a rank runs."""

    @property
    def replicated(self) -> bool:
        """Whether every rank computes the whole result, and not one term of a sum."""
        return False

    @property
    def unquantized(self) -> tuple[str, ...]:
        """The matrices that stay in the format of the checkpoint."""
        return ()

    def renamed(self, tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
        """Returns a checkpoint's tensors with this kind's as `build` reads them, if they have other forms."""
        return tensors


class MixerConfig(SublayerConfig):
    """Describes a sublayer through which a row sees earlier tokens."""

    @property
    @abstractmethod
    def cache_spec(self) -> CacheSpec: ...

    @abstractmethod
    def shard(self, rank: Rank) -> "MixerConfig": ...
