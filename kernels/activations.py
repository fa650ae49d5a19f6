"""The activation functions that a matmul applies to its sums. Each keeps a NaN."""

import triton
import triton.language as tl

from specfast.backends import base

_SOFTCAP = tl.constexpr(base.SOFTCAP)
_SWIGLU_LIMIT = tl.constexpr(base.SWIGLU_LIMIT)
_SWIGLU_ALPHA = tl.constexpr(base.SWIGLU_ALPHA)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero it takes the Taylor series, since 1 - exp(-2x) would lose its digits there."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    decay = tl.exp(-2 * tl.abs(x))
    magnitude = (1 - decay) / (1 + decay)
    return tl.where(square < 1 / 16, series, tl.where(x < 0, -magnitude, magnitude))


@triton.jit
def activate(y: tl.tensor, up: tl.tensor, GATED: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Returns activation(y), times `up` if the weight is gated."""
    if ACTIVATION == "silu":
        y = y / (1 + tl.exp(-y))
    elif ACTIVATION == "gelu":
        y = y / (1 + tl.exp(-y * (1.59576912 + 0.0713548163 * y * y)))
    elif ACTIVATION == "relu":
        y = tl.where(y < 0, 0, y)
    elif ACTIVATION == "sigmoid":
        y = 1 / (1 + tl.exp(-y))
    elif ACTIVATION == "softcap":
        y = _tanh(y / _SOFTCAP) * _SOFTCAP
    elif ACTIVATION == "clamped_swiglu":
        y = tl.where(y > _SWIGLU_LIMIT, _SWIGLU_LIMIT, y)
        y = y / (1 + tl.exp(-y * _SWIGLU_ALPHA))
        up = tl.where(up > _SWIGLU_LIMIT, _SWIGLU_LIMIT, up)
        up = tl.where(up < -_SWIGLU_LIMIT, -_SWIGLU_LIMIT, up) + 1
    if GATED:
        y *= up
    return y
