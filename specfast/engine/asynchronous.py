"""The bridge from the threads that run rounds to asyncio. `astream`, `agenerate` and the server use it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from specfast.engine.loop import EngineLoop
from specfast.engine.request import EngineRequest, Output
from specfast.results import Chunk


class AsyncBridge:
    """Carries the outputs of one reader's requests to its event loop. Some other thread must run the rounds.

    Args:
        run_blocking: Runs a function on its argument, off the event loop. It is used to validate results.
        on_output: Is called on the event loop as each output arrives, whether or not it is being read, with
            its request and the monotonic time of its round.
    """

    def __init__(
        self,
        loop: EngineLoop,
        run_blocking: Callable[..., Awaitable[object]] = asyncio.to_thread,
        on_output: Callable[[EngineRequest, Output, float], None] | None = None,
    ) -> None:
        self._loop = loop
        self._run_blocking = run_blocking
        self._on_output = on_output
        self._inbox: asyncio.Queue[tuple[int, Output]] = asyncio.Queue()

    def submit(self, requests: Sequence[EngineRequest]) -> None:
        events = asyncio.get_running_loop()

        def arrive(index: int, output: Output, now: float) -> None:
            if self._on_output:
                self._on_output(requests[index], output, now)
            self._inbox.put_nowait((index, output))

        def deliver(index: int, output: Output) -> None:
            with suppress(RuntimeError):  # It is raised once the event loop has closed.
                events.call_soon_threadsafe(arrive, index, output, time.monotonic())

        for index, request in enumerate(requests):
            self._loop.submit(request, partial(deliver, index))

    async def chunks(self, requests: Sequence[EngineRequest]) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Yields the chunks of the requests that were last submitted, each with its request's index."""
        unfinished = len(requests)
        while unfinished:
            index, output = await self._inbox.get()
            if isinstance(output, Exception):
                raise output
            if output.result:
                unfinished -= 1
                if check := requests[index].check_result:
                    await self._run_blocking(check, output.result)
            yield index, output

    def fail(self, error: Exception) -> None:
        """Makes `chunks` raise this, once it has given the chunks that have arrived."""
        self._inbox.put_nowait((0, error))
