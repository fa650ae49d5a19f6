"""Connects the event loop to the engine, and keeps the open requests."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
from anyio.to_thread import run_sync

from specfast.engine.core import EngineCore
from specfast.engine.request import Request
from specfast.errors import naming_prompt
from specfast.results import Chunk, Logprob
from specfast.server.bodies import MAX_CHOICES, Body, TextBody
from specfast.server.errors import ApiError
from specfast.server.metrics import Metrics

_CLOSED = "the server is shutting down"


class Service:
    def __init__(self, engine: EngineCore, name: str, speculation: dict[str, Any], max_queue: int) -> None:
        self.engine, self.name, self._speculation = engine, name, speculation
        self.metrics = Metrics(engine)
        self._most = engine.target.decoder.batch.max_batch + max_queue
        self._open: dict[Request, Job] = {}
        self._unscored, self._scorer = 0, asyncio.Lock()  # Prompts are scored one at a time.
        self._arriving: set[anyio.CancelScope] = set()  # These requests are being read, tokenized or scored.
        self._closed = False

    def check_room(self, sequences: int) -> None:
        if self._closed:
            raise ApiError(503, _CLOSED)
        if sequences and (taken := len(self._open) + self._unscored) and taken + sequences > self._most:
            raise ApiError(429, "the queue is full: try again later", code="queue_full")

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"this server has only the model {self.name!r}", "model", "model_not_found")

    def job(self, body: Body) -> "Job":
        """Makes a request for each choice of each prompt. It tokenizes, so it must not run on the loop."""
        engine, seed = self.engine, secrets.randbits(32) if body.seed is None else body.seed
        if len(given := body.prompts()) * body.n > (most := max(self._most, MAX_CHOICES)):
            raise ApiError(
                400, f"the prompts times n must be at most {most}: send fewer, or raise --max-queue", "prompt"
            )
        settings = engine.check_settings({**self._speculation, **body.settings(engine.max_context)})
        prompts = []
        for index, prompt in enumerate(given):
            with naming_prompt(index, len(given)):
                prompts.append(engine.factory.encode(prompt, settings, room=int(body.generates)))
        choices = [replace(settings, seed=(seed + index) % 2**64) for index in range(body.n * body.generates)]
        return Job(
            body, prompts, [engine.factory.make(prompt, each) for prompt in prompts for each in choices]
        )

    async def score(self, job: "Job") -> list[list[Logprob]]:
        """Returns the log-probabilities of the job's prompts, if it asks for them."""
        if not isinstance(body := job.body, TextBody) or not body.echo or body.logprobs is None:
            return [[] for _ in job.prompts]
        self.check_room(taken := len(job.prompts) * body.n)
        self._unscored += taken
        try:
            with self.until_aborted():
                found = []
                for prompt in job.prompts:
                    async with self._scorer:
                        found.append(await run_sync(self.engine.loop.score, prompt, body.logprobs))
        finally:
            self._unscored -= taken
        return found

    def start(self, job: "Job") -> None:
        self.check_room(len(job.requests))
        loop = asyncio.get_running_loop()

        def deliver(index: int, output: Chunk | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # It is raised once the event loop has closed.
                loop.call_soon_threadsafe(self._arrive, job, index, output, time.monotonic())

        for index, request in enumerate(job.requests):
            self._open[request] = job
            self.engine.loop.submit(request, partial(deliver, index))

    def _arrive(self, job: "Job", index: int, output: Chunk | Exception, now: float) -> None:
        if isinstance(output, Exception) or output.result:  # It has ended, even if it is still unread.
            self._open.pop(job.requests[index], None)
        if isinstance(output, Chunk):
            if index in job.latest:
                self.metrics.count_round(len(output.token_ids), now - job.latest[index])
            job.latest[index] = now
            if output.result:
                self.metrics.count_result(output.result, now - job.arrival)
        job.inbox.put_nowait((index, output))

    def stop(self, job: "Job") -> None:
        for request in job.requests:
            if self._open.pop(request, None):
                self.engine.loop.cancel(request)

    @contextlib.contextmanager
    def until_aborted(self) -> Iterator[None]:
        with anyio.CancelScope() as scope:
            self._arriving.add(scope)
            try:
                yield
            finally:
                self._arriving.remove(scope)
        if scope.cancelled_caught:
            raise ApiError(503, _CLOSED)

    def abort(self) -> None:
        """Ends every request with a 503, whatever state it is in."""
        self._closed = True
        for scope in self._arriving:
            scope.cancel()
        for job in set(self._open.values()):
            self.stop(job)
            job.inbox.put_nowait((0, ApiError(503, _CLOSED)))


class Job:
    """Holds the engine's requests for the choices of one HTTP request, and their outputs."""

    def __init__(self, body: Body, prompts: list[list[int]], requests: list[Request]) -> None:
        self.body, self.prompts, self.requests = body, prompts, requests
        self.arrival = time.monotonic()
        self.latest: dict[int, float] = {}  # Each choice last got tokens at this time.
        self.inbox: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()

    async def chunks(self) -> AsyncIterator[tuple[int, Chunk]]:
        left = len(self.requests)
        while left:
            index, output = await self.inbox.get()
            if isinstance(output, Exception):
                raise ApiError.of(output)
            left -= output.result is not None
            yield index, output
