"""Runs work on a user's schema or grammar in another process, within limits of time and memory.

A few lines of either can make a compiler or a validator overflow its stack, or run for hours without
releasing the GIL. Here that ends only the worker. Workers do not import PyTorch, and are used again.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar, cast

from specfast.errors import SpecfastError

Value = TypeVar("Value")

_MEMORY = 1 << 30
_STACK = 2 << 20  # A thread usually has 8 MiB, so what fits in a worker also fits in the engine.
_MOST_IDLE = 2


class OverLimit(Exception):
    """The work has ended its worker. The message says which limit it passed."""


class _Worker:
    def __init__(self) -> None:
        path = [os.fspath(folder) for folder in sys.path]
        program = f"import sys; sys.path[:] = {path!a}; from {__name__} import main; main()"
        self._process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the engine's process, which may want to go on.
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, seconds: float, function: Callable[..., object], arguments: tuple[object, ...]) -> object:
        """Returns the function's value, or the exception that it raised."""
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((seconds, function, arguments), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError) as error:
            status = self._process.wait()
            if status == -signal.SIGPROF:
                raise OverLimit(f"it takes more than {seconds:g} s") from error
            if status in (-signal.SIGSEGV, -signal.SIGBUS):
                raise OverLimit("it is nested too deeply") from error
            if status == -signal.SIGABRT:  # This is how Rust ends when it is out of memory or of stack.
                raise OverLimit("it is nested too deeply, or needs more than 1 GiB") from error
            raise SpecfastError(
                f"the process that compiles grammars ended with the status {status}"
            ) from error

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError, ValueError):
            self._process.communicate()


_idle = defaultdict[int, list[_Worker]](list)  # By process id, since a forked child needs its own workers.


def run(seconds: float, function: Callable[..., Value], *arguments: object) -> Value:
    """Calls a module's function in a worker, which may take so many seconds of processor time."""
    worker = _take_worker()
    try:
        outcome = worker.call(seconds, function, arguments)
    except BaseException:
        worker.close()
        raise
    if len(idle := _idle[os.getpid()]) < _MOST_IDLE:
        idle.append(worker)
    else:
        worker.close()
    if isinstance(outcome, Exception):
        raise outcome
    return cast(Value, outcome)


def _take_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while True:
            if (worker := _idle[os.getpid()].pop()).alive:
                return worker
            worker.close()
    return _Worker()


@atexit.register
def _close_idle_workers() -> None:
    for worker in _idle.pop(os.getpid(), []):
        worker.close()


def _serve() -> None:
    """Answers calls until the engine's process closes the pipe."""
    while True:
        try:
            seconds, function, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process, even in native code.
        try:
            outcome = function(*arguments)
        except MemoryError:
            os.abort()
        except Exception as error:
            outcome = error
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(outcome, sys.stdout.buffer)
        sys.stdout.buffer.flush()


def main() -> None:
    """Is the program of a worker."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # The limit may be lower already, and macOS has none.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    threading.stack_size(_STACK)
    threading.Thread(target=_serve).start()
