"""What all kernels share: the layout of the batch, page look-up, rounding, and the launch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from specfast.backends import state
from specfast.kernels import tiles

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))

PAGE = tl.constexpr(state.PAGE)
NODES = tl.constexpr(state.NODES)
OFF_PATH = tl.constexpr(state.OFF_PATH)
INVALID = tl.constexpr(state.INVALID)
FIELDS = tl.constexpr(len(state.Row._fields))
TOKEN, REQ_INDEX, POSITION, BASE, NODE, ANCESTORS, NOISE_POSITION = map(tl.constexpr, range(FIELDS.value))

# Under `only_compiling`, this describes the launches so far.
_COMPILED = ContextVar[set[tuple[Any, ...]] | None]("compiled", default=None)


class Scratch:
    """Holds the buffers that ops need only while they run. Each is made once, so all graphs share it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.buffers = dict[tuple[object, ...], Tensor]()

    def get(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns a buffer that may hold anything. Ask for the largest bucket's shape, whatever the rows."""
        if (key := (name, *shape)) not in self.buffers:
            with torch.inference_mode(False):
                self.buffers[key] = torch.empty(*shape, dtype=dtype, device=self._device)
        return self.buffers[key]

    def counters(self, count: int) -> Tensor:
        """Returns counters that are 0, and that a kernel must leave so."""
        new = ("counters", count) not in self.buffers
        found = self.get("counters", count, dtype=torch.int32)
        return found.zero_() if new else found


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Runs a kernel on the device of its first argument, which need not be the current one."""
    if not all(each.is_contiguous() for each in arguments if isinstance(each, Tensor)):
        raise ValueError(f"{kernel.__name__} takes contiguous tensors")
    if tiles.DEPENDENT_LAUNCH and architecture(arguments[0].device) >= 90:
        constants["launch_pdl"] = True
    # Left to fuse multiplies and adds, the compiler could round two rows of one tile differently.
    constants["enable_fp_fusion"] = False
    if (compiled := _COMPILED.get()) is None:
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, **constants)
        return
    # Triton 3.6 takes 0.3 ms to find that it is already compiling a kernel, and most launches are repeats.
    kinds = [(each.dtype, each.data_ptr() % 16) if isinstance(each, Tensor) else each for each in arguments]
    if (key := (kernel.fn, *kinds, *constants.items())) not in compiled:
        compiled.add(key)
        kernel.warmup(*arguments, grid=grid, **constants)


@contextmanager
def only_compiling() -> Iterator[None]:
    """Makes this thread's launches compile their kernels for the current GPU, and run nothing.

    Their tensors may then lie on the meta device.
    """
    for query in (architecture, shared_memory):
        query.cache_clear()  # The meta device may have stood for another GPU before.
    token = _COMPILED.set(set())
    try:
        yield
    finally:
        _COMPILED.reset(token)


@cache
def architecture(device: torch.device) -> int:
    """Returns the compute capability as one number, such as 90 for Hopper."""
    if INTERPRETED:
        return 90
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        target = triton.runtime.driver.active.get_current_target()
    return int(target.arch) if target.backend == "cuda" else 0


@cache  # The driver takes up to a millisecond to answer.
def shared_memory(device: torch.device) -> int:
    """Returns the bytes of shared memory that one program may have."""
    if INTERPRETED:
        return 227 << 10  # an H100's
    driver = triton.runtime.driver.active
    index = device.index if device.type == "cuda" else driver.get_current_device()
    return int(driver.utils.get_device_properties(index)["max_shared_mem"])


@triton.jit
def begin() -> None:
    """Starts every kernel. Under dependent launch it waits for the one before, and admits the next."""
    if not INTERPRETED:  # noqa: SIM102 - The interpreter has no target to ask about.
        if target_info.cuda_capability_geq(9, 0):
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def slots_of(table: tl.tensor, entries: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns the slots of a request's cache entries within one head, given its block table."""
    return tl.load(table + entries // PAGE, mask, other=0).to(tl.int64) * PAGE + entries % PAGE


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's own conversion cuts the bits off
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), -1)
        y = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        y = x.to(dtype)
    return y


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Returns total + a b, summed in float32."""
    if INTERPRETED:  # it would multiply the bits of bfloat16 as integers
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")  # float32 operands are not to be cut to tf32
