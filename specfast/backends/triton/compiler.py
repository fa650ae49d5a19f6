"""Compiles an engine's kernels side by side, before it has any weights.

The engine is first built on PyTorch's meta device, where a tensor has a shape and no storage, and runs each
of its passes once. There a launch only hands its kernel to a pool of threads. Triton keeps a kernel by the
types, alignments and constants of its arguments, so the real engine finds all of its own compiled.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import triton
from triton.runtime.jit import JITCallable

from specfast.backends.base import Backend
from specfast.backends.triton.backend import TritonBackend
from specfast.kernels import weights
from specfast.kernels.common import only_compiling
from specfast.utils.logging import log
from specfast.utils.progress import with_progress

_META = torch.device("meta")


class DryBackend(TritonBackend):
    """Reads no matrix, allocates nothing and runs nothing. Its ops compile their kernels."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(_META, dtype, None)
        self.pack = partial(weights.pack, dtype=dtype, device=_META, fill=False)


class _CompilerPool:
    """Is the executor of Triton's `AsyncCompileMode`.

    Threads will do, since a compilation holds the GIL for about a sixth of its time.
    """

    def __init__(self, device_index: int, threads: int) -> None:
        # Triton asks each thread's current device which chip to compile for.
        self._threads = ThreadPoolExecutor(
            threads, "specfast compiler", initializer=torch.cuda.set_device, initargs=(device_index,)
        )
        self._closed = False
        self._signatures: set[tuple[Any, ...]] = set()
        self._lock = threading.Lock()
        self.futures: list[Future[Any]] = []

    def submit(self, compile_kernel: Callable[[], Any]) -> Future[Any]:
        self.futures.append(self._threads.submit(self._compile, compile_kernel))
        return self.futures[-1]

    def _compile(self, compile_kernel: Callable[[], Any]) -> Any:
        if self._closed:  # Triton would wait for ever for a future that the executor has cancelled.
            raise CancelledError
        kernel = compile_kernel()
        self._build_launcher(kernel)
        return kernel

    def _build_launcher(self, kernel: Any) -> None:
        """Puts a kernel's launcher into Triton's cache. Triton 3.6 runs a C compiler for each signature."""
        signature = tuple(kernel.src.signature.values())
        with self._lock:
            is_new = signature not in self._signatures
            self._signatures.add(signature)
        if is_new:
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)

    def close(self) -> None:
        """Waits for the compilations that have begun, and skips the others."""
        self._closed = True
        self._threads.shutdown()


@cache
def _parse_in_turn() -> None:
    """Lets one thread at a time parse a kernel. In Python 3.11.7, two `ast.parse` at once can fail.

    The lock stays, since another thread's engine may still be compiling when this one has started.
    """
    lock = threading.RLock()
    parse = JITCallable.parse

    def locked(function: Any) -> Any:
        with lock:
            return parse(function)

    JITCallable.parse = locked


@contextmanager
def compiling(
    backend: Backend, dry_run: Callable[[Backend], None], threads: int, quiet: bool = False
) -> Iterator[None]:
    """Compiles the kernels that `dry_run` launches while the block runs, and then waits for the rest.

    `dry_run` gets a back end that is like `backend`, but on the meta device. A real launch within the block,
    as in int4's calibration, waits for its own kernel.
    """
    index = backend.device.index if backend.device.type == "cuda" else -1  # PyTorch selects none for -1.
    _parse_in_turn()
    pool = _CompilerPool(index, threads)
    # `_wait` raises the errors. If Triton 3.6 did, its mode would stay on, and refuse the next engine.
    with triton.AsyncCompileMode(pool, ignore_errors=True):
        try:
            with torch.cuda.device(index), only_compiling():
                dry_run(DryBackend(backend.dtype))
            yield
            _wait(pool.futures, quiet)
        finally:
            pool.close()


def _wait(futures: list[Future[Any]], quiet: bool) -> None:
    """Waits for all kernels, with a bar on a terminal. Those that Triton had cached are long done."""
    finished = iter(as_completed(futures))
    if not quiet and (left := sum(not future.done() for future in futures)):
        log.info(
            "compiling %d more of %d GPU kernels, which Triton keeps for later starts", left, len(futures)
        )
        if sys.stderr and sys.stderr.isatty():
            finished = iter(with_progress(finished, len(futures), "compiling", transient=True))
    for future in finished:
        future.result()
