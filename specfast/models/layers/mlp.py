"""The dense feed-forward network, with or without a gate."""

from dataclasses import dataclass, replace
from typing import Generic

from torch import Tensor

from specfast.backends.base import Activation, Weight
from specfast.models.cache import LayerCache
from specfast.models.layers.base import Sublayer, SublayerConfig, Workspace
from specfast.models.stored import M, Rank, StoredMatrix, WeightReader


@dataclass(frozen=True)
class MlpConfig(SublayerConfig):
    width: int
    activation: Activation
    bias: bool = False
    up_names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # An MLP without a gate has one.
    down_name: str = "mlp.down_proj"
    fused: bool = False  # The one tensor in `up_names` has the gate's rows, and then the up projection's.

    def divides_among(self, ranks: int) -> bool:
        return ranks <= self.width

    def shard(self, rank: Rank) -> "MlpConfig":
        return replace(self, width=len(rank.channels(self.width)))

    def build(self, reader: WeightReader, hidden: int) -> "Mlp[StoredMatrix]":
        channels = reader.rank.channels(self.width)
        up_width = 2 * self.width if self.fused else self.width
        ups = [reader.projection(name, up_width, hidden, self.bias) for name in self.up_names]
        parts = [[(up, channels)] for up in ups]
        if self.fused:
            parts.append([(ups[0], range(self.width + channels.start, self.width + channels.stop))])
        down = reader.projection(self.down_name, hidden, self.width, self.bias)
        return Mlp(
            self.shard(reader.rank), reader.column_parallel(*parts), reader.row_parallel(down, channels)
        )


@dataclass(frozen=True)
class Mlp(Sublayer, Generic[M]):
    config: MlpConfig
    up: M  # With a gate, this has two parts.
    down: M

    def forward(
        self: "Mlp[Weight]", x: Tensor, cache: LayerCache, out: Tensor, count: Tensor, work: Workspace
    ) -> None:
        inner = work.buffer("inner", self.config.width)[: len(x)]
        work.ops.linear(x, self.up, inner, count, self.config.activation)
        work.ops.linear(inner, self.down, out, count)
