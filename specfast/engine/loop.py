"""Lets any number of threads submit requests to one stepper.

A caller that waits for tokens runs rounds for everybody, unless another is doing so. So a stream that
nobody reads holds nobody up: its chunks pile up until it ends. Only coroutines need a thread of the loop's.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from weakref import WeakSet

import torch

from specfast.engine.request import EngineRequest, Output
from specfast.engine.stepper import DeviceLost, Stepper
from specfast.errors import SpecfastError
from specfast.results import Chunk, Result
from specfast.utils.logging import log
from specfast.utils.machine import capacity_errors

# Python runs signal handlers only on the main thread, and a signal does not wake that thread if it comes
# just before a wait begins or goes to another thread. So a wait starts afresh after this many seconds.
SIGNAL_INTERVAL = 0.1
_CLOSED = "this engine is closed: make a new one"
_LOOPS: WeakSet["EngineLoop"] = WeakSet()
# A forked child keeps its parent's steppers alive here. Freeing what a GPU or other ranks hold would
# disturb the parent.
_INHERITED: list[Stepper] = []


def _after_fork() -> None:
    torch.set_num_threads(1)  # A child would wait for ever for the parent's OpenMP threads.
    for loop in _LOOPS:
        loop.after_fork()


@cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


class EngineLoop:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper: Stepper | None = stepper
        self.refusal: str | None = None  # Why the stepper cannot be used any more.
        # To save memory, a long list of prompts has at most this many requests at a time.
        self.window = 2 * stepper.target.batch.max_batch
        self._inbox: deque[tuple[EngineRequest, bool]] = deque()  # Requests to add (True) or to abort.
        self._reset_threads()
        _LOOPS.add(self)
        _watch_forks()

    def _reset_threads(self) -> None:
        self._changed = threading.Condition()
        self._owner: object = None  # Only the owner may use the stepper.
        self._urgent = 0  # The number of callers that wait to use the stepper for other work than a round.
        self._background = ThreadPoolExecutor(1, "specfast")  # Its thread starts on first use.
        self._unattended: set[EngineRequest] = set()  # The requests for which that thread runs rounds.

    @property
    def stepper(self) -> Stepper:
        if (stepper := self._stepper) is None:
            raise SpecfastError(self.refusal)
        return stepper

    def after_fork(self) -> None:
        """Replaces the lock and the thread in a forked child, and gives up a stepper that it cannot use."""
        busy = self._owner is not None
        self._reset_threads()
        if self._stepper:
            target = self._stepper.target
            if busy or target.decoder.group or target.backend.device.type != "cpu":
                _INHERITED.append(self._stepper)
                self._stepper = None
                state = "was in use by another thread" if busy else "runs on a GPU or on several ranks"
                self.refusal = (
                    f"this process was forked while the engine {state}: make the engine after the fork"
                )

    def submit(
        self, request: EngineRequest, deliver: Callable[[Output], None], arrival: float | None = None
    ) -> None:
        """Queues a request. `deliver` is called by whichever thread runs a round, and must not block."""
        request.deliver = deliver
        if stepper := self._stepper:
            request.output.arrival = stepper.clock.now() if arrival is None else arrival
        self._inbox.append((request, True))
        self._drain_inbox()

    def cancel(self, request: EngineRequest) -> None:
        self._unattended.discard(request)
        self._inbox.append((request, False))
        self._drain_inbox()

    def run_until(self, done: Callable[[], object]) -> None:
        """Runs rounds, or waits for another thread's, until `done` returns true."""
        while not done():
            with self._acquire(self._may_step, done) as acquired:
                if acquired:
                    self._step()

    def run_in_background(self, request: EngineRequest) -> None:
        """Has the loop's thread run rounds until a request ends. It is held until `cancel`."""
        self._unattended.add(request)
        self._background.submit(self.run_until, lambda: all(other.ended for other in self._unattended.copy()))

    def notify(self) -> None:
        """Makes a waiting `run_until` call its `done` again."""
        with self._changed:
            self._changed.notify_all()

    def stream(self, request: EngineRequest) -> Generator[Chunk, None, None]:
        outputs: deque[Output] = deque()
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

    def as_completed(
        self, makers: Iterable[Callable[[], EngineRequest]]
    ) -> Generator[tuple[int, Result | Exception], None, None]:
        """Makes each request shortly before its turn, and yields its index and outcome once it ends."""
        done: deque[tuple[int, Result | Exception]] = deque()
        unfinished: dict[int, EngineRequest] = {}
        arrival = self.stepper.clock.now()

        def keep(index: int, output: Output) -> None:
            if outcome := output if isinstance(output, Exception) else output.result:
                done.append((index, outcome))

        def next_outcome() -> tuple[int, Result | Exception]:
            self.run_until(lambda: done)
            index, outcome = done.popleft()
            request = unfinished.pop(index)
            try:
                if request.check_result and isinstance(outcome, Result):
                    request.check_result(outcome)
            except SpecfastError as error:
                return index, error
            return index, outcome

        try:
            for index, make in enumerate(makers):
                if len(unfinished) == self.window:
                    yield next_outcome()
                try:
                    unfinished[index] = make()
                except SpecfastError as error:
                    yield index, error
                else:
                    self.submit(unfinished[index], partial(keep, index), arrival)
            while unfinished:
                yield next_outcome()
        finally:
            for request in unfinished.values():
                self.cancel(request)

    def warm_up(self) -> None:
        with self._between_rounds(), capacity_errors(), self.stepper.queue.current():
            self.stepper.warm_up()

    def close(self) -> None:
        with self._between_rounds():
            self._shut(SpecfastError(_CLOSED))

    def _may_step(self) -> bool:
        """Says whether there is a round to run. A closed engine has one, which raises its refusal."""
        stepper = self._stepper
        return not self._urgent and bool(
            stepper is None or stepper.scheduler.running or stepper.scheduler.waiting
        )

    def _step(self) -> None:
        try:
            self.stepper.step()
        except DeviceLost as error:
            log.error("%s", error)
            self._shut(error)

    def _shut(self, error: SpecfastError) -> None:
        if self._stepper:
            self._stepper.fail_all(error)
            self.refusal = str(error)
            self._stepper = None

    @contextmanager
    def _between_rounds(self) -> Iterator[None]:
        """Owns the stepper as soon as the running round has ended, ahead of the next one."""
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
        """Gives True once it owns the stepper and `ready` holds, or False once `needless` holds."""
        thread = threading.current_thread()
        if self._owner is thread:
            raise SpecfastError("a drafter cannot use the engine that it drafts for: give it another")
        try:
            with self._changed:
                while not (needless() or (self._owner is None and ready())):
                    self._changed.wait(SIGNAL_INTERVAL)
                if not needless():
                    self._owner = thread
            yield self._owner is thread
        finally:
            if self._owner is thread:
                self._owner = None
                self._drain_inbox()

    def _drain_inbox(self) -> None:
        """Passes the inbox on to the stepper, unless that has an owner, who will do so on leaving.

        It never waits for the owner, because the garbage collector can end a stream in the middle of
        a round, even on the owner's thread.
        """
        with self._changed:
            if self._owner is not None:
                return
            try:
                self._owner = self
                while self._inbox:
                    request, add = self._inbox.popleft()
                    if self._stepper and add:
                        self._stepper.add_request(request)
                    elif self._stepper:
                        self._stepper.abort(request)
                    elif add:
                        request.deliver(SpecfastError(self.refusal))
            finally:
                self._owner = None
                self._changed.notify_all()
