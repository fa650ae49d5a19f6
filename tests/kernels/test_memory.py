"""Addresses: beyond 32 bits, and the watch that the op suite keeps on them."""

import mmap

import pytest
import torch

from specfast.backends.state import PAGE, ForwardBatch, KVCache, write
from specfast.runtime.tree import committed_rows
from tests.backends.helpers import tree_rows
from tests.kernels.interpreter import interpreting, watching_memory

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from specfast.backends.triton.backend import TritonBackend  # noqa: E402


def test_a_pool_of_more_than_two_billion_numbers(device):
    """The same sequence in the first pages of a small pool, and in the last of a huge one."""
    backend, size = TritonBackend(torch.device(device), torch.float16, None), 64

    def attended(pages):
        shape = 2, 1, 2, pages, PAGE * size
        if device == "cpu":  # only the pages in use take memory
            memory = mmap.mmap(-1, 2 * torch.Size(shape).numel(), flags=mmap.MAP_PRIVATE)
            pool = torch.frombuffer(memory, dtype=torch.float16).view(shape)
        else:
            pool = torch.empty(shape, dtype=torch.float16, device=device)
        table = torch.arange(pages - 10, pages, dtype=torch.int32, device=device)[None]
        cache, batch, outs = KVCache(*pool, table, size), ForwardBatch(140, 1, backend.device), []
        generator, rope = torch.Generator().manual_seed(0), torch.ones(160, size, device=device)
        for rows in (
            committed_rows([0] * 140, 0, 140),
            tree_rows([0, 0], 140),
            committed_rows([0] * 143, 142, 143),
        ):
            batch.write(rows[:3], rows[3:])
            qkv = torch.randn(len(rows), 6 * size, generator=generator).to(device, torch.float16)
            outs.append(torch.empty(len(rows), 2 * size, dtype=torch.float16, device=device))
            backend.rope_store(qkv, rope, cache, 0, batch)
            if len(rows) < 140:
                backend.attend(qkv, cache, 0, batch, outs[-1])
            write(batch.chosen, [5, -1, 5])
            backend.commit(cache, batch)
        return torch.cat(outs[1:])

    assert torch.equal(attended(2**31 // (PAGE * size) // 2 + 100), attended(10))


@triton.jit
def _shift(x, READ: tl.constexpr, WRITE: tl.constexpr, BARRIER: tl.constexpr):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    values = tl.load(x + READ + at)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + WRITE + at, values)


@pytest.mark.parametrize(
    ("read", "write", "barrier", "fault"),
    [(0, 4, True, "between programs"), (0, 0, False, "no barrier"), (9, 0, True, "out of bounds")],
)
def test_the_watch_catches_what_the_interpreter_hides(read, write, barrier, fault):
    with interpreting(), watching_memory():
        _shift[(2,)](torch.zeros(16), 0, 0, True)
        with pytest.raises(Exception, match=fault):
            _shift[(2,)](torch.zeros(16), read, write, barrier)
