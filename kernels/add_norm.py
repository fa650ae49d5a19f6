"""residual += delta; out = its RMS norm times the gain. A program for each row."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.kernels.common import launch, narrow


@triton.jit
def _add_norm(
    residual: tl.tensor,  # [rows, width], as are delta and out
    delta: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    if tl.program_id(0) < tl.load(count):
        columns = tl.arange(0, SPAN)
        inside = columns < WIDTH
        at = tl.program_id(0) * WIDTH + columns
        x = tl.load(residual + at, inside, other=0)
        if delta is not None:
            x = narrow(x.to(tl.float32) + tl.load(delta + at, inside, other=0).to(tl.float32), x.dtype)
            tl.debug_barrier()
            tl.store(residual + at, x, inside)
        wide = x.to(tl.float32)
        normed = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
        tl.store(out + at, narrow(normed * tl.load(gain + columns, inside).to(tl.float32), x.dtype), inside)


def add_norm(
    residual: Tensor, delta: Tensor | None, gain: Tensor, eps: float, out: Tensor, count: Tensor
) -> None:
    span = triton.next_power_of_2(len(gain))
    launch(
        _add_norm,
        (len(out),),
        *(residual, delta, gain, out, count, float(eps)),
        WIDTH=len(gain),
        SPAN=span,
        num_warps=min(max(span // 512, 1), 16),
    )
