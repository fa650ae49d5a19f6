"""Lets any number of threads submit requests to one scheduler.

The loop has no thread of its own. A caller that waits for tokens runs rounds for everybody, unless
another is doing so. So a stream that nobody reads holds nobody up: its chunks pile up until it ends.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from weakref import WeakSet

import torch

from specfast.engine.request import Request, Stopwatch
from specfast.engine.scheduler import DeviceLost, Scheduler
from specfast.engine.sequence import Deliver
from specfast.errors import SpecfastError
from specfast.results import Chunk, Result
from specfast.utils.logging import log
from specfast.utils.machine import capacity_errors

# Python runs signal handlers only on the main thread, and a signal does not wake that thread if it comes
# just before a wait begins or goes to another thread. So a wait starts afresh after this many seconds.
SIGNAL_INTERVAL = 0.1
_CLOSED = "this engine is closed: make a new one"
_LOOPS: WeakSet["EngineLoop"] = WeakSet()


def _after_fork() -> None:
    torch.set_num_threads(1)  # A child would wait for ever for the parent's OpenMP threads.
    for loop in _LOOPS:
        loop.after_fork()


@cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


class EngineLoop:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler: Scheduler | None = scheduler
        self._clock = Stopwatch()
        self._changed = threading.Condition()
        self._owner: object = None  # Only the owner may use the scheduler.
        self._urgent = 0  # This many callers wait for the scheduler to do something other than a round.
        self._inbox: deque[tuple[Request, Deliver | None]] = deque()  # With None, a request is cancelled.
        self.refusal: str | None = None  # This says why the scheduler cannot be used any more.
        _LOOPS.add(self)
        _watch_forks()

    @property
    def scheduler(self) -> Scheduler:
        if (scheduler := self._scheduler) is None:
            raise SpecfastError(self.refusal)
        return scheduler

    def after_fork(self) -> None:
        """Replaces the lock in a forked child, and gives up a scheduler that the child cannot use."""
        busy, self._owner, self._urgent, self._changed = self._owner, None, 0, threading.Condition()
        if self._scheduler:
            decoder = self._scheduler.target.decoder
            if busy or decoder.group or decoder.backend.device.type != "cpu":
                # It is kept alive, since freeing what a GPU or other ranks hold would disturb the parent.
                self._parents, self._scheduler = self._scheduler, None
                state = "was in use by another thread" if busy else "runs on a GPU or on several ranks"
                self.refusal = (
                    f"this process was forked while the engine {state}: make the engine after the fork"
                )

    def submit(self, request: Request, deliver: Deliver, arrival: float | None = None) -> None:
        """Queues a request. `deliver` is called by whichever thread runs a round, and must not block."""
        request.start(self._clock, self._clock.now() if arrival is None else arrival)
        self._inbox.append((request, deliver))
        self._drain_inbox()

    def cancel(self, request: Request) -> None:
        self._inbox.append((request, None))
        self._drain_inbox()

    def run_until(self, done: Callable[[], object]) -> None:
        """Runs rounds, or waits for another thread's, until `done` returns true."""

        def ready() -> bool:
            scheduler = self._scheduler
            return not self._urgent and bool(scheduler is None or scheduler.running or scheduler.waiting)

        while not done():
            with self._acquire(ready, done) as acquired:
                if acquired:
                    self._step()

    def _step(self) -> None:
        scheduler = self.scheduler
        try:
            with self._clock.running(), scheduler.queue.current():
                scheduler.step()
        except DeviceLost as error:
            log.error("%s", error)
            self._shut(error)

    def _shut(self, error: SpecfastError) -> None:
        if self._scheduler:
            self._scheduler.fail_all(error)
            self._scheduler, self.refusal = None, str(error)

    def notify(self) -> None:
        """Makes a waiting `run_until` call its `done` again."""
        with self._changed:
            self._changed.notify_all()

    def as_completed(
        self, makers: Iterable[Callable[[], Request]]
    ) -> Generator[tuple[int, Result | Exception], None, None]:
        """Yields each request's index and outcome. It makes each shortly before its turn, to save memory."""
        done: deque[tuple[int, Result | Exception]] = deque()
        unfinished: dict[int, Request] = {}
        arrival, ahead = self._clock.now(), 2 * self.scheduler.target.decoder.batch.max_batch

        def keep(index: int, output: Chunk | Exception) -> None:
            if outcome := output if isinstance(output, Exception) else output.result:
                done.append((index, outcome))

        def until_fewer_than(most: int) -> Iterator[tuple[int, Result | Exception]]:
            while len(unfinished) >= most:
                self.run_until(lambda: done)
                index, outcome = done.popleft()
                request = unfinished.pop(index)
                try:
                    if request.check_result and isinstance(outcome, Result):
                        request.check_result(outcome)
                except SpecfastError as error:
                    outcome = error
                yield index, outcome

        try:
            for index, make in enumerate(makers):
                yield from until_fewer_than(ahead)
                try:
                    unfinished[index] = make()
                except SpecfastError as error:
                    yield index, error
                else:
                    self.submit(unfinished[index], partial(keep, index), arrival)
            yield from until_fewer_than(1)
        finally:
            for request in list(unfinished.values()):
                self.cancel(request)

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        outputs: deque[Chunk | Exception] = deque()
        try:
            self.submit(request, outputs.append)
            while True:
                self.run_until(lambda: outputs)
                if isinstance(output := outputs.popleft(), Exception):
                    raise output
                if output.result and request.check_result:
                    request.check_result(output.result)
                yield output
                if output.result:
                    return
        finally:
            self.cancel(request)

    def warm_up(self) -> None:
        with self._between_rounds(), capacity_errors(), self.scheduler.queue.current():
            self.scheduler.warm_up()

    def close(self) -> None:
        with self._between_rounds():
            self._shut(SpecfastError(_CLOSED))

    @contextmanager
    def _between_rounds(self) -> Iterator[None]:
        """Owns the scheduler as soon as the running round has ended, ahead of the next one."""
        with self._changed:
            self._urgent += 1
        try:
            with self._acquire(lambda: True, lambda: False):
                yield
        finally:
            with self._changed:
                self._urgent -= 1
                self._changed.notify_all()

    @contextmanager
    def _acquire(self, ready: Callable[[], bool], needless: Callable[[], object]) -> Iterator[bool]:
        """Gives True once it owns the scheduler and `ready` holds, or False once `needless` holds."""
        token = threading.current_thread()
        if self._owner is token:
            raise SpecfastError("a drafter cannot use the engine that it drafts for: give it another")
        try:
            with self._changed:
                while not (needless() or (self._owner is None and ready())):
                    self._changed.wait(SIGNAL_INTERVAL)
                if not needless():
                    self._owner = token
            yield self._owner is token
        finally:
            if self._owner is token:
                self._owner = None
                self._drain_inbox()

    def _drain_inbox(self) -> None:
        """Passes the inbox on to the scheduler, unless that has an owner, who will do so on leaving.

        It never waits for the owner, because the garbage collector can end a stream in the middle of
        a round, even on the owner's thread.
        """
        with self._changed:
            if self._owner is not None:
                return
            try:
                self._owner = self
                while self._inbox:
                    request, deliver = self._inbox.popleft()
                    if self._scheduler:
                        self._scheduler.add(request, deliver) if deliver else self._scheduler.remove(request)
                    elif deliver:
                        deliver(SpecfastError(self.refusal))
            finally:
                self._owner = None
                self._changed.notify_all()
