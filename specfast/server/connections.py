"""Bounds the time and the memory that a client can take by sending or reading slowly."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

import anyio
from fastapi import Request
from uvicorn.protocols.http.h11_impl import H11Protocol

from specfast.server.errors import ApiError

MAX_BODY = 4 << 20  # bytes
_SMALL_BODY = 64 << 10  # A body up to this size never waits, and is never refused for the others' sake.
_LARGE_BODIES = 256 << 20  # The bytes that all larger bodies may hold until they are tokenized.
_UPLOAD_SECONDS = 60
_IDLE_SECONDS = 30


class Connection(H11Protocol):
    """Drops a client that does not finish its headers, or does not read what waits for it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check_progress(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def _check_progress(self, before: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        answering = self.cycle is not None and not self.cycle.response_complete
        state = self.cycle, answering, unsent
        if state == before and (unsent or not answering):
            self.transport.abort()
        else:
            self._next_check = self.loop.call_later(_IDLE_SECONDS, self._check_progress, state)


class Uploads:
    def __init__(self) -> None:
        self._held = 0  # The bytes of the large bodies.
        self._turn = asyncio.Lock()

    def turn(self, data: bytes) -> AbstractAsyncContextManager[None]:
        """Makes large bodies take turns, since tokenizing takes hundreds of times their size."""
        return self._turn if len(data) > _SMALL_BODY else nullcontext()

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """Gives a request's body, which counts against the budget until the block ends."""
        # Any web page may send the other types to a server on this machine, without asking it first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(400, "the Content-Type must be application/json")
        too_large = ApiError(413, f"the body is larger than {MAX_BODY} bytes")
        if int(request.headers.get("content-length", 0)) > MAX_BODY:
            raise too_large
        data = bytearray()
        counted = 0
        try:
            with anyio.move_on_after(_UPLOAD_SECONDS) as deadline:
                async for part in request.stream():
                    data += part
                    if len(data) > MAX_BODY:
                        raise too_large
                    if len(data) > _SMALL_BODY:
                        self._held += len(data) - counted
                        counted = len(data)
                        if self._held > _LARGE_BODIES:
                            raise ApiError(429, "too many large requests are open: try again later")
            if deadline.cancelled_caught:
                raise ApiError(408, f"the body did not arrive within {_UPLOAD_SECONDS} s")
            yield bytes(data)
        finally:
            self._held -= counted
