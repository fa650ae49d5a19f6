"""Gemma 4's feed-forward block: a dense MLP beside a mixture of experts, each between norms of its own."""

from dataclasses import dataclass, replace
from typing import Generic

from torch import Tensor

from specfast.backends.base import Norm, Weight
from specfast.models.cache import LayerCache
from specfast.models.layers.base import Sublayer, SublayerConfig, Workspace
from specfast.models.layers.mlp import Mlp, MlpConfig
from specfast.models.layers.moe import Moe, MoeConfig
from specfast.models.layers.norm import NormConfig
from specfast.models.stored import M, N, Rank, StoredArray, StoredMatrix, StoredNorm, WeightReader


@dataclass(frozen=True)
class ParallelMoeConfig(SublayerConfig):
    dense: MlpConfig
    moe: MoeConfig
    norm: NormConfig

    reads_residual = True

    @property
    def parts(self) -> tuple[SublayerConfig, ...]:
        return self.dense, self.moe

    @property
    def replicated(self) -> bool:
        """The norms of the two results need them whole, so the ranks' terms are added up within."""
        return True

    def divides_among(self, ranks: int) -> bool:
        return self.dense.divides_among(ranks) and self.moe.divides_among(ranks)

    def shard(self, rank: Rank) -> "ParallelMoeConfig":
        return replace(self, dense=self.dense.shard(rank), moe=self.moe.shard(rank))

    def build(self, reader: WeightReader, hidden: int) -> "ParallelMoe[StoredMatrix, StoredNorm]":
        router_gain = StoredArray(
            reader.tensor("router.scale", hidden), adjust=lambda gain: gain * hidden**-0.5
        )
        return ParallelMoe(
            dense=self.dense.build(reader, hidden),
            dense_norm=self.norm.weights(reader, "pre_feedforward_layernorm", hidden),
            dense_result_norm=self.norm.weights(reader, "post_feedforward_layernorm_1", hidden),
            moe=self.moe.build(reader, hidden),
            moe_norm=self.norm.weights(reader, "pre_feedforward_layernorm_2", hidden),
            moe_result_norm=self.norm.weights(reader, "post_feedforward_layernorm_2", hidden),
            router_norm=StoredNorm(router_gain, self.norm.eps),
        )


@dataclass(frozen=True)
class ParallelMoe(Sublayer, Generic[M, N]):
    dense: Mlp[M]
    dense_norm: N
    dense_result_norm: N
    moe: Moe[M]
    moe_norm: N
    moe_result_norm: N
    router_norm: N

    def forward(
        self: "ParallelMoe[Weight, Norm]",
        x: Tensor,
        cache: LayerCache,
        out: Tensor,
        count: Tensor,
        work: Workspace,
    ) -> None:
        normed, router_input, routed = (
            work.buffer(name, x.shape[1])[: len(x)] for name in ("normed", "router input", "routed")
        )
        work.ops.add_norm(x, None, self.dense_norm, normed, count)
        self.dense.forward(normed, cache, out, count, work)
        work.delta(self.dense.config, out, self.dense_result_norm, count)

        work.ops.add_norm(x, None, self.moe_norm, normed, count)
        work.ops.add_norm(x, None, self.router_norm, router_input, count)
        self.moe.route(normed, router_input, routed, count, work)
        work.delta(self.moe.config, routed, self.moe_result_norm, count)

        work.ops.add_norm(out, routed, None, out, count)
