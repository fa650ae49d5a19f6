"""Quantises a matrix in PyTorch. This defines the values that the back ends store."""

import itertools

import torch
from torch import Tensor

from specfast.backends.formats import WeightFormat

_TINY = 1e-30
_LEAST_VARIANCE = 1e-6  # If a grid's codes vary by less than this, a fit is rounding noise.

# The codes, scales and zero points, where a weight is (code - zero) * scale. Each is float32
# [channels, groups, 1 or group size].
Codes = tuple[Tensor, Tensor, Tensor]


def quantize(weight: Tensor, format: WeightFormat, importance: Tensor | None = None) -> Codes:
    size = format.group_size
    columns = weight.shape[1]

    def grouped(x: Tensor, fill: float) -> Tensor:
        padded = torch.nn.functional.pad(x.to(weight.device, torch.float32), (0, -columns % size), value=fill)
        return padded.reshape(*x.shape[:-1], -1, size)

    if format.scheme == "symmetric":
        return _int8(grouped(weight, 0))
    return _int4(grouped(weight, 0), grouped(torch.ones(columns) if importance is None else importance, 1))


def quantized(weight: Tensor, format: WeightFormat, importance: Tensor | None = None) -> Tensor:
    """Returns the float32 values that `weight` has after a round trip through a quantised format."""
    codes, scale, zero = quantize(weight, format, importance)
    return ((codes - zero) * scale).flatten(1)[:, : weight.shape[1]]


def _bfloat16_ceiling(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, ((x.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32))


def _int8(w: Tensor) -> Codes:
    """Rounds each group to signed 8-bit codes, with a bfloat16 scale."""
    scale = _bfloat16_ceiling(w.abs().amax(-1, keepdim=True).clamp(min=_TINY) / 127)
    return (w * (1 / scale)).round(), scale, torch.zeros_like(scale)


def _int4(w: Tensor, importance: Tensor) -> Codes:
    """Fits each group with 4-bit codes, a bfloat16 scale and a zero point in sixteenths.

    Grids that span the weights, or a little less, are each refitted by weighted least
    squares to the codes that they give, and the one with the smallest error is kept.
    """
    shares = importance / importance.sum(-1, keepdim=True)

    def mean(x: Tensor) -> Tensor:
        return (x * shares).sum(-1, keepdim=True)

    low = w.amin(-1, keepdim=True).clamp(max=0)
    high = w.amax(-1, keepdim=True).clamp(min=0)
    centre = mean(w)
    span = (high - low).clamp(min=_TINY)
    scale = span / 15
    middle = (low + high) / 2
    best = torch.zeros_like(span)
    for steps, shift in itertools.product((15, 16), (-0.3, 0, 0.3)):
        codes = ((w - (low + high) / 2) * (steps / span) + 7.5 + shift).clamp(0, 15).round()
        centred = codes - mean(codes)
        covariance = mean(centred * (w - centre))
        variance = mean(centred.square())
        fitted = covariance / variance
        better = (variance > _LEAST_VARIANCE) & (fitted * covariance > best)
        best = torch.where(better, fitted * covariance, best)
        scale = torch.where(better, fitted, scale)
        middle = torch.where(better, centre + fitted * (7.5 - mean(codes)), middle)
    scale = _bfloat16_ceiling(scale.clamp(min=_TINY))
    zero = ((7.5 - middle / scale) * 16).round().clamp(0, 255) / 16
    return (w / scale + zero).clamp(0, 15).round(), scale, zero
