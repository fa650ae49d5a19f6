"""How an engine's calls run on several ranks.

Only rank 0 does a call's work: it schedules, drafts and samples, so every choice that depends on
timing or chance is made once. The other ranks run their share of each pass that it announces, until
it sends the outcome.
"""

import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from typing import Any

from specfast.cache import PagePool
from specfast.errors import SettingError, SpecfastError
from specfast.models.decoder import Decoder
from specfast.parallel.group import Group, Value, attempt
from specfast.results import Chunk
from specfast.runner import Passes, pass_inputs
from specfast.target import verification

Stream = Generator[Chunk, None, None]


class Follower:
    """The target on a rank other than 0."""

    def __init__(self, decoder: Decoder, pool: PagePool) -> None:
        self.decoder, self._inputs = decoder, pass_inputs(decoder, pool)
        self._passes = Passes(decoder.backend, verification(decoder, pool, None))

    def follow(self, group: Group) -> None:
        while bucket := group.announce(self._inputs):
            self._passes.run(bucket)


class Alone:
    def call(self, work: Callable[[], Value]) -> Value:
        return work()

    def stream(self, start: Callable[[], Stream]) -> Stream:
        return start()

    def close(self) -> None:
        """Nothing is held."""


class Together:
    def __init__(self, group: Group, follower: Follower | None) -> None:
        self._group, self._follower, self._thread = group, follower, threading.current_thread()
        with group.in_step():
            group.values(None)  # or the first request would be timed with another rank's loading

    def call(self, work: Callable[[], Value]) -> Value:
        if threading.current_thread() is not self._thread:  # or the ranks could take calls in other orders
            raise SettingError("with tensor_parallel, only the thread that made an engine may use it")
        group, outcome = self._group, None
        with group.in_step():
            if self._follower:
                self._follower.follow(group)
            else:
                outcome = attempt(work)
                group.announce([])
            shared: Any = group.value(outcome)
        if isinstance(shared, SpecfastError):
            raise outcome if isinstance(outcome, SpecfastError) else shared
        result: Value = shared
        return result

    def stream(self, start: Callable[[], Stream]) -> Stream:
        own: list[Stream] = []  # on rank 0
        self.call(lambda: own.append(start()))

        def chunks() -> Stream:
            with ExitStack() as stack:
                for stream in own:
                    stack.enter_context(closing(stream))
                while not (chunk := self.call(lambda: next(own[0]))).result:
                    yield chunk
            yield chunk

        return chunks()

    def close(self) -> None:
        self._group.close()
        self._follower = None
