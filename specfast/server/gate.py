"""Stands in front of the routes: it checks each request's access, counts its status and logs it."""

import time

from fastapi.middleware.cors import CORSMiddleware
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specfast.server.access import Access
from specfast.server.errors import FAILURE, ApiError
from specfast.server.metrics import Metrics
from specfast.utils.logging import log

SUMMARY = "specfast.summary"  # Under this key, a request's scope describes its answer for the log.
_CLIENT_LEFT = 499


class Gate:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app = app
        self._access = access
        self._metrics = metrics
        # A CORS preflight carries no API key, so it is answered before that is checked.
        self._cors = CORSMiddleware(self._with_key, access.origins, ["GET", "POST"], ["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        status = _CLIENT_LEFT

        async def counted(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                self._metrics.responses.labels(status).inc()
            await send(message)

        try:
            self._access.check_site(Headers(scope=scope))
            await self._cors(scope, receive, counted)
        except ApiError as error:
            await error.response()(scope, receive, counted)
        finally:
            _log(scope, status, time.monotonic() - started)

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["path"] != "/health":
                self._access.check_key(Headers(scope=scope))
        except ApiError as error:
            app = error.response()
        await app(scope, receive, send)


def _log(scope: Scope, status: int, seconds: float) -> None:
    """Logs each POST, and each other request that has failed."""
    if scope["method"] != "POST" and status < 400:
        return
    failure = scope.get(FAILURE, "the client has left" if status == _CLIENT_LEFT else None)
    line = ": ".join(
        filter(None, [f"{scope['path'][:200]} {status} in {seconds:.2f} s", scope.get(SUMMARY), failure])
    )
    # Control characters from a client could forge a line, or command a terminal.
    log.info("%s", line.encode("unicode_escape").decode())
