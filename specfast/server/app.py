"""Defines the routes, and checks the API key in front of them."""

import hmac
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

import anyio
from anyio.to_thread import run_sync
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specfast.errors import SpecfastError
from specfast.server.bodies import Body, ChatBody, DetokenizeBody, TextBody, TokenizeBody
from specfast.server.errors import ApiError
from specfast.server.fields import parse
from specfast.server.replies import Reply
from specfast.server.service import Job, Service
from specfast.server.tokenization import Tokenization
from specfast.utils.logging import log

MAX_BODY = 4 << 20  # bytes
_SUMMARY = "specfast.summary"  # Under this key, a request's scope has the rest of its line in the log.


def make_app(service: Service, api_key: str | None, origins: Sequence[str] = ()) -> ASGIApp:
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_such_route})
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "specfast"}
    tokenization = Tokenization(service.engine, MAX_BODY)

    async def answer(
        request: Request, kind: type[Body | TokenizeBody | DetokenizeBody], work: Callable[[Any], Any]
    ) -> Response:
        try:
            service.check_room(1)
            with service.until_aborted():
                body = await run_sync(parse, kind, await _read(request), abandon_on_cancel=True)
                service.check_model(body.model)
                made = await run_sync(work, body, abandon_on_cancel=True)
            return _Answer(service, made) if isinstance(made, Job) else JSONResponse(made)
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            return ApiError.of(error).response()

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody, service.job)

    @app.post("/v1/completions")
    async def text(request: Request) -> Response:
        return await answer(request, TextBody, service.job)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await answer(request, TokenizeBody, tokenization.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await answer(request, DetokenizeBody, tokenization.detokenize)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        try:
            service.check_model(name)
        except ApiError as error:
            return error.response()
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        if refusal := service.engine.loop.refusal:
            return ApiError(503, refusal).response()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    logged = {route.path for route in app.routes if isinstance(route, APIRoute) and route.methods == {"POST"}}

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 499  # That is the status of a client that has left.

        async def counted(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                service.metrics.responses.labels(status := message["status"]).inc()
            await send(message)

        refusal = ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        allowed = api_key is None or scope["path"] == "/health" or _has_key(scope, api_key)
        await (app if allowed else refusal.response())(scope, receive, counted)
        if scope["path"] in logged:
            log.info(
                "%s %d in %.2f s%s",
                scope["path"],
                status,
                time.monotonic() - started,
                scope.get(_SUMMARY, ""),
            )

    # A browser asks for leave without the key, so this stands outside the guard.
    return CORSMiddleware(guarded, origins, ["GET", "POST"], ["*"]) if origins else guarded


def _has_key(scope: Scope, key: str) -> bool:
    scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given, key.encode())


async def _no_such_route(request: Request, error: Any) -> Response:
    return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response()


async def _read(request: Request) -> bytes:
    # Any web page may send the other types to a server on this machine, without asking it first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(400, "the Content-Type must be application/json")
    too_large, data = ApiError(413, f"the body is larger than {MAX_BODY} bytes"), bytearray()
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY:
            raise too_large
    return bytes(data)


class _Answer(Response):
    """Runs a job for as long as its client is there."""

    def __init__(self, service: Service, job: Job) -> None:
        super().__init__()
        self._service, self._job = service, job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            try:
                await self._respond(scope, receive, send)
            except (ApiError, SpecfastError) as error:
                await ApiError.of(error).response()(scope, receive, send)
            tasks.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(respond)
                while (await receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()
        finally:
            self._service.stop(self._job)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, job = self._service, self._job
        scores = await service.score(job)
        service.start(job)
        make = partial(Reply, job, service.name, service.engine.vocabulary, scores)
        reply = await run_sync(make) if any(scores) else make()  # Describing long prompts takes a while.
        try:
            if job.body.stream:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                await StreamingResponse(
                    self._events(reply), 200, headers, "text/event-stream"
                ).stream_response(send)
            else:
                async for index, chunk in job.chunks():
                    reply.add(index, chunk)
                await JSONResponse(reply.whole())(scope, receive, send)
        finally:
            scope[_SUMMARY] = f": {reply.summary()}"

    async def _events(self, reply: Reply) -> AsyncIterator[str]:
        try:
            async for index, chunk in self._job.chunks():
                for event in reply.add(index, chunk):
                    yield f"data: {json.dumps(event)}\n\n"
            for event in reply.last_events():
                yield f"data: {json.dumps(event)}\n\n"
        except ApiError as error:
            yield f"data: {json.dumps(error.body())}\n\n"
        yield "data: [DONE]\n\n"
