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
from starlette.types import Scope

from specfast.engine.core import EngineCore
from specfast.engine.request import Request
from specfast.errors import SpecfastError, naming_prompt
from specfast.results import Chunk, Logprob
from specfast.runtime.request_state import CacheScope
from specfast.server.access import cache_scope
from specfast.server.bodies import MAX_CHOICES, Body, TextBody
from specfast.server.errors import ApiError
from specfast.server.metrics import Metrics
from specfast.settings import Settings
from specfast.text.grammars import needs_grammar

_CLOSED = "the server is shutting down"


# A request's log-probabilities are held until it ends. It may have this many, alternatives included.
_MOST_ECHOED = 1 << 19
_MOST_LOGPROBS = 1 << 21
_SANDBOXES = 4  # The number of grammars that compile at once, and of answers that are validated.


class Service:
    def __init__(self, engine: EngineCore, name: str, speculation: dict[str, Any], max_queue: int) -> None:
        self.engine, self.name = engine, name
        self._defaults = {"temperature": 1.0, **engine.sampling_defaults(), **speculation}
        self.metrics = Metrics(engine)
        self.capacity = engine.target.decoder.batch.max_batch + max_queue
        self._open: dict[Request, Job] = {}  # Each of these has a place in the batch or the queue.
        self._arriving: set[anyio.CancelScope] = set()  # These requests are being read or tokenized.
        self._compiling = anyio.CapacityLimiter(_SANDBOXES)
        self._checking = anyio.CapacityLimiter(_SANDBOXES)
        self._closed = False

    def check_room(self, sequences: int) -> None:
        if self._closed:
            raise ApiError(503, _CLOSED)
        if self._open and len(self._open) + sequences > self.capacity:
            raise ApiError(429, "the queue is full: try again later", code="queue_full")

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"this server has only the model {self.name!r}", "model", "model_not_found")

    def job(self, client: Scope, body: Body) -> "Job":
        """Checks a body and tokenizes its prompts, so it must not run on the loop."""
        engine, factory, given = self.engine, self.engine.factory, body.prompts()
        choices = len(given) * body.n
        if choices > (most := max(self.capacity, MAX_CHOICES)):
            raise ApiError(
                400, f"the prompts times n must be at most {most}: send fewer, or raise --max-queue", "prompt"
            )
        settings = engine.check_settings({**self._defaults, **body.settings()})
        per_token = 1 + (settings.logprobs or 0)
        if settings.logprobs is not None:
            most = max(_MOST_LOGPROBS // (choices * per_token), 1)
            if settings.min_new_tokens > most:
                raise ApiError(
                    400, f"with these logprobs and n, min_tokens must be at most {most}", "min_tokens"
                )
            settings.max_new_tokens = settings.length_limit(most, chat=True)
        job = Job(body, settings, cache_scope(client, body.cache_salt, body.prompt_cache_key))
        for index, prompt in enumerate(given):
            with naming_prompt(index, len(given)):
                job.prompts.append(factory.encode(prompt, settings, room=int(body.generates)))
        if job.echoes and sum(map(len, job.prompts)) * body.n * per_token > _MOST_ECHOED:
            raise ApiError(
                400, f"the echoed tokens times n times (logprobs + 1) must be at most {_MOST_ECHOED}", "echo"
            )
        return job

    async def make_requests(self, job: "Job") -> None:
        """Makes a request for each choice of each prompt. Compiling a grammar for them can take seconds."""
        factory, body, settings = self.engine.factory, job.body, job.settings

        def make() -> None:
            if job.echoes and settings.logprobs is not None:
                job.scorings = [
                    factory.make_scoring(each, settings.logprobs, job.scope) for each in job.prompts
                ]
            if body.generates:
                seed = secrets.randbits(32) if body.seed is None or body.seed == -1 else body.seed
                seeded = [replace(settings, seed=(seed + index) % 2**64) for index in range(body.n)]
                job.requests = [
                    factory.make(prompt, each, job.scope) for prompt in job.prompts for each in seeded
                ]

        await run_sync(
            make, abandon_on_cancel=True, limiter=self._compiling if needs_grammar(settings) else None
        )

    def admit(self, job: "Job") -> None:
        """Takes a place for each of the job's choices, which its prompts use first if they are scored."""
        places = job.requests or job.scorings
        self.check_room(len(places))
        self._open.update(dict.fromkeys(places, job))

    async def score(self, job: "Job") -> list[list[Logprob]]:
        """Returns the log-probabilities of the job's prompts, if it asks for them."""
        scores: list[list[Logprob]] = [[] for _ in job.prompts]
        self.start(job, job.scorings)
        async for index, chunk in self.chunks(job, job.scorings):
            assert chunk.result and chunk.result.logprobs is not None
            scores[index] = chunk.result.logprobs
        return scores

    def start(self, job: "Job", requests: list[Request]) -> None:
        loop = asyncio.get_running_loop()

        def deliver(index: int, output: Chunk | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # It is raised once the event loop has closed.
                loop.call_soon_threadsafe(self._arrive, job, requests[index], index, output, time.monotonic())

        for index, request in enumerate(requests):
            self.engine.loop.submit(request, partial(deliver, index))

    def _arrive(
        self, job: "Job", request: Request, index: int, output: Chunk | Exception, now: float
    ) -> None:
        if isinstance(output, Exception) or output.result:  # It has ended, even if it is still unread.
            self._open.pop(request, None)
        if isinstance(output, Chunk) and request.generates:
            if index in job.latest:
                self.metrics.count_round(len(output.token_ids), now - job.latest[index])
            job.latest[index] = now
            if output.result:
                self.metrics.count_result(output.result, now - job.arrival)
        job.inbox.put_nowait((index, output))

    async def chunks(self, job: "Job", requests: list[Request]) -> AsyncIterator[tuple[int, Chunk]]:
        left = len(requests)
        while left:
            index, output = await job.inbox.get()
            if isinstance(output, Exception):
                raise ApiError.of(output)
            if output.result:
                left -= 1
                if check := requests[index].check_result:
                    try:
                        await run_sync(check, output.result, abandon_on_cancel=True, limiter=self._checking)
                    except SpecfastError as error:
                        raise ApiError.of(error) from error
            yield index, output

    def stop(self, job: "Job") -> None:
        for request in (*job.scorings, *job.requests):
            self._open.pop(request, None)
            if request.finish_reason is None:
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

    def __init__(self, body: Body, settings: Settings, scope: CacheScope) -> None:
        self.body, self.settings, self.scope = body, settings, scope
        self.echoes = isinstance(body, TextBody) and body.echo
        self.prompts: list[list[int]] = []
        self.scorings: list[Request] = []  # One for each prompt, if it is echoed with log-probabilities.
        self.requests: list[Request] = []  # One for each choice, unless max_tokens is 0.
        self.arrival = time.monotonic()
        self.latest: dict[int, float] = {}  # Each choice last got tokens at this time.
        self.inbox: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()
