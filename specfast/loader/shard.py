"""Divides a model among the ranks of tensor parallelism."""

from dataclasses import replace

from specfast.models.config import ModelConfig
from specfast.models.stored import Rank

_MAX_RANKS = 4096  # No config may have more heads.


def rank_counts(config: ModelConfig) -> list[int]:
    """Returns the numbers of ranks that the model can be divided among."""
    sublayers = dict.fromkeys(config.sublayers)
    return [n for n in range(1, _MAX_RANKS + 1) if all(sublayer.divides_among(n) for sublayer in sublayers)]


class Shard:
    """One rank's part of a model. `config` describes the narrower decoder that the rank runs."""

    def __init__(self, whole: ModelConfig, index: int = 0, count: int = 1) -> None:
        self.whole = whole
        self.rank = rank = Rank(index, count)
        layers = (
            replace(layer, mixer=layer.mixer.shard(rank), mlp=layer.mlp.shard(rank)) for layer in whole.layers
        )
        self.config = replace(whole, layers=tuple(layers))
