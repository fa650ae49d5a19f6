"""Reads the settings of rotary position embeddings, and turns them into cosines and sines."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specfast.checkpoint.fields import Fields

LAYER_TYPES = ("full_attention", "sliding_attention")
_ROWS_AT_ONCE = 1 << 14


class Rope(NamedTuple):
    """The layers that have the same object share one table."""

    frequencies: Tensor
    magnitude: float = 1.0
    stretched: int = 0  # Its scaling is meant for a context of this length.
    unrotated: int = 0  # This many further pairs of a head's channels stay as they are.
    long: tuple[int, Tensor] | None = None  # A context above this length takes these frequencies throughout.
    # With (beta, length), a query is multiplied by 1 + beta * log(1 + position // length), as in Llama 4.
    query_scaling: tuple[float, int] | None = None

    def table(self, positions: int) -> Tensor:
        """Returns [positions, head_dim]. The angles are rounded to float32, as they were in training."""
        frequencies = self.long[1] if self.long and positions > self.long[0] else self.frequencies
        table = torch.zeros(positions, 2, len(frequencies) + self.unrotated, dtype=torch.float32)
        table[:, 0] = 1
        for start in range(0, positions, _ROWS_AT_ONCE):
            rows = table[start : start + _ROWS_AT_ONCE, :, : len(frequencies)]
            angles = torch.outer(torch.arange(start, start + len(rows)).float(), frequencies).double()
            rows[:] = torch.stack([angles.cos().float(), angles.sin().float()], dim=1) * self.magnitude
        return table.flatten(1)

    def query_scales(self, positions: int) -> Tensor:
        assert self.query_scaling
        beta, length = self.query_scaling
        return 1 + beta * torch.log1p((torch.arange(positions) // length).float())

    def channel_order(self) -> list[range]:
        """Orders a head's channels so that a rotated pair lies half a head apart, as the kernels expect."""
        half = len(self.frequencies)
        rest = 2 * half + self.unrotated
        if not self.unrotated:
            return [range(rest)]
        return [range(half), range(2 * half, rest), range(half, 2 * half), range(rest, rest + self.unrotated)]


def _rope_section(config: Fields, layer_type: str) -> Fields:
    """Joins `rope_scaling` and the newer `rope_parameters`, either of which can go by the layer's type."""

    def section(key: str) -> dict[str, Any]:
        found = Fields(config.section(key), config.model)
        if not found.values.keys() & LAYER_TYPES:
            return found.values
        if not found.get(layer_type):
            raise config.refuse(f"{key} in its config has nothing for its {layer_type} layers")
        return found.section(layer_type)

    scaling = section("rope_scaling")
    parameters = section("rope_parameters")
    # A rope_scaling that was added to a newer config by hand leaves the base where it is.
    base = {key: value for key, value in parameters.items() if key in ("rope_theta", "partial_rotary_factor")}
    return Fields({**base, **scaling} if scaling else parameters, config.model)


def read_rope(
    config: Fields, head_dim: int, context: int, layer_type: str = LAYER_TYPES[0], partial: bool = False
) -> Rope:
    """With `partial`, the family may rotate only the first of a head's channels."""
    rope = _rope_section(config, layer_type)
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    if _kind(rope) == "proportional":
        return _proportional(config, rope, head_dim, share)
    if (rotated := int(head_dim * share)) % 2 or not 0 < rotated <= head_dim or (share != 1 and not partial):
        raise config.refuse(f"a partial_rotary_factor of {share} is not supported for this model")
    beta = rope.number("llama_4_scaling_beta", 0, least=0)
    original = "original_max_position_embeddings"
    return _scaled(config, rope, rotated, context)._replace(
        unrotated=(head_dim - rotated) // 2,
        query_scaling=(beta, config.size(original, rope.get(original))) if beta else None,
    )


def _kind(rope: Fields) -> object:
    return rope.get("rope_type", rope.get("type", "default"))


def _theta(config: Fields, rope: Fields) -> float:
    return rope.number("rope_theta", config.number("rope_theta", 10000))


def _frequencies(theta: float, head_dim: int) -> Tensor:
    return 1 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)


def _proportional(config: Fields, rope: Fields, head_dim: int, share: float) -> Rope:
    """Keeps the frequencies of a whole head, and stops all but the fastest `share` of them."""
    if share > 1:
        raise config.refuse(f"a partial_rotary_factor of {share} is more than a whole head")
    frequencies = _frequencies(_theta(config, rope), head_dim) / rope.number("factor", 1)
    frequencies[int(share * head_dim // 2) :] = 0
    return Rope(frequencies)


def _scaled(config: Fields, rope: Fields, head_dim: int, context: int) -> Rope:
    theta = _theta(config, rope)
    plain = _frequencies(theta, head_dim)
    original = "original_max_position_embeddings"
    trained = config.size(original, rope.size(original, context))

    kind = _kind(rope)
    if kind in ("default", "mrope"):  # Multimodal RoPE has three positions, which for text are the same.
        return Rope(plain)
    if kind == "linear":
        return Rope(plain / rope.number("factor"), stretched=int(trained * rope.number("factor")))
    if kind == "llama3":
        low = rope.number("low_freq_factor")
        high = rope.number("high_freq_factor")
        kept = ((trained * plain / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        return Rope(kept * plain + (1 - kept) * plain / rope.number("factor"))
    if kind in ("longrope", "su"):
        return _longrope(rope, plain, trained, rope.number("factor", context / trained))
    if kind == "yarn":
        return _yarn(rope, plain, theta, trained, rope.number("factor", context / trained))
    raise config.refuse(
        f"RoPE of kind {kind!r} is not supported,"
        " only default, linear, llama3, longrope, mrope, proportional and yarn"
    )


def _longrope(rope: Fields, plain: Tensor, trained: int, factor: float) -> Rope:
    def divided(key: str) -> Tensor:
        if not isinstance(values := rope.get(key), list) or len(values) != len(plain):
            raise rope.refuse(f"{key} in its config must list {len(plain)} numbers")
        return plain / torch.tensor([Fields({key: value}, rope.model).number(key) for value in values])

    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    return Rope(
        divided("short_factor"),
        rope.number("attention_factor", usual),
        long=(trained, divided("long_factor")),
    )


def _yarn(rope: Fields, plain: Tensor, theta: float, trained: int, factor: float) -> Rope:
    def channel(turns: float) -> float:
        """Returns the channel that turns this many times over the trained context."""
        return len(plain) * math.log(trained / (2 * math.pi * turns)) / math.log(theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if theta == 1:
        raise rope.refuse("yarn needs a rope_theta other than 1")
    low = channel(rope.number("beta_fast", 0, least=0) or 32)
    high = channel(rope.number("beta_slow", 0, least=0) or 1)
    if rope.flag("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * len(plain) - 1)
    slowed = ((torch.arange(len(plain)) - low) / (high - low or 0.001)).clamp(0, 1)
    default = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        default = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    default *= rope.number("attn_factor", 1)  # vLLM and the YaRN paper's code have this key.
    frequencies = (1 - slowed) * plain + slowed * plain / factor
    return Rope(frequencies, rope.number("attention_factor", default), int(trained * factor))
