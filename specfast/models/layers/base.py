"""What every kind of sublayer provides to the loader, the pools and the decoder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from specfast.backends.base import Backend
from specfast.backends.state import ForwardBatch
from specfast.checkpoint.tensors import StoredTensor
from specfast.models.cache import CacheSpec, LayerCache
from specfast.models.rope import Rope
from specfast.models.stored import Rank, WeightReader

Shapes = dict[str, tuple[int, ...]]  # A matrix is [channels, columns].


def linear_shapes(name: str, channels: int, columns: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (channels, columns)} | ({f"{name}.bias": (channels,)} if bias else {})


class Workspace:
    """Holds what the layers of one decoder share: the batch, the buffers and the RoPE tables."""

    def __init__(self, backend: Backend, batch: ForwardBatch, hidden: int, context: int) -> None:
        self.backend = backend
        self.batch = batch
        self.hidden = hidden
        self._context = context
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._rope_tables: dict[Rope, Tensor] = {}

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns room for all rows of a pass. Layers that ask for the same name and width share it."""
        if (name, width) not in self._buffers:
            self._buffers[name, width] = torch.empty(
                self.batch.max_rows, width, dtype=dtype or self.backend.dtype, device=self.backend.device
            )
        return self._buffers[name, width]

    def rope_table(self, rope: Rope) -> Tensor:
        if rope not in self._rope_tables:
            self._rope_tables[rope] = rope.table(self._context).to(self.backend.device)
        return self._rope_tables[rope]


class Sublayer(ABC):
    """The forward pass of a mixer or an MLP. It allocates its buffers when it is made, and never later."""

    def __init__(self, workspace: Workspace) -> None:
        self.ops = workspace.backend
        self.batch = workspace.batch

    @abstractmethod
    def forward(self, x: Tensor, cache: LayerCache, out: Tensor, count: Tensor) -> None:
        """Writes the results of the first `count` rows to `out`. A mixer caches all rows of the batch."""

    def commit(self, cache: LayerCache) -> None:  # noqa: B027 (most kinds have nothing to do)
        """Advances a recurrent state along the accepted path of the last pass."""


class SublayerConfig(ABC):
    """Describes a mixer or an MLP. A kind is a frozen dataclass, and names its tensors within a layer."""

    @abstractmethod
    def shapes(self, hidden: int) -> Shapes:
        """Returns the tensors that a checkpoint must have."""

    @abstractmethod
    def weights(self, reader: WeightReader) -> Any:
        """Returns a dataclass of the stored matrices and norms of the reader's rank."""

    @abstractmethod
    def divides_among(self, ranks: int) -> bool: ...

    @abstractmethod
    def shard(self, rank: Rank) -> "SublayerConfig":
        """Returns the narrower sublayer that a rank runs."""

    @abstractmethod
    def build(self, weights: Any, workspace: Workspace) -> Sublayer:
        """Makes the forward pass, given the packed form of what `weights` has returned."""

    @property
    def replicated(self) -> bool:
        """Whether every rank computes the whole result, and not one term of a sum."""
        return False

    @property
    def unquantized(self) -> tuple[str, ...]:
        """The matrices that stay in the format of the checkpoint."""
        return ()

    def renamed(self, tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
        """Returns a checkpoint's tensors with this kind's as `shapes` has them, if they have other forms."""
        return tensors


class MixerConfig(SublayerConfig):
    """Describes a sublayer through which a row sees earlier tokens."""

    @property
    @abstractmethod
    def cache_spec(self) -> CacheSpec: ...

    @abstractmethod
    def shard(self, rank: Rank) -> "MixerConfig": ...
