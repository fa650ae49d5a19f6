"""Multiplies a matrix in place by some columns of another."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.kernels.common import begin, launch, narrow

_BLOCK = 1024


@triton.jit(do_not_specialize_on_alignment=["count"])
def _multiply(
    x: tl.tensor,  # [rows, width]
    other: tl.tensor,  # [rows, stride]
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0)
    if r < tl.load(count):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        inside = columns < width
        y = tl.load(x + r * width + columns, inside).to(tl.float32)
        y *= tl.load(other + r * stride + first + columns, inside).to(tl.float32)
        tl.debug_barrier()  # Every thread must have read before any writes.
        tl.store(x + r * width + columns, narrow(y, x.dtype.element_ty), inside)


def multiply(x: Tensor, other: Tensor, first: int, count: Tensor) -> None:
    (rows, width) = x.shape
    grid = rows, triton.cdiv(width, _BLOCK)
    launch(_multiply, grid, x, other, count, width, other.shape[1], first, BLOCK=_BLOCK)
