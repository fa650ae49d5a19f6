"""The forward pass, written once for prompts, plain decoding and trees, and for every back end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specfast.backends.base import Backend, Weight
from specfast.backends.state import Cache, Step
from specfast.models.config import Config


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Weight
    attention_out: Weight
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight


@dataclass(frozen=True)
class Weights:
    embedding: Weight
    layers: list[Layer]
    norm: Tensor
    head: Weight
    bytes_per_pass: int  # all but an embedding of its own, of which a pass reads next to nothing


class Decoder:
    """Owns the buffers of one model. `forward` reads `step` and leaves its result in `logits`."""

    def __init__(self, config: Config, weights: Weights, backend: Backend, step: Step, context: int) -> None:
        def buffer(width: int) -> Tensor:
            return torch.empty(len(step.rows), width, dtype=backend.dtype, device=backend.device)

        self.config, self.weights, self.backend, self.step, self.context = (
            config,
            weights,
            backend,
            step,
            context,
        )
        self._rope = config.rope.table(context).to(backend.device)
        self._residual, self._normed, self._delta = (buffer(config.hidden) for _ in range(3))
        self._qkv = buffer((config.heads + 2 * config.kv_heads) * config.head_dim)
        self._attended = buffer(config.heads * config.head_dim)
        self._gated = buffer(config.intermediate)
        self.logits = torch.empty(
            len(step.chosen), config.vocabulary, dtype=torch.float32, device=backend.device
        )

    def forward(self, cache: Cache) -> None:
        ops, step, rows, eps = self.backend, self.step, self.step.count, self.config.eps
        residual, normed, delta = self._residual, self._normed, self._delta

        ops.embed(self.weights.embedding, step, residual)
        for index, layer in enumerate(self.weights.layers):
            ops.add_norm(residual, delta if index else None, layer.attention_norm, eps, normed, rows)
            ops.linear(normed, layer.qkv, self._qkv, rows)
            ops.rope_store(self._qkv, self._rope, cache, index, step)
            ops.attend(self._qkv, cache, index, step, self._attended)
            ops.linear(self._attended, layer.attention_out, delta, rows)
            ops.add_norm(residual, delta, layer.mlp_norm, eps, normed, rows)
            ops.linear(normed, layer.gate_up, self._gated, rows)
            ops.linear(self._gated, layer.down, delta, rows)
        ops.add_norm(residual, delta, self.weights.norm, eps, normed, step.outputs)
        ops.linear(normed, self.weights.head, self.logits, step.outputs)
