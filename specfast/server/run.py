"""Runs the server. The main thread runs the engine's rounds, and a second one the event loop."""

import asyncio
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import uvicorn

from specfast.engine.core import EngineCore
from specfast.engine.loop import SIGNAL_INTERVAL
from specfast.errors import ModelError, SettingError, SpecfastError
from specfast.server import stderr
from specfast.server.access import Access, is_loopback
from specfast.server.app import make_app
from specfast.server.connections import Connection
from specfast.server.service import Service
from specfast.utils.logging import log

_FLUSH = 2  # Clients get this many seconds to read that their requests were cut short.
_SPARE_CONNECTIONS = 1024  # This many may be open beside those of the batch and the queue.


def bind(host: str, port: int) -> socket.socket:
    """Binds the socket without listening. It precedes loading, so a port in use is known at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise SettingError(f"cannot listen on {host}, port {port}: {error}") from error
    return bound


class _Server(uvicorn.Server):
    def __init__(self, service: Service, access: Access, grace: int) -> None:
        config = uvicorn.Config(
            make_app(service, access),
            http=Connection,
            ws="none",
            lifespan="off",
            proxy_headers=False,  # Any client could claim another's address, and so its cache.
            limit_concurrency=service.capacity + _SPARE_CONNECTIONS,
            log_config=None,  # Its warnings, such as of a malformed request, then go to sys.stderr.
            access_log=False,
        )
        super().__init__(config)
        self._service = service
        self.grace = grace
        self._keyless = not access.keys

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        if self._keyless and not is_loopback(host):
            log.warning("anyone who can reach this port can use the model: set --api-key")
        log.info("up to %d requests run at once", self._service.engine.max_batch)
        log.info(
            "serving %s at http://%s:%d/v1", self._service.name, f"[{host}]" if ":" in host else host, port
        )

    def handle_exit(self, sig: int, frame: object) -> None:
        if self.should_exit and sig == signal.SIGINT:
            self.grace = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Waits for the open requests, then ends them with a 503, and then drops who does not read it."""
        started = time.monotonic()
        closing = asyncio.create_task(super().shutdown(sockets))
        while not closing.done() and time.monotonic() < started + self.grace:
            await asyncio.wait([closing], timeout=0.05)
        self._service.abort()
        await asyncio.wait([closing], timeout=_FLUSH)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing


@contextmanager
def _on_signals(handler: Callable[..., None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, SIGHUP is ignored and stays so.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def serve(
    engine: EngineCore,
    name: str,
    bound: socket.socket | None,
    defaults: dict[str, Any],
    access: Access,
    max_queue: int,
    grace: int,
) -> None:
    """Serves until a signal comes. Other ranks than 0 have no socket, and ignore the signals."""

    def lead() -> None:
        assert bound
        service = Service(engine, name, defaults, max_queue)
        server = _Server(service, replace(access, on_loopback=is_loopback(bound.getsockname()[0])), grace)
        loop = engine.loop
        ended = threading.Event()

        def listen() -> None:
            try:
                server.run([bound])
            finally:
                ended.set()
                loop.notify()

        thread = threading.Thread(target=listen, name="specfast server")
        with _on_signals(server.handle_exit), stderr.never_blocking():
            thread.start()
            try:
                loop.run_until(ended.is_set)
            except SpecfastError:
                # The engine has lost its device. Until a signal comes, /health says so.
                while loop.refusal and not ended.is_set():
                    ended.wait(SIGNAL_INTERVAL)
                raise
            finally:
                asked = server.should_exit
                server.should_exit = True
                server.grace = 0
                thread.join()
        if not asked:
            raise SpecfastError("the server has stopped by itself; see the log above")

    if engine.text_tokenizer is None:
        raise ModelError(f"{name} has no tokenizer, so it cannot be served")
    with nullcontext() if bound else _on_signals(lambda *_: None):
        engine.warmup(**defaults)
        engine.executor.call(lead)  # To the other ranks, all of serving is this one call.
