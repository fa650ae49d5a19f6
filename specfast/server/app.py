"""Defines the routes."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.to_thread import run_sync
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from specfast.errors import SpecfastError
from specfast.server.access import Access
from specfast.server.bodies import Body, ChatBody, DetokenizeBody, TextBody, TokenizeBody
from specfast.server.completions import ChatReply, TextReply
from specfast.server.connections import MAX_BODY, Uploads
from specfast.server.errors import FAILURE, ApiError
from specfast.server.fields import Kind, parse
from specfast.server.gate import SUMMARY, Gate
from specfast.server.messages.body import MessagesBody
from specfast.server.messages.reply import MessagesReply
from specfast.server.replies import Json, Reply
from specfast.server.responses.body import ResponsesBody, stateless
from specfast.server.responses.reply import ResponsesReply
from specfast.server.service import Job, Service
from specfast.server.streams import send_stream
from specfast.server.tokenization import Tokenization

Made = TypeVar("Made")
Route = Callable[[Request], Awaitable[Response]]


def make_app(service: Service, access: Access) -> ASGIApp:
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_such_route})
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "specfast"}
    # Clients look for the context under vLLM's name, or under OpenRouter's.
    card |= dict.fromkeys(("max_model_len", "context_length"), service.engine.max_context)
    tokenization = Tokenization(service, MAX_BODY)
    uploads = Uploads()

    async def handle(request: Request, work: Callable[[bytes], Awaitable[Response]]) -> Response:
        try:
            service.check_room(1)
            with service.until_aborted():
                async with uploads.body(request) as data:
                    return await work(data)
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            return ApiError.of(error).response()

    async def prepare(data: bytes, kind: type[Kind], work: Callable[[Kind], Made]) -> Made:
        """Parses a body and works on it, off the event loop."""
        async with uploads.turn(data):
            return await run_sync(lambda: work(parse(kind, data)), abandon_on_cancel=True)

    def answering(kind: type[Body], reply: type[Reply]) -> Route:
        async def route(request: Request) -> Response:
            async def work(data: bytes) -> Response:
                job = await prepare(data, kind, partial(service.job, request.scope))
                await service.make_requests(job)
                return _Answer(service, job, reply(job, service.name))

            return await handle(request, work)

        return route

    def computing(kind: type[Kind], compute: Callable[[Kind], Json]) -> Route:
        async def work(data: bytes) -> Response:
            return await prepare(data, kind, lambda body: JSONResponse(compute(body)))

        async def route(request: Request) -> Response:
            return await handle(request, work)

        return route

    app.post("/v1/chat/completions")(answering(ChatBody, ChatReply))
    app.post("/v1/completions")(answering(TextBody, TextReply))
    app.post("/v1/responses")(answering(ResponsesBody, ResponsesReply))
    app.post("/v1/messages")(answering(MessagesBody, MessagesReply))
    app.post("/v1/messages/count_tokens")(computing(MessagesBody, tokenization.count))
    app.post("/tokenize")(computing(TokenizeBody, tokenization.tokenize))
    app.post("/detokenize")(computing(DetokenizeBody, tokenization.detokenize))

    @app.api_route("/v1/responses/resp_{rest:path}", methods=["GET", "POST", "DELETE"])
    @app.api_route("/v1/conversations{rest:path}", methods=["GET", "POST", "DELETE"])
    async def stored() -> Response:
        return stateless("this route").response()

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model() -> Response:
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        if refusal := service.engine.loop.refusal:
            return ApiError(503, refusal).response()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return Gate(app, access, service.metrics)


async def _no_such_route(request: Request, error: Any) -> Response:
    return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response()


class _Answer(Response):
    """Runs a job for as long as its client is there."""

    def __init__(self, service: Service, job: Job, reply: Reply) -> None:
        super().__init__()
        self._service = service
        self._job = job
        self._reply = reply
        self._answered = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            try:
                await self._respond(scope, receive, send)
            except (ApiError, SpecfastError) as error:
                await ApiError.of(error).response()(scope, receive, send)
            self._answered = True
            tasks.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(respond)
                while (await receive())["type"] != "http.disconnect":
                    pass
                if not self._answered:
                    scope.setdefault(FAILURE, "the client has left")
                tasks.cancel_scope.cancel()
        finally:
            self._service.stop(self._job)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        self._service.admit(self._job)
        try:
            if self._job.body.stream:
                await send_stream(send, self._frames(scope), reply.keep_alive)
            else:
                async for _ in self._events():
                    pass
                response = await run_sync(lambda: JSONResponse(reply.whole()))
                await response(scope, receive, send)
        finally:
            scope[SUMMARY] = reply.summary()

    async def _events(self) -> AsyncIterator[list[Json]]:
        """Runs the job, and yields each round's events."""
        job = self._job
        await self._service.start(job)
        # Describing long prompts takes a while.
        yield await run_sync(self._reply.opening) if job.echoes else self._reply.opening()
        async for index, chunk in job.chunks(job.requests):
            yield self._reply.add(index, chunk)

    async def _frames(self, scope: Scope) -> AsyncIterator[str]:
        reply = self._reply
        try:
            async for events in self._events():
                yield "".join(map(reply.frame, events))
            last = reply.closing()
        except (ApiError, SpecfastError) as cause:
            error = ApiError.of(cause)
            scope[FAILURE] = f"{error.status} {error.message}"
            last = reply.failure(error)
        yield "".join(map(reply.frame, last)) + reply.end_of_stream
