"""Brings a matmul's inputs into the order of its weight's columns."""

import triton
import triton.language as tl
from torch import Tensor

from specfast.kernels.common import Scratch, begin, launch


@triton.jit(do_not_specialize_on_alignment=["count"])
def _reorder(
    x: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    r = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if r < tl.load(count):
        source = tl.load(order + at, at < columns, other=-1)
        tl.store(out + r * columns + at, tl.load(x + r * width + source, source >= 0, other=0), at < columns)


def reordered(scratch: Scratch, x: Tensor, order: Tensor, count: Tensor, most_rows: int) -> Tensor:
    """Returns the inputs in a weight's order of columns. A gather in the matmul could not be prefetched."""
    room = scratch.get("reordered", most_rows * triton.next_power_of_2(len(order)), dtype=x.dtype)
    out = room[: len(x) * len(order)].view(len(x), -1)
    launch(
        _reorder,
        (len(x), triton.cdiv(len(order), 1024)),
        x,
        out,
        order,
        count,
        x.shape[1],
        len(order),
        BLOCK=1024,
    )
    return out
