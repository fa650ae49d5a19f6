"""The reference back end's ops for experts and recurrent layers."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from specfast.backends.base import SOFTCAP, SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, DeltaRule, Scoring, Weight
from specfast.backends.state import OFF_PATH, ForwardBatch, StateCache, StateSlots

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda y: y,
    "silu": F.silu,
    "gelu": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "softcap": lambda y: SOFTCAP * torch.tanh(y / SOFTCAP),
}


def activate(activation: Activation, y: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        return ACTIVATIONS[activation](y)
    if activation == "clamped_swiglu":
        gate = y.clamp(max=SWIGLU_LIMIT)
        return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    return ACTIVATIONS[activation](y) * up


def _expert_linear(x: Tensor, weight: Weight, expert: int, experts: int) -> list[Tensor]:
    """Multiplies by one expert's channels of each part of a weight."""
    shape = (2 if weight.gated else 1, experts, -1)
    matrices = weight.values.unflatten(0, shape)[:, expert]
    biases = [None] * len(matrices) if weight.bias is None else weight.bias.view(shape)[:, expert]
    return [F.linear(x, matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)]


def _step(x: Tensor, position: int, state: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor]:
    """Returns the state after one token, and that token's output."""
    heads = len(state)
    keys = rule.key_dim
    values = len(rule.norm.gain)
    taps, channels = rule.taps.shape

    def by_head(tensor: Tensor) -> Tensor:
        *shared, value = tensor.split([rule.key_heads * keys] * 2 + [heads * values], dim=-1)
        shared = [
            part.unflatten(-1, (-1, keys)).repeat_interleave(heads // rule.key_heads, dim=-2)
            for part in shared
        ]
        return torch.cat([*shared, value.unflatten(-1, (heads, values))], dim=-1)

    mixed, gates, strength, step = x.float().split([channels, heads * values, heads, heads])
    matrix = state[:, : keys * values].unflatten(1, (keys, values))
    recent = state[:, keys * values :].unflatten(1, (taps, -1)).clone()
    recent[:, position % taps] = by_head(mixed)
    weights = by_head(rule.taps).roll(position + 1, dims=0).transpose(0, 1)
    query, key, value = F.silu((recent * weights).sum(1)).split([keys, keys, values], dim=1)
    query, key = (each * (each.square().sum(1, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
    matrix = matrix * (-rule.decay[0].exp() * F.softplus(step + rule.decay[1])).exp()[:, None, None]
    update = strength.sigmoid()[:, None] * (value - (matrix * key[..., None]).sum(1))
    matrix = matrix + key[..., None] * update[:, None]
    read = F.rms_norm((matrix * query[..., None]).sum(1) / keys**0.5, [values], rule.norm.gain, rule.norm.eps)
    return torch.cat([matrix.flatten(1), recent.flatten(1)], dim=1), read.flatten() * F.silu(gates)


class LayerOps:
    def experts(
        self,
        x: Tensor,
        router: Tensor,
        top_k: int,
        scoring: Scoring,
        up: Weight,
        down: Weight,
        out: Tensor,
        count: Tensor,
        activation: Activation,
        gains: Tensor | None = None,
    ) -> None:
        logits = router[: int(count)]
        total = torch.zeros_like(x[: int(count)], dtype=torch.float32)
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        shares = (logits.sigmoid() if scoring == "sigmoid" else logits.softmax(1)).gather(1, chosen)
        if scoring == "chosen":
            shares = shares / shares.sum(1, keepdim=True)
        if gains is not None:
            shares = shares * gains[chosen]
        for expert in chosen.unique().tolist():
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            inner = activate(activation, *_expert_linear(x[rows], up, expert, router.shape[1]))
            (result,) = _expert_linear(inner, down, expert, router.shape[1])
            total[rows] += shares[rows, places, None] * result
        out[: len(total)] = total

    def multiply(self, x: Tensor, other: Tensor, first: int, count: Tensor) -> None:
        x[: int(count)] *= other[: int(count), first : first + x.shape[1]]

    def recur(
        self,
        x: Tensor,
        rule: DeltaRule,
        cache: StateCache,
        layer: int,
        batch: ForwardBatch,
        out: Tensor,
        commit: bool = False,
    ) -> None:
        states = cache.states[layer]
        rows = batch.read()
        chosen = batch.chosen.tolist()
        for req_index in {row.req_index for row in rows}:
            slots = StateSlots(*cache.slots[req_index].tolist())
            in_order = sorted(
                (row.base, row.node, r) for r, row in enumerate(rows) if row.req_index == req_index
            )
            state = states[slots.own if commit else slots.source].clone()
            if not commit and in_order[0][0] == 0:
                state.zero_()
            by_path = {1: state}
            for _, node, r in in_order:
                row = rows[r]
                if commit and (not node or chosen[r] == OFF_PATH):
                    continue
                after, output = _step(
                    x[r], row.position, by_path[row.ancestors ^ 1 << node if node else 1], rule
                )
                by_path[row.ancestors] = after
                if not commit:
                    out[r] = output
                if commit or not node:
                    states[slots.own] = after
                    if row.position + 1 == slots.snapshot_length:
                        states[slots.snapshot] = after
