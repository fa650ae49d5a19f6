"""The forward pass, written once for prompts, plain decoding and trees, and for every back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specfast.backends.base import Backend, Weight
from specfast.backends.state import Cache, Step
from specfast.models.config import Config
from specfast.parallel.group import Group

# Gets the hidden states of a pass, numbered as transformers does: n is the input of layer n, and the
# last is the final norm's output. They last only until the next op.
Tap = Callable[[int, Tensor], None]


@dataclass(frozen=True)
class Layer:
    """Until they are packed, the fields here and in Weights are those of packing.py."""

    attention_norm: Any
    qkv: Weight
    head_norm: Any
    attention_out: Weight
    mlp_norm: Any
    up: Weight
    down: Weight


@dataclass(frozen=True)
class Weights:
    embedding: Weight
    layers: list[Layer]
    norm: Any
    head: Weight | None  # only rank 0 has one
    positions: Weight | None = None
    project_in: Weight | None = None
    project_out: Weight | None = None
    bytes_per_pass: int = 0  # all but the tables that are only looked up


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
        group: Group | None = None,
    ) -> None:
        """`sights` gives each layer the same rows with ancestors of its own. With a group, the
        config and the weights are this rank's share."""
        self.config, self.weights, self.backend = config, weights, backend
        self.step, self.context, self.group = step, context, group
        self.rope = config.rope.table(context).to(backend.device)
        self._sights = sights or [step] * config.layers
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        widths = [config.hidden] * 3 + [queries + 2 * keys, queries, config.intermediate]
        new = partial(torch.empty, dtype=backend.dtype, device=backend.device)
        self._buffers = [new(len(step.rows), width) for width in (*widths, config.projected or 0)]
        if not config.norm_first:
            self._buffers[1] = self._buffers[0]
        self._terms = new(group.count if group else 0, len(step.rows), config.hidden).flatten(0, 1)
        self.hidden = self._buffers[1]  # after a pass, each output row's last hidden state
        self.logits = new(len(step.chosen), config.vocabulary, dtype=torch.float32)

    def forward(self, cache: Cache, rows: int, tap: Tap | None = None) -> Tensor:
        """A pass with room for so many rows, of which the step says how many are live."""
        ops, step, count, weights = self.backend, self.step, self.step.count, self.weights
        residual, normed, own, qkv, attended, inner, projected = (buffer[:rows] for buffer in self._buffers)
        delta: Tensor | None = None

        ops.embed(weights.embedding, step, projected if weights.project_in else residual)
        if weights.project_in:
            ops.linear(projected, weights.project_in, residual, count)
        if weights.positions:
            ops.embed(weights.positions, step, delta := own, by_position=True)
        for index, layer in enumerate(weights.layers):
            ops.add_norm(residual, delta, layer.attention_norm, normed, count)
            if tap:
                tap(index, residual)
            ops.linear(normed, layer.qkv, qkv, count)
            ops.rope_store(qkv, self.rope, cache, index, step, layer.head_norm)
            ops.attend(qkv, cache, index, self._sights[index], attended, self.config.windows.get(index))
            if layer is weights.layers[-1] and not (tap or self.group):
                count = step.outputs  # of the other rows, only the keys and values were wanted
            ops.linear(attended, layer.attention_out, own, count)
            ops.add_norm(residual, self._gathered(own), layer.mlp_norm, normed, count)
            ops.linear(normed, layer.up, inner, count, self.config.activation)
            ops.linear(inner, layer.down, own, count)
            delta = self._gathered(own)
        ops.add_norm(residual, delta, weights.norm, normed, count)
        if tap:
            tap(len(weights.layers), normed)
        if weights.project_out:
            ops.linear(normed, weights.project_out, projected, step.outputs)
        if weights.head:
            ops.linear(
                projected if weights.project_out else normed, weights.head, self.logits[:rows], step.outputs
            )
        return self.logits[:rows]

    def _gathered(self, own: Tensor) -> Tensor:
        """All ranks' terms of a sum, for add_norm to add in their order. An all-reduce would choose
        its order by the number of rows."""
        if self.group is None:
            return own
        terms = self._terms[: self.group.count * len(own)]
        self.backend.host(partial(self.group.gather, own, terms, self.step.count))
        return terms
