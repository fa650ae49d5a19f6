"""Adds a sublayer's output to the residual, and takes the norm of the sum. Each row has a program."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import Norm
from specfast.kernels.common import begin, launch, narrow


@triton.jit(do_not_specialize_on_alignment=["count"])
def _add_norm(
    residual: tl.tensor,  # [rows, WIDTH], as is out
    delta: tl.tensor,  # [TERMS, rows, WIDTH]
    scale: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    begin()
    if tl.program_id(0) < tl.load(count):
        columns = tl.arange(0, SPAN)
        inside = columns < WIDTH
        at = tl.program_id(0) * WIDTH + columns
        x = tl.load(residual + at, inside, other=0)
        y = x.to(tl.float32)
        if delta is not None:
            for term in tl.static_range(TERMS):
                y += tl.load(delta + term * tl.num_programs(0) * WIDTH + at, inside, other=0).to(tl.float32)
        if scale is not None:
            y *= tl.load(scale)
        if delta is not None or scale is not None:
            x = narrow(y, x.dtype)
            tl.debug_barrier()
            tl.store(residual + at, x, inside)
            y = x.to(tl.float32)
        if bias is not None:
            y = tl.where(inside, y - tl.sum(y) / WIDTH, 0)
        if gain is not None:
            y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * tl.load(gain + columns, inside)
        if bias is not None:
            y += tl.load(bias + columns, inside)
        tl.debug_barrier()  # out may be the residual
        tl.store(out + at, narrow(y, x.dtype), inside)


def add_norm(
    residual: Tensor,
    delta: Tensor | None,
    norm: Norm | None,
    out: Tensor,
    count: Tensor,
    scale: Tensor | None = None,
) -> None:
    gain, bias, eps = (norm.gain, norm.bias, norm.eps) if norm else (None, None, 0)
    span = triton.next_power_of_2(out.shape[1])
    launch(
        _add_norm,
        (len(out),),
        *(residual, delta, scale, gain, bias, out, count, float(eps)),
        TERMS=0 if delta is None else delta.numel() // out.numel(),
        WIDTH=out.shape[1],
        SPAN=span,
        num_warps=min(max(span // 512, 1), 16),
    )
