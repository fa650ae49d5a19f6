"""Which heads, and which channels of the MLP, a rank holds under tensor parallelism."""

import math
from dataclasses import dataclass, replace

from specfast.backends.base import TABLE_GROUP
from specfast.models.config import Config


def rank_counts(config: Config) -> list[int]:
    return [n for n in range(1, min(config.heads, config.intermediate) + 1) if config.heads % n == 0]


@dataclass(frozen=True)
class Shard:
    whole: Config
    rank: int = 0
    count: int = 1

    @property
    def heads(self) -> range:
        each = self.whole.heads // self.count
        return range(self.rank * each, (self.rank + 1) * each)

    @property
    def kv_heads(self) -> list[int]:
        """One for each of equal runs of its heads. Ranks whose heads share one each hold a copy."""
        group = self.whole.heads // self.whole.kv_heads
        return [head // group for head in self.heads[:: math.gcd(len(self.heads), group)]]

    @property
    def channels(self) -> range:
        """Cut between groups of quantised weights, if there are enough of those."""
        total = self.whole.intermediate
        unit = TABLE_GROUP if total >= TABLE_GROUP * self.count else 1
        start, stop = (total // unit * rank // self.count * unit for rank in (self.rank, self.rank + 1))
        return range(start, total if self.rank + 1 == self.count else stop)

    @property
    def config(self) -> Config:
        """The narrower decoder that the rank runs."""
        return replace(
            self.whole, heads=len(self.heads), kv_heads=len(self.kv_heads), intermediate=len(self.channels)
        )
