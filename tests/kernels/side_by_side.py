"""Compiles a few kernels for Hopper as an engine's start does, with Triton's real compiler.

It is a program, `python -m tests.kernels.side_by_side`, since the tests' own Triton only interprets.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import pytest
import torch
import triton

from specfast.backends.triton.compiler import compiling
from tests.kernels.fake_gpu import Backend, Driver


def norms(widths, backend):
    for width in 2 * widths:
        x = torch.empty(4, width, dtype=backend.dtype, device=backend.device)
        backend.add_norm(x, x, None, x, torch.empty(1, dtype=torch.int64, device=backend.device))


def main():
    triton.runtime.driver.set_active(driver := Driver())
    compile = triton.compiler.compile
    compiled = []
    before_each = None

    def watched(source, **options):
        before_each()
        compiled.append(compile(source, **options))
        return compiled[-1]

    with patch("triton.compiler.compile", watched):
        before_each = partial(int, "no kernel")
        with pytest.raises(ValueError, match="no kernel"), compiling(Backend(), partial(norms, [64, 128]), 2):
            pass

        # The block fails while the only thread is at its first kernel, so the others are never compiled.
        begun = threading.Event()

        def wait_for_the_failure():
            begun.set()
            assert closed.wait(60)

        before_each = wait_for_the_failure
        closed = threading.Event()
        shutdown = ThreadPoolExecutor.shutdown
        with (
            patch.object(ThreadPoolExecutor, "shutdown", lambda pool: (closed.set(), shutdown(pool))),
            pytest.raises(KeyboardInterrupt),
            compiling(Backend(), partial(norms, [32, 64, 128]), 1),
        ):
            assert begun.wait(60)
            raise KeyboardInterrupt
        assert len(compiled) == 1

        # Two kernels and the block can only meet if all three run at once.
        before_each = partial(threading.Barrier(3).wait, 60)
        with compiling(Backend(), partial(norms, [32, 64, 128]), 2):
            before_each()
    assert len(compiled) == 3 and len(driver.launchers) == 1
    assert all("sm_90" in kernel.asm["ptx"] and kernel.asm["cubin"] for kernel in compiled)


if __name__ == "__main__":
    main()
