"""Defines the routes."""

import json
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import anyio
from anyio.to_thread import run_sync
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from specfast.errors import SpecfastError
from specfast.server.access import Access
from specfast.server.bodies import Body, ChatBody, DetokenizeBody, TextBody, TokenizeBody
from specfast.server.connections import MAX_BODY, Uploads
from specfast.server.errors import FAILURE, ApiError
from specfast.server.fields import parse
from specfast.server.gate import SUMMARY, Gate
from specfast.server.replies import Reply
from specfast.server.service import Job, Service
from specfast.server.tokenization import Tokenization


def make_app(service: Service, access: Access) -> ASGIApp:
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_such_route})
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "specfast"}
    tokenization = Tokenization(service.engine, MAX_BODY)
    uploads = Uploads()

    async def answer(
        request: Request, kind: type[Body | TokenizeBody | DetokenizeBody], work: Callable[[Any], Any]
    ) -> Response:
        def prepare(data: bytes) -> Job | Response:
            body = parse(kind, data)
            service.check_model(body.model)
            made = work(body)
            return made if isinstance(made, Job) else JSONResponse(made)

        try:
            service.check_room(1)
            with service.until_aborted():
                async with uploads.body(request) as data:
                    async with uploads.turn(data):
                        made = await run_sync(prepare, data, abandon_on_cancel=True)
                    if isinstance(made, Job):
                        await service.make_requests(made)
            return _Answer(service, made) if isinstance(made, Job) else made
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            return ApiError.of(error).response()

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody, partial(service.job, request.scope))

    @app.post("/v1/completions")
    async def text(request: Request) -> Response:
        return await answer(request, TextBody, partial(service.job, request.scope))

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

    return Gate(app, access, service.metrics)


async def _no_such_route(request: Request, error: Any) -> Response:
    return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response()


class _Answer(Response):
    """Runs a job for as long as its client is there."""

    def __init__(self, service: Service, job: Job) -> None:
        super().__init__()
        self._service = service
        self._job = job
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
        job = self._job
        self._service.admit(job)
        scores = await self._service.score(job)
        job.bridge.submit(job.requests)
        make = partial(Reply, job, self._service.name, self._service.engine.vocabulary, scores)
        reply = await run_sync(make) if job.echoes else make()  # Describing long prompts takes a while.
        try:
            if job.body.stream:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                await StreamingResponse(
                    self._events(reply, scope), 200, headers, "text/event-stream"
                ).stream_response(send)
            else:
                async for index, chunk in job.chunks(job.requests):
                    reply.add(index, chunk)
                response = await run_sync(lambda: JSONResponse(reply.whole()))
                await response(scope, receive, send)
        finally:
            scope[SUMMARY] = reply.summary()

    async def _events(self, reply: Reply, scope: Scope) -> AsyncIterator[str]:
        try:
            async for index, chunk in self._job.chunks(self._job.requests):
                for event in reply.add(index, chunk):
                    yield f"data: {json.dumps(event)}\n\n"
            for event in reply.last_events():
                yield f"data: {json.dumps(event)}\n\n"
        except ApiError as error:
            scope[FAILURE] = f"{error.status} {error.body()['error']['message']}"
            yield f"data: {json.dumps(error.body())}\n\n"
        yield "data: [DONE]\n\n"
