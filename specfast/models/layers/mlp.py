"""The dense feed-forward network, with or without a gate."""

from dataclasses import dataclass, replace
from typing import Generic

from torch import Tensor

from specfast.backends.base import Activation, Weight
from specfast.models.cache import LayerCache
from specfast.models.layers.base import Shapes, Sublayer, SublayerConfig, Workspace, linear_shapes
from specfast.models.stored import M, Rank, StoredMatrix, WeightReader


@dataclass(frozen=True)
class MlpWeights(Generic[M]):
    up: M  # With a gate, this has two parts.
    down: M


@dataclass(frozen=True)
class MlpConfig(SublayerConfig):
    width: int
    activation: Activation
    bias: bool = False
    up_names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # An MLP without a gate has one.
    down_name: str = "mlp.down_proj"
    fused: bool = False  # The one tensor in `up_names` has the gate's rows, and then the up projection's.

    def shapes(self, hidden: int) -> Shapes:
        shapes = Shapes()
        for name in self.up_names:
            shapes |= linear_shapes(name, 2 * self.width if self.fused else self.width, hidden, self.bias)
        return shapes | linear_shapes(self.down_name, hidden, self.width, self.bias)

    def divides_among(self, ranks: int) -> bool:
        return ranks <= self.width

    def shard(self, rank: Rank) -> "MlpConfig":
        return replace(self, width=len(rank.channels(self.width)))

    def weights(self, reader: WeightReader) -> MlpWeights[StoredMatrix]:
        channels = reader.rank.channels(self.width)
        parts = [[(name, channels)] for name in self.up_names]
        if self.fused:
            parts.append([(self.up_names[0], range(self.width + channels.start, self.width + channels.stop))])
        return MlpWeights(reader.column_parallel(*parts), reader.row_parallel(self.down_name, channels))

    def build(self, weights: MlpWeights[Weight], workspace: Workspace) -> "Mlp":
        return Mlp(self, weights, workspace)


class Mlp(Sublayer):
    def __init__(self, config: MlpConfig, weights: MlpWeights[Weight], workspace: Workspace) -> None:
        super().__init__(workspace)
        self._activation = config.activation
        self._weights = weights
        self._inner = workspace.buffer("inner", config.width)

    def forward(self, x: Tensor, cache: LayerCache, out: Tensor, count: Tensor) -> None:
        inner = self._inner[: len(x)]
        self.ops.linear(x, self._weights.up, inner, count, self._activation)
        self.ops.linear(inner, self._weights.down, out, count)
