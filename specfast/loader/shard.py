"""Works out which heads and MLP channels a rank holds under tensor parallelism."""

import math
from dataclasses import dataclass, replace

from specfast.backends.formats import MAX_GROUP_SIZE
from specfast.models.config import Layer, ModelConfig, Recurrence


def rank_counts(config: ModelConfig) -> list[int]:
    """Returns the numbers of ranks that the model can be divided among."""
    most = min(config.heads, *(layer.mlp.width for layer in config.layers))
    shared = math.gcd(config.heads, *(each.key_heads for each in config.recurrences))
    return [n for n in range(1, most + 1) if shared % n == 0]


@dataclass(frozen=True)
class Shard:
    whole: ModelConfig
    rank: int = 0
    count: int = 1

    def part(self, heads: int) -> range:
        return range(self.rank * heads // self.count, (self.rank + 1) * heads // self.count)

    @property
    def heads(self) -> range:
        return self.part(self.whole.heads)

    @property
    def kv_heads(self) -> list[int]:
        """The KV heads that the rank's heads use, each for equally many. Several ranks may hold the same."""
        group = self.whole.heads // self.whole.kv_heads
        return [head // group for head in self.heads[:: math.gcd(len(self.heads), group)]]

    def channels(self, total: int) -> range:
        """Returns the rank's channels, which are cut between quantisation groups if there are enough."""
        unit = MAX_GROUP_SIZE if total >= MAX_GROUP_SIZE * self.count else 1
        start, stop = (total // unit * rank // self.count * unit for rank in (self.rank, self.rank + 1))
        return range(start, total if self.rank + 1 == self.count else stop)

    def _layer(self, layer: Layer) -> Layer:
        mixer, experts = layer.mixer, layer.mlp.experts
        if isinstance(mixer, Recurrence):
            mixer = replace(
                mixer, key_heads=mixer.key_heads // self.count, value_heads=mixer.value_heads // self.count
            )
        experts = experts and replace(experts, shared_width=len(self.channels(experts.shared_width)))
        return replace(
            layer,
            mixer=mixer,
            mlp=replace(layer.mlp, width=len(self.channels(layer.mlp.width)), experts=experts),
        )

    @property
    def config(self) -> ModelConfig:
        """The narrower decoder that the rank runs."""
        layers = tuple(map(self._layer, self.whole.layers))
        return replace(self.whole, heads=len(self.heads), kv_heads=len(self.kv_heads), layers=layers)
