"""What every kind of sublayer provides to the loader, the pools and the decoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import partial

import torch
from torch import Tensor

from specfast.backends.base import Backend, Norm
from specfast.backends.state import ForwardBatch
from specfast.checkpoint.tensors import StoredTensor
from specfast.distributed.group import TensorParallelGroup
from specfast.models.cache import CacheSpec, LayerCache
from specfast.models.rope import Rope
from specfast.models.stored import Rank, WeightReader


class Workspace:
    """Holds what the layers of one decoder share: the back end, the batch, buffers and RoPE tables.

    A buffer or a table is made on its first use and then stays in place, so a captured pass can hold it.
    That use is never within a CUDA graph's capture, since the back end runs a pass once before it records it.
    """

    def __init__(
        self, ops: Backend, batch: ForwardBatch, context: int, group: TensorParallelGroup | None = None
    ) -> None:
        self.ops = ops
        self.batch = batch
        self.group = group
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
        return self._by_position(rope, rope.table)

    def query_scales(self, rope: Rope) -> Tensor | None:
        return self._by_position(rope.query_scaling, rope.query_scales) if rope.query_scaling else None

    def _by_position(self, key: Hashable, table: Callable[[int], Tensor]) -> Tensor:
        if key not in self._tensors:
            with torch.inference_mode(False):
                self._tensors[key] = table(self._context).to(self.ops.device)
        return self._tensors[key]

    def delta(self, sublayer: "SublayerConfig", result: Tensor, norm: Norm | None, count: Tensor) -> Tensor:
        """Returns what a sublayer adds to the residual: one term for each rank, or the norm of their sum.

        The terms are gathered, and `add_norm` adds them in the order of the ranks. An all-reduce would
        choose its order by the number of rows, and so change a row's bits. The norm overwrites `result`.
        """
        rows, width = result.shape
        terms = result
        if self.group and not sublayer.replicated:
            room = self.buffer("terms", width, rows=self.group.count * self.batch.max_rows)
            terms = room[: self.group.count * rows]
            self.ops.collective(partial(self.group.gather, result, terms, self.batch.count))
        if norm is None:
            return terms
        self.ops.add_norm(terms[:rows], terms[rows:] if len(terms) > rows else None, norm, result, count)
        return result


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

    reads_residual = False  # With True, it gets the residual itself, without the layer's input norm.

    @abstractmethod
    def build(self, reader: WeightReader, hidden: int) -> Sublayer:
        """Returns the share of the reader's rank. A checkpoint must have the tensors that this asks for."""

    @abstractmethod
    def divides_among(self, ranks: int) -> bool: ...

    @abstractmethod
    def shard(self, rank: Rank) -> "SublayerConfig":
        """Returns the narrower sublayer that a rank runs."""

    @property
    def parts(self) -> tuple["SublayerConfig", ...]:
        """The sublayers that this one runs within itself."""
        return ()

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

    # If set, it keeps nothing, and reads the cache of the layer with this index. Such layers come last.
    shared_layer: int | None = None

    @property
    @abstractmethod
    def cache_spec(self) -> CacheSpec: ...

    @abstractmethod
    def shard(self, rank: Rank) -> "MixerConfig": ...
