"""Works out which heads and MLP channels a rank holds under tensor parallelism."""

import math
from dataclasses import dataclass, replace

from specfast.backends.formats import MAX_GROUP_SIZE
from specfast.models.config import Mlp, ModelConfig


def rank_counts(config: ModelConfig) -> list[int]:
    """Returns the numbers of ranks that the model can be divided among."""
    most = min(config.heads, *(layer.mlp.width for layer in config.layers))
    return [n for n in range(1, most + 1) if config.heads % n == 0]


@dataclass(frozen=True)
class Shard:
    whole: ModelConfig
    rank: int = 0
    count: int = 1

    @property
    def heads(self) -> range:
        each = self.whole.heads // self.count
        return range(self.rank * each, (self.rank + 1) * each)

    @property
    def kv_heads(self) -> list[int]:
        """The KV heads that the rank's heads use, each for equally many. Several ranks may hold the same."""
        group = self.whole.heads // self.whole.kv_heads
        return [head // group for head in self.heads[:: math.gcd(len(self.heads), group)]]

    def channels(self, mlp: Mlp) -> range:
        """Returns the rank's channels, which are cut between quantisation groups if there are enough."""
        total = mlp.width
        unit = MAX_GROUP_SIZE if total >= MAX_GROUP_SIZE * self.count else 1
        start, stop = (total // unit * rank // self.count * unit for rank in (self.rank, self.rank + 1))
        return range(start, total if self.rank + 1 == self.count else stop)

    @property
    def config(self) -> ModelConfig:
        """The narrower decoder that the rank runs."""
        layers = tuple(
            replace(layer, mlp=replace(layer.mlp, width=len(self.channels(layer.mlp))))
            for layer in self.whole.layers
        )
        return replace(self.whole, heads=len(self.heads), kv_heads=len(self.kv_heads), layers=layers)
