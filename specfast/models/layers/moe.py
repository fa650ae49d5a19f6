"""The mixture of experts: a router picks a few gated MLPs for each row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from specfast.backends.base import Activation, Scoring, Weight
from specfast.checkpoint.tensors import StackedTensor, StoredTensor, stored_format
from specfast.models.cache import LayerCache
from specfast.models.layers.base import Sublayer, SublayerConfig, Workspace
from specfast.models.stored import M, Rank, StoredArray, StoredMatrix, WeightReader


@dataclass(frozen=True)
class MoeConfig(SublayerConfig):
    experts: int
    top_k: int
    scoring: Scoring
    width: int
    activation: Activation
    shared: "MoeConfig | None" = None  # Every row also runs this, which is one expert behind a sigmoid.
    bias: bool = False  # The router and the experts' three projections each have one.
    gains_name: str | None = None  # This tensor has a factor for each expert's result.
    router_name: str = "mlp.gate"
    # The gate, up and down projections of an expert. Its number takes the place of the braces.
    expert_names: tuple[str, ...] = tuple(f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))
    # A checkpoint that stacks its experts has the router and two 3-D tensors under one of these names each.
    stacked_router: tuple[str, ...] = ("mlp.gate.weight",)
    stacked_gate_up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)
    stacked_down: tuple[str, ...] = ("mlp.experts.down_proj",)

    @property
    def unquantized(self) -> tuple[str, ...]:
        """A router is small, and a rounding error there picks another expert."""
        return (f"{self.router_name}.weight", *(self.shared.unquantized if self.shared else ()))

    def renamed(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Returns the tensors with each expert's matrices apart, where a checkpoint has stacked them."""
        endings = *self.stacked_router, *self.stacked_gate_up, *self.stacked_down
        transposed = any(self._is_transposed(name, tensor) for name, tensor in tensors.items())
        single = {}
        for name, tensor in tensors.items():
            ending = next((ending for ending in endings if name.endswith(f".{ending}")), "")
            layer = name.removesuffix(ending)
            if ending in self.stacked_router:
                single[f"{layer}{self.router_name}.weight"] = tensor
            elif not ending or len(tensor.shape) != 3:
                single[name] = tensor
            else:
                for expert, matrix in enumerate(tensor.unstack(transposed)):
                    gate, up, down = (f"{layer}{part.format(expert)}.weight" for part in self.expert_names)
                    half = matrix.shape[0] // 2
                    halves = {gate: matrix.cut(0, slice(half)), up: matrix.cut(0, slice(half, None))}
                    single |= {down: matrix} if ending in self.stacked_down else halves
        return single

    def _is_transposed(self, name: str, stack: StoredTensor) -> bool:
        """Says whether a stack's shape shows that it is [experts, columns, channels], as in Qwen3-VL.

        A stack of square matrices shows nothing, but a layer's two stacks are never both such.
        """
        if len(stack.shape) != 3:
            return False
        _, height, width = stack.shape
        if name.endswith(self.stacked_gate_up):
            return height != width == 2 * self.width
        return name.endswith(self.stacked_down) and width != height == self.width

    def divides_among(self, ranks: int) -> bool:
        return ranks <= self.width

    def shard(self, rank: Rank) -> "MoeConfig":
        """Each rank has a share of every expert's channels."""
        shared = self.shared.shard(rank) if self.shared else None
        return replace(self, width=len(rank.channels(self.width)), shared=shared)

    def build(self, reader: WeightReader, hidden: int) -> "Moe[StoredMatrix]":
        channels = reader.rank.channels(self.width)

        def matrix(names: list[str], shape: tuple[int, int], sharded: int) -> StoredMatrix:
            """Stacks the experts' matrices of each name, cut to the rank's channels in one dimension."""
            parts = []
            biases = []
            for name in names:
                experts = [
                    reader.projection(name.format(index), *shape, self.bias) for index in range(self.experts)
                ]
                parts.append(StackedTensor(*(weight.cut(sharded, channels) for weight, _ in experts)))
                if self.bias and sharded == 0:
                    biases.append(StackedTensor(*(bias.cut(0, channels) for _, bias in experts if bias)))
                elif self.bias and reader.rank.index == 0:  # The ranks' results are added up.
                    biases.append(StackedTensor(*(bias for _, bias in experts if bias)))
            stored = StoredMatrix.of(parts, reader.format, biases, reader.exact, experts=True)
            return replace(stored, share=self.top_k / self.experts)

        gate, up, down = self.expert_names
        router = reader.projection(self.router_name, self.experts, hidden, self.bias)
        router_reader = replace(reader, format=stored_format({"": router.weight}))
        return Moe(
            self.shard(reader.rank),
            up=matrix([gate, up], (self.width, hidden), sharded=0),
            down=matrix([down], (hidden, self.width), sharded=1),
            router=router_reader.column_parallel([(router, range(self.experts))]),
            gains=StoredArray(reader.tensor(self.gains_name, self.experts)) if self.gains_name else None,
            shared=self.shared.build(reader, hidden) if self.shared else None,
        )


@dataclass(frozen=True)
class Moe(Sublayer, Generic[M]):
    config: MoeConfig
    up: M  # This and `down` have the channels of all experts, one after the other.
    down: M
    router: M
    gains: Any  # This is None, or a `StoredArray` and once loaded a tensor.
    shared: "Moe[M] | None"

    def forward(
        self: "Moe[Weight]", x: Tensor, cache: LayerCache, out: Tensor, count: Tensor, work: Workspace
    ) -> None:
        self.route(x, x, out, count, work)
        if self.shared:
            shared_out = work.buffer("shared expert", out.shape[1])[: len(x)]
            self.shared.forward(x, cache, shared_out, count, work)
            work.ops.add_norm(out, shared_out, None, out, count)

    def route(
        self: "Moe[Weight]", x: Tensor, router_input: Tensor, out: Tensor, count: Tensor, work: Workspace
    ) -> None:
        """Runs x through the experts that the router picks for `router_input`."""
        config = self.config
        logits = work.buffer("router", config.experts, torch.float32)[: len(x)]
        work.ops.linear(router_input, self.router, logits, count)
        work.ops.experts(
            x,
            logits,
            config.top_k,
            config.scoring,
            self.up,
            self.down,
            out,
            count,
            config.activation,
            self.gains,
        )
