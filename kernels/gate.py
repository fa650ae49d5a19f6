"""Multiplies attention's results by the sigmoid of their gates."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.kernels.common import begin, launch, narrow

_BLOCK = 1024


@triton.jit(do_not_specialize_on_alignment=["count"])
def _gate(x: tl.tensor, gates: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    begin()
    if tl.program_id(0) < tl.load(count):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        at = tl.program_id(0) * WIDTH + columns
        inside = columns < WIDTH
        y = tl.load(x + at, inside).to(tl.float32) / (1 + tl.exp(-tl.load(gates + at, inside).to(tl.float32)))
        tl.debug_barrier()
        tl.store(x + at, narrow(y, x.dtype.element_ty), inside)


def gate(x: Tensor, gates: Tensor, count: Tensor) -> None:
    launch(_gate, (len(x), triton.cdiv(x.shape[1], _BLOCK)), x, gates, count, WIDTH=x.shape[1], BLOCK=_BLOCK)
