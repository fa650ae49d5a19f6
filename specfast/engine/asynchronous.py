"""Lets coroutines wait for an engine. One thread runs the rounds for all of them."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress

from specfast.engine.loop import EngineLoop
from specfast.engine.request import Request
from specfast.errors import ConstraintError
from specfast.results import Chunk, Result


class AsyncDriver:
    def __init__(self, loop: EngineLoop) -> None:
        self._loop, self._open = loop, set[Request]()
        self._thread = ThreadPoolExecutor(1, "specfast")  # It starts on its first use.

    async def chunks(self, request: Request) -> AsyncGenerator[Chunk, None]:
        inbox: asyncio.Queue[Chunk | Exception] = asyncio.Queue()
        events = asyncio.get_running_loop()

        def deliver(output: Chunk | Exception) -> None:
            if isinstance(output, Exception) or output.result:
                self._open.discard(request)
            with suppress(RuntimeError):  # It is raised once the event loop has closed.
                events.call_soon_threadsafe(inbox.put_nowait, output)

        try:
            self._open.add(request)
            self._loop.submit(request, deliver)
            self._thread.submit(self._loop.run_until, lambda: not self._open)
            while True:
                if isinstance(output := await inbox.get(), Exception):
                    raise output
                if output.result and request.check_result:
                    await asyncio.to_thread(request.check_result, output.result)
                yield output
                if output.result:
                    return
        finally:
            self._open.discard(request)
            self._loop.cancel(request)

    async def outcome(self, request: Request) -> Result | ConstraintError:
        """Returns the result, or the error that carries it if it is invalid."""
        try:
            async with aclosing(self.chunks(request)) as chunks:
                (result,) = [chunk.result async for chunk in chunks if chunk.result]
        except ConstraintError as error:
            return error
        return result
