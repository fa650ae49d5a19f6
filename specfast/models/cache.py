"""Says what each layer keeps between passes, and where it finds that. `runtime/` hands out the room."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from specfast.backends.base import Backend
from specfast.backends.state import KVCache, StateCache


@dataclass(frozen=True)
class KVSpec:
    """The cache of a layer that keeps a key and a value for each token."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # A sliding layer needs only this many of the latest tokens.

    def bytes_per_token(self, backend: Backend) -> int:
        return self.kv_heads * backend.cache_bytes(self.head_dim)

    def bytes_read(self, backend: Backend, context: float) -> float:
        """Returns what a row reads behind `context` tokens."""
        return min(context, self.window or context) * self.bytes_per_token(backend)

    def allocate(self, backend: Backend, layers: int, pages: int, block_tables: Tensor) -> KVCache:
        return backend.new_cache(layers, self.kv_heads, self.head_dim, pages, block_tables)


@dataclass(frozen=True)
class StateSpec:
    """The cache of a layer that keeps one float32 state for each request, whatever its length."""

    heads: int
    head_size: int  # The number of values in one head's state.
    input_width: int  # Until a draft is verified, the layer also keeps this many activations for each node.

    @property
    def state_bytes(self) -> int:
        return 4 * self.heads * self.head_size

    def bytes_read(self, backend: Backend, context: float) -> float:
        return self.state_bytes


CacheSpec = KVSpec | StateSpec


class LayerCache(NamedTuple):
    """One layer's place in a cache that it shares with the other layers of the same spec."""

    store: Any  # This is a KVCache for a KVSpec, and a StateCache for a StateSpec.
    layer: int


class ModelCache:
    """Holds the caches of all of a model's layers.

    Args:
        specs: The spec of each layer.
        allocate: Makes the one cache for a spec, given its number of layers.
        block_tables: The page tables of the layers that keep the whole text.
    """

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        allocate: Callable[[Any, int], KVCache | StateCache],
        block_tables: Tensor,
    ) -> None:
        stores = {spec: allocate(spec, layers) for spec, layers in Counter(specs).items()}
        self.layers = [LayerCache(stores[spec], specs[:i].count(spec)) for i, spec in enumerate(specs)]
        self.paged = [store for store in stores.values() if isinstance(store, KVCache)]
        self.block_tables = block_tables
