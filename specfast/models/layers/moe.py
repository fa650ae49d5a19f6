"""The mixture of experts: a router picks a few gated MLPs for each row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Generic

import torch
from torch import Tensor

from specfast.backends.base import Activation, Scoring, Weight
from specfast.checkpoint.tensors import FORMATS, StackedTensor, StoredTensor, stored_format
from specfast.errors import ModelError
from specfast.models.cache import LayerCache
from specfast.models.layers.base import Shapes, Sublayer, SublayerConfig, Workspace, linear_shapes
from specfast.models.stored import M, Rank, StoredMatrix, WeightReader


@dataclass(frozen=True)
class MoeWeights(Generic[M]):
    up: M  # This and `down` have the channels of all experts, one after the other.
    down: M
    router: M
    shared: "MoeWeights[M] | None"


@dataclass(frozen=True)
class MoeConfig(SublayerConfig):
    experts: int
    top_k: int
    scoring: Scoring
    width: int
    activation: Activation
    shared: "MoeConfig | None" = None  # Every row also runs this, which is one expert behind a sigmoid.
    router_name: str = "mlp.gate"
    # The gate, up and down projections of an expert. Its number takes the place of the braces.
    expert_names: tuple[str, ...] = tuple(f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))
    # A checkpoint that stacks its experts has the router and two 3-D tensors under one of these names each.
    stacked_router: tuple[str, ...] = ("mlp.gate.weight",)
    stacked_gate_up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)
    stacked_down: tuple[str, ...] = ("mlp.experts.down_proj",)

    def shapes(self, hidden: int) -> Shapes:
        shapes = linear_shapes(self.router_name, self.experts, hidden)
        for expert in range(self.experts):
            gate, up, down = (f"{name.format(expert)}.weight" for name in self.expert_names)
            shapes |= {gate: (self.width, hidden), up: (self.width, hidden), down: (hidden, self.width)}
        return shapes | (self.shared.shapes(hidden) if self.shared else {})

    @property
    def unquantized(self) -> tuple[str, ...]:
        """A router is small, and a rounding error there picks another expert."""
        return (f"{self.router_name}.weight", *(self.shared.unquantized if self.shared else ()))

    def renamed(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Returns the tensors with each expert's matrices apart, where a checkpoint has stacked them."""
        endings = *self.stacked_router, *self.stacked_gate_up, *self.stacked_down
        single = {}
        for name, tensor in tensors.items():
            ending = next((ending for ending in endings if name.endswith(f".{ending}")), "")
            layer = name.removesuffix(ending)
            if ending in self.stacked_router:
                single[f"{layer}{self.router_name}.weight"] = tensor
            elif not ending or len(tensor.shape) != 3:
                single[name] = tensor
            elif tensor.dtype not in FORMATS:
                raise ModelError(
                    f"{name} stacks quantised experts, which is not supported:"
                    " take an export that has them apart"
                )
            else:
                single |= self._unstacked(layer, tensor, is_down=ending in self.stacked_down)
        return single

    def _unstacked(self, layer: str, tensor: StoredTensor, is_down: bool) -> dict[str, StoredTensor]:
        single: dict[str, StoredTensor] = {}
        for expert, matrix in enumerate(tensor.unstack()):
            gate, up, down = (f"{layer}{name.format(expert)}.weight" for name in self.expert_names)
            half = matrix.shape[0] // 2
            halves = {gate: matrix.cut(0, slice(half)), up: matrix.cut(0, slice(half, None))}
            single |= {down: matrix} if is_down else halves
        return single

    def divides_among(self, ranks: int) -> bool:
        return ranks <= self.width

    def shard(self, rank: Rank) -> "MoeConfig":
        """Each rank has a share of every expert's channels."""
        shared = self.shared.shard(rank) if self.shared else None
        return replace(self, width=len(rank.channels(self.width)), shared=shared)

    def weights(self, reader: WeightReader) -> MoeWeights[StoredMatrix]:
        channels = reader.rank.channels(self.width)

        def matrix(names: list[str], dimension: int) -> StoredMatrix:
            parts = []
            for name in names:
                experts = (reader[f"{name.format(expert)}.weight"] for expert in range(self.experts))
                parts.append(StackedTensor(*(tensor.cut(dimension, channels) for tensor in experts)))
            stored = StoredMatrix.of(parts, reader.format, exact=reader.exact, experts=True)
            return replace(stored, share=self.top_k / self.experts)

        gate, up, down = self.expert_names
        router = reader[f"{self.router_name}.weight"]
        return MoeWeights(
            up=matrix([gate, up], dimension=0),
            down=matrix([down], dimension=1),
            router=reader.matrix(router, stored_format({"": router})),
            shared=self.shared.weights(reader) if self.shared else None,
        )

    def build(self, weights: MoeWeights[Weight], workspace: Workspace) -> "Moe":
        return Moe(self, weights, workspace)


class Moe(Sublayer):
    def __init__(self, config: MoeConfig, weights: MoeWeights[Weight], workspace: Workspace) -> None:
        super().__init__(workspace)
        self._config = config
        self._weights = weights
        self._logits = workspace.buffer("router", config.experts, torch.float32)
        self._shared = None
        if config.shared and weights.shared:
            self._shared = config.shared.build(weights.shared, workspace)
            self._shared_out = workspace.buffer("shared expert", workspace.hidden)

    def forward(self, x: Tensor, cache: LayerCache, out: Tensor, count: Tensor) -> None:
        config = self._config
        weights = self._weights
        logits = self._logits[: len(x)]
        self.ops.linear(x, weights.router, logits, count)
        self.ops.experts(
            x, logits, config.top_k, config.scoring, weights.up, weights.down, out, count, config.activation
        )
        if self._shared:
            shared_out = self._shared_out[: len(x)]
            self._shared.forward(x, cache, shared_out, count)
            self.ops.add_norm(out, shared_out, None, out, count)
