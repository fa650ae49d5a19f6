"""Applies an RMS norm in place to groups of a matrix's columns. Each group of a row has a program."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.backends.base import Norm
from specfast.kernels.common import begin, launch, narrow


@triton.jit(do_not_specialize_on_alignment=["count"])
def _norm_columns(
    x: tl.tensor,  # [rows, STRIDE]
    gain: tl.tensor,  # [groups, WIDTH]
    count: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    begin()
    if tl.program_id(0) < tl.load(count):
        inside = tl.arange(0, SPAN) < WIDTH
        columns = tl.program_id(1) * WIDTH + tl.arange(0, SPAN)
        at = x + tl.program_id(0) * STRIDE + FIRST + columns
        stored = tl.load(at, inside, other=0)
        y = stored.to(tl.float32)
        y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * tl.load(gain + columns, inside)
        tl.debug_barrier()  # Every thread must have read before any writes.
        tl.store(at, narrow(y, stored.dtype), inside)


def norm_columns(x: Tensor, first: int, norm: Norm, count: Tensor) -> None:
    width = norm.gain.shape[-1]
    span = triton.next_power_of_2(width)
    launch(
        _norm_columns,
        (len(x), norm.gain.numel() // width),
        *(x, norm.gain, count, float(norm.eps)),
        STRIDE=x.shape[1],
        FIRST=first,
        WIDTH=width,
        SPAN=span,
        num_warps=min(max(span // 512, 1), 16),
    )
