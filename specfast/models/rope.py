"""Reads the settings of rotary position embeddings, and turns them into cosines and sines."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from specfast.checkpoint.fields import Fields


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor
    magnitude: float = 1.0

    def table(self, positions: int) -> Tensor:
        """Returns [positions, head_dim]. The angles are rounded to float32, as they were in training."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies).double()
        return torch.cat([angles.cos().float(), angles.sin().float()], dim=1) * self.magnitude


def read_rope(config: Fields, head_dim: int, context: int) -> Rope:
    """Reads `rope_theta` with `rope_scaling`, or the newer `rope_parameters`."""
    rope = Fields(config.section("rope_scaling") or config.section("rope_parameters"), config.model)
    if rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1)) != 1:
        raise config.refuse("a partial_rotary_factor other than 1 is not supported")
    theta = rope.number("rope_theta", config.number("rope_theta", 10000))
    plain = 1 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    trained = rope.size("original_max_position_embeddings", context)

    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return Rope(plain)
    if kind == "linear":
        return Rope(plain / rope.number("factor"))
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        kept = ((trained * plain / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        return Rope(kept * plain + (1 - kept) * plain / rope.number("factor"))
    if kind == "yarn":
        return _yarn(rope, plain, theta, trained, rope.number("factor", context / trained))
    raise config.refuse(f"RoPE of kind {kind!r} is not supported, only default, linear, llama3 and yarn")


def _yarn(rope: Fields, plain: Tensor, theta: float, trained: int, factor: float) -> Rope:
    def channel(turns: float) -> float:
        """Returns the channel that turns this many times over the trained context."""
        return len(plain) * math.log(trained / (2 * math.pi * turns)) / math.log(theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if theta == 1:
        raise rope.refuse("yarn needs a rope_theta other than 1")
    low, high = channel(rope.number("beta_fast", 32)), channel(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    slowed = ((torch.arange(len(plain)) - low) / (high - low or 0.001)).clamp(0, 1)
    default = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        default = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    return Rope((1 - slowed) * plain + slowed * plain / factor, rope.number("attention_factor", default))
