"""Convolves the rows of a block with taps that depend on each row."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.kernels.common import begin, launch, narrow

_BLOCK = 1024  # A program has this many channels of one row.


@triton.jit(do_not_specialize_on_alignment=["count"])
def _convolve(
    x: tl.tensor,  # [rows, WIDTH], as is out
    static: tl.tensor,  # [2, TAPS, WIDTH]
    dynamic: tl.tensor,  # [rows, 2, TAPS, GROUPS]
    previous: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    SIDE: tl.constexpr,
    TAPS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0).to(tl.int64)
    if r < tl.load(count):
        channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        total = tl.full([BLOCK], 0, tl.float32)
        source = r
        inside = channels < WIDTH
        for tap in tl.static_range(SIDE * TAPS, (SIDE + 1) * TAPS):
            if source >= 0:
                dynamic_tap = tl.load(
                    dynamic + (r * 2 * TAPS + tap) * GROUPS + channels // (WIDTH // GROUPS), inside
                )
                weight = tl.load(static + tap * WIDTH + channels, inside) + dynamic_tap.to(tl.float32)
                total += weight * tl.load(x + source * WIDTH + channels, inside).to(tl.float32)
                source = tl.load(previous + source)
        tl.store(out + r * WIDTH + channels, narrow(total, out.dtype.element_ty), inside)


def convolve(
    x: Tensor, static: Tensor, dynamic: Tensor, side: int, previous: Tensor, out: Tensor, count: Tensor
) -> None:
    _, taps, width = static.shape
    launch(
        _convolve,
        (len(out), triton.cdiv(width, _BLOCK)),
        *(x, static, dynamic, previous, out, count),
        SIDE=side,
        TAPS=taps,
        GROUPS=dynamic.shape[1] // (2 * taps),
        WIDTH=width,
        BLOCK=_BLOCK,
    )
