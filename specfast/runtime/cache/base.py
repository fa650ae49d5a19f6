"""What the pools beside the `KVPool` have in common."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from specfast.runtime.block_table import BlockTable


class SidePool(Protocol):
    """Holds the layers of one cache spec. It knows a request by its table in the `KVPool`."""

    device_table: Tensor  # This tells the kernels where each request's entries are.

    @property
    def held(self) -> Mapping[BlockTable, object]: ...

    def can_resume(self, table: BlockTable, hashes: Sequence[bytes]) -> Iterator[bool]:
        """Says for each of a text's page hashes whether the request could continue behind that page."""

    def resume(self, table: BlockTable) -> None:
        """Takes from the prefix cache what the request needs to continue behind its computed tokens."""

    def prepare(self, table: BlockTable, req_index: int, rows: range, room: int, length: int) -> None:
        """Makes room for a pass over the positions `rows` and `room` nodes, in a text of that length."""

    def cache_blocks(self, table: BlockTable, new_hashes: int) -> None:
        """Enters into the prefix cache what belongs to the last `new_hashes` of the table's hashes."""

    def release(self, table: BlockTable) -> None: ...


class Slots:
    """Hands out numbered slots. One that is cached under a hash is only taken when no other is free."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.cached = OrderedDict[bytes, int]()  # The least recently used slot comes first.

    def free(self, held: Iterable[int | None]) -> Iterator[int]:
        """Yields the slots that are not held. A cached one is evicted as it is yielded."""
        busy = set(held)
        yield from sorted(set(range(self._size)) - busy - set(self.cached.values()))
        for key in [key for key, slot in self.cached.items() if slot not in busy]:
            yield self.cached.pop(key)

    def use(self, key: bytes) -> int:
        self.cached.move_to_end(key)
        return self.cached[key]
