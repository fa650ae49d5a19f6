"""Connects the event loop to the engine, and keeps the open requests and the metrics."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from specfast.engine.core import EngineCore
from specfast.engine.request import Request
from specfast.results import Chunk, Stats
from specfast.server.bodies import Body
from specfast.server.errors import ApiError

_CLOSED = "the server is shutting down"
_COUNTERS = {
    "prompt_tokens": "Tokens of the prompts.",
    "cached_prompt_tokens": "Prompt tokens that were found in the prefix cache.",
    "generated_tokens": "Tokens of the answers.",
    "drafted_tokens": "Draft tokens that the target checked.",
    "accepted_tokens": "Draft tokens that are in the answers.",
}


class Service:
    def __init__(self, engine: EngineCore, name: str, speculation: dict[str, Any], max_queue: int) -> None:
        self.engine, self.name, self._speculation = engine, name, speculation
        scheduler, pool = engine.loop.scheduler, engine.target.pool
        self._most = engine.target.decoder.batch.max_batch + max_queue
        self._open: dict[Request, Job] = {}
        self._arriving: set[anyio.CancelScope] = set()  # These requests are being read or tokenized.
        self._closed = False

        self.metrics = CollectorRegistry()
        ProcessCollector(registry=self.metrics)
        ours: dict[str, Any] = {"namespace": "specfast", "registry": self.metrics}
        self.responses = Counter("responses", "Responses, by their HTTP status.", ["status"], **ours)
        self._counters = [Counter(name, text, **ours) for name, text in _COUNTERS.items()]
        seconds = [0.01 * 2**step for step in range(15)]
        self._first = Histogram(
            "time_to_first_token_seconds",
            "Time to the first token, with the time in the queue.",
            buckets=seconds,
            **ours,
        )
        for name, text, function in (
            ("sequences_running", "Requests in the batch.", lambda: len(scheduler.running)),
            (
                "sequences_waiting",
                "Requests that wait for a place in the batch.",
                lambda: len(scheduler.waiting),
            ),
            ("cache_pages", "Pages in the target's KV pool.", lambda: pool.size),
            ("cache_pages_held", "Pages that running requests hold.", lambda: pool.held().sum()),
        ):
            Gauge(name, text, **ours).set_function(function)

    def check_room(self, sequences: int) -> None:
        if self._closed:
            raise ApiError(503, _CLOSED)
        if self._open and len(self._open) + sequences > self._most:
            raise ApiError(429, "the queue is full: try again later", code="queue_full")

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"this server has only the model {self.name!r}", "model", "model_not_found")

    def requests(self, body: Body) -> list[Request]:
        """Returns a request for each choice of each prompt. It tokenizes, so it must not run on the loop."""
        self.check_model(body.model)
        engine, seed = self.engine, secrets.randbits(32) if body.seed is None else body.seed
        settings = engine.check_settings({**body.settings(engine.max_context), **self._speculation})
        prompts = engine.encode(body.prompts(), settings)
        choices = [replace(settings, seed=(seed + index) % 2**64) for index in range(body.n)]
        return [engine.make_request(prompt, choice) for prompt in prompts for choice in choices]

    def start(self, job: "Job") -> None:
        self.check_room(len(job.requests))
        loop = asyncio.get_running_loop()

        def deliver(index: int, output: Chunk | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # It is raised once the event loop has closed.
                loop.call_soon_threadsafe(self._arrive, job, index, output)

        for index, request in enumerate(job.requests):
            self._open[request] = job
            self.engine.loop.submit(request, partial(deliver, index))

    def _arrive(self, job: "Job", index: int, output: Chunk | Exception) -> None:
        if isinstance(output, Exception) or output.result:  # It has ended, even if it is still unread.
            self._open.pop(job.requests[index], None)
        if isinstance(output, Chunk) and output.result:
            self._count(output.result.stats)
        job.inbox.put_nowait((index, output))

    def _count(self, stats: Stats) -> None:
        amounts = stats.prompt_tokens, stats.cached_prompt_tokens, 1 + sum(stats.round_lengths)
        for counter, amount in zip(self._counters, (*amounts, stats.drafted, stats.accepted), strict=True):
            counter.inc(amount)
        self._first.observe(stats.time_to_first_token)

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

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.inbox: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()

    async def chunks(self) -> AsyncIterator[tuple[int, Chunk]]:
        left = len(self.requests)
        while left:
            index, output = await self.inbox.get()
            if isinstance(output, Exception):
                raise ApiError.of(output)
            left -= output.result is not None
            yield index, output
