"""The forward pass, written once for prompts, plain decoding and trees, and for every back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specfast.backends.base import Backend, HeadNorm, Weight
from specfast.backends.state import Cache, Step
from specfast.models.config import Config

# Gets the hidden states of a pass, numbered as transformers does: n is the input of layer n, and the
# last is the final norm's output. They last only until the next op.
Tap = Callable[[int, Tensor], None]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Weight
    head_norm: HeadNorm | None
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

    def __init__(
        self,
        config: Config,
        weights: Weights,
        backend: Backend,
        step: Step,
        context: int,
        sights: Sequence[Step] = (),
    ) -> None:
        """`sights` gives each layer the same rows with ancestors of its own."""
        self.config, self.weights, self.backend = config, weights, backend
        self.step, self.context = step, context
        self.rope = config.rope.table(context).to(backend.device)
        self._sights = sights or [step] * config.layers
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self._buffers = [
            torch.empty(len(step.rows), width, dtype=backend.dtype, device=backend.device)
            for width in (*[config.hidden] * 3, queries + 2 * keys, queries, config.intermediate)
        ]
        self.hidden = self._buffers[1]  # after a pass, each row's last hidden state
        self.logits = torch.empty(
            len(step.chosen), config.vocabulary, dtype=torch.float32, device=backend.device
        )

    def forward(self, cache: Cache, rows: int, tap: Tap | None = None) -> Tensor:
        """A pass with room for so many rows, of which the step says how many are live."""
        ops, step, count, eps = self.backend, self.step, self.step.count, self.config.eps
        residual, normed, delta, qkv, attended, gated = (buffer[:rows] for buffer in self._buffers)

        ops.embed(self.weights.embedding, step, residual)
        for index, layer in enumerate(self.weights.layers):
            ops.add_norm(residual, delta if index else None, layer.attention_norm, eps, normed, count)
            if tap:
                tap(index, residual)
            ops.linear(normed, layer.qkv, qkv, count)
            ops.rope_store(qkv, self.rope, cache, index, step, layer.head_norm)
            ops.attend(qkv, cache, index, self._sights[index], attended, self.config.windows.get(index))
            ops.linear(attended, layer.attention_out, delta, count)
            ops.add_norm(residual, delta, layer.mlp_norm, eps, normed, count)
            ops.linear(normed, layer.gate_up, gated, count)
            ops.linear(gated, layer.down, delta, count)
        ops.add_norm(residual, delta, self.weights.norm, eps, normed, count)
        if tap:
            tap(len(self.weights.layers), normed)
        ops.linear(normed, self.weights.head, self.logits[:rows], step.outputs)
        return self.logits[:rows]
