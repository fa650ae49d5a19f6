"""Lets any number of threads feed one batch.

It has no thread of its own. A caller that waits for tokens runs rounds for everybody, unless another
is doing so. So a stream that nobody reads holds nobody up: its chunks pile up until it has ended.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial

from specfast.batch import Batch
from specfast.errors import SpecfastError
from specfast.loading import Drafting
from specfast.request import Request, Stopwatch
from specfast.results import Chunk, Result
from specfast.sequence import Deliver
from specfast.target import Target

_CLOSED = "this engine is closed: make a new one"


class Scheduler:
    def __init__(self, target: Target, draft: Drafting | None) -> None:
        self._batch: Batch | None = Batch(target, draft)
        self._clock = Stopwatch()
        self._changed = threading.Condition()
        self._owner: object = None  # of the turn: the right to touch the batch
        self._urgent = 0  # callers that wait for the turn for something other than a round
        self._mail: deque[tuple[Request, Deliver | None]] = deque()  # arrivals, and with None departures

    @property
    def batch(self) -> Batch:
        if (batch := self._batch) is None:
            raise SpecfastError(_CLOSED)
        return batch

    @property
    def models(self) -> tuple[Target, Drafting | None]:
        return self.batch.target, self.batch.model

    def submit(self, request: Request, deliver: Deliver) -> None:
        """`deliver` is called by whichever thread drives, and must not block."""
        request.start(self._clock)
        self._mail.append((request, deliver))
        self._tidy()

    def cancel(self, request: Request) -> None:
        self._mail.append((request, None))
        self._tidy()

    def drive(self, done: Callable[[], object]) -> None:
        """Runs rounds, or waits for another thread's, until `done` says so. See also `notify`."""

        def ready() -> bool:
            batch = self._batch
            return not self._urgent and bool(batch is None or batch.running or batch.waiting)

        while not done():
            with self._turn(ready, done) as taken:
                if taken:
                    with self._clock.running():
                        self.batch.round()

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def generate(self, requests: list[Request]) -> list[Result]:
        results: dict[Request, Result] = {}
        errors: list[Exception] = []

        def keep(request: Request, news: Chunk | Exception) -> None:
            if isinstance(news, Exception):
                errors.append(news)
            elif news.result:
                results[request] = news.result

        try:
            for request in requests:
                self.submit(request, partial(keep, request))
            self.drive(lambda: errors or len(results) == len(requests))
        finally:
            for request in set(requests) - results.keys():
                self.cancel(request)
        if errors:
            raise errors[0]
        return [results[request] for request in requests]

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        inbox: deque[Chunk | Exception] = deque()
        try:
            self.submit(request, inbox.append)
            while True:
                self.drive(lambda: inbox)
                if isinstance(news := inbox.popleft(), Exception):
                    raise news
                yield news
                if news.result:
                    return
        finally:
            self.cancel(request)

    def score(self, tokens: list[int]) -> list[float]:
        with self._next_turn():
            return self.batch.score(tokens)

    def warm_up(self) -> None:
        with self._next_turn():
            for model in filter(None, self.models):
                model.warm_up()

    def close(self) -> None:
        with self._next_turn():
            if self._batch:
                self._batch.fail_all(SpecfastError(_CLOSED))
            self._batch = None

    @contextmanager
    def _next_turn(self) -> Iterator[None]:
        with self._changed:
            self._urgent += 1
        try:
            with self._turn(lambda: True, lambda: False):
                yield
        finally:
            with self._changed:
                self._urgent -= 1
                self._changed.notify_all()

    @contextmanager
    def _turn(self, ready: Callable[[], bool], needless: Callable[[], object]) -> Iterator[bool]:
        """Waits until the turn is free and `ready`, or until it is `needless`. Gives whether it was taken."""
        token = object()
        try:
            with self._changed:
                self._changed.wait_for(lambda: needless() or (self._owner is None and ready()))
                if not needless():
                    self._owner = token
            yield self._owner is token
        finally:
            if self._owner is token:
                self._owner = None
                self._tidy()

    def _tidy(self) -> None:
        """Takes the mail in, if the turn is free. It never waits for the turn: the garbage collector can
        end a stream in the middle of a round, even on the same thread. The owner does this on leaving."""
        with self._changed:
            if self._owner is not None:
                return
            try:
                self._owner = self
                while self._mail:
                    request, deliver = self._mail.popleft()
                    if self._batch:
                        self._batch.add(request, deliver) if deliver else self._batch.drop(request)
                    elif deliver:
                        deliver(SpecfastError(_CLOSED))
            finally:
                self._owner = None
                self._changed.notify_all()
