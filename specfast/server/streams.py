"""Sends server-sent events, and keeps a stream from falling silent."""

from collections.abc import AsyncIterator

import anyio
from starlette.types import Send

_SILENCE_SECONDS = 5  # Clients and proxies give up on a stream that is silent for long.
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def send_stream(send: Send, frames: AsyncIterator[str], keep_alive: str) -> None:
    """Sends the frames, and `keep_alive` whenever none has come for a while."""
    last_write = anyio.current_time()

    async def write(text: str) -> None:
        nonlocal last_write
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        last_write = anyio.current_time()

    async def fill_silences() -> None:
        while True:
            await anyio.sleep_until((seen := last_write) + _SILENCE_SECONDS)
            if last_write == seen:
                await write(keep_alive)

    await send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(fill_silences)
        async for frame in frames:
            if frame:
                await write(frame)
        tasks.cancel_scope.cancel()
    await send({"type": "http.response.body"})
