"""Adds a sublayer's output to the residual, and takes the norm of the sum. Each row has a program."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import Norm
from specfast.kernels.common import begin, launch, narrow
from specfast.kernels.reductions import pairwise_sum


@triton.jit
def add_norm_row(
    r: tl.tensor,
    residual: tl.tensor,  # [rows, width], as is out
    delta: tl.tensor,  # [TERMS, rows, width]
    scale: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    TERMS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Gives the same bits in any kernel. Other programs of that kernel may have stored its inputs."""
    columns = tl.arange(0, SPAN)[None, :]
    inside = columns < width
    at = r * width + columns
    x = tl.load(residual + at, inside, other=0, cache_modifier=".cg")
    y = x.to(tl.float32)
    for term in tl.static_range(TERMS):
        y += tl.load(delta + term * rows * width + at, inside, other=0, cache_modifier=".cg").to(tl.float32)
    if gain is not None:
        gains = tl.load(gain + columns, inside)  # Behind the barriers, this load would be waited for alone.
    if scale is not None:
        y *= tl.load(scale)
    if TERMS > 0 or scale is not None:
        x = narrow(y, x.dtype)
        tl.debug_barrier()
        tl.store(residual + at, x, inside)
        y = x.to(tl.float32)
    if bias is not None:
        y = tl.where(inside, y - pairwise_sum(y) / width, 0)
    if gain is not None:
        y = y * tl.rsqrt(pairwise_sum(y * y) / width + eps) * gains
    if bias is not None:
        y += tl.load(bias + columns, inside)
    tl.debug_barrier()  # out may be the residual
    tl.store(out + at, narrow(y, x.dtype), inside)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _add_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    TERMS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0)
    if r < tl.load(count):
        add_norm_row(r, residual, delta, scale, gain, bias, out, eps, rows, width, TERMS, SPAN)


def arguments_of(
    residual: Tensor, delta: Tensor | None, norm: Norm | None, out: Tensor, scale: Tensor | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments of `add_norm_row` from `residual` to `rows`, and its constants."""
    gain, bias, eps = (norm.gain, norm.bias, norm.eps) if norm else (None, None, 0)
    terms = 0 if delta is None else delta.numel() // out.numel()
    arguments = residual, delta, scale, gain, bias, out, float(eps), len(out)
    return arguments, {"TERMS": terms, "SPAN": triton.next_power_of_2(out.shape[1])}


def add_norm(
    residual: Tensor,
    delta: Tensor | None,
    norm: Norm | None,
    out: Tensor,
    count: Tensor,
    scale: Tensor | None = None,
) -> None:
    arguments, constants = arguments_of(residual, delta, norm, out, scale)
    warps = min(max(constants["SPAN"] // 1024, 1), 16)
    launch(_add_norm, (len(out),), *arguments, count, out.shape[1], **constants, num_warps=warps)
