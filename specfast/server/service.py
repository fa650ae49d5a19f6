"""The event loop's side of the engine: which requests are open, and the metrics."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from specfast.engine import Engine
from specfast.request import Request
from specfast.results import Chunk, Stats
from specfast.server.bodies import Body
from specfast.server.errors import ApiError

_CLOSED = "the server is shutting down"
_COUNTERS = {
    "prompt_tokens": "Tokens of the prompts.",
    "cached_prompt_tokens": "Those that were found in the cache.",
    "generated_tokens": "Tokens of the answers.",
    "drafted_tokens": "Draft tokens that the target checked.",
    "accepted_tokens": "Those that are in the answers.",
}


class Service:
    def __init__(self, engine: Engine, name: str, speculation: dict[str, Any], max_queue: int) -> None:
        self.engine, self.name, self._speculation = engine, name, speculation
        self._scheduler, batch = engine._scheduler, engine._scheduler.batch
        self._most = len(batch.target.decoder.step.drafts) + max_queue
        self._open: dict[Request, Job] = {}
        self._closed = False

        self.metrics = CollectorRegistry()
        ProcessCollector(registry=self.metrics)
        ours: dict[str, Any] = {"namespace": "specfast", "registry": self.metrics}
        self.responses = Counter("responses", "By their HTTP status.", ["status"], **ours)
        self._counters = [Counter(name, text, **ours) for name, text in _COUNTERS.items()]
        seconds = [0.01 * 2**step for step in range(15)]
        self._first = Histogram("time_to_first_token_seconds", "With the wait.", buckets=seconds, **ours)
        for name, text, function in (
            ("sequences_running", "In the batch.", lambda: len(batch.running)),
            ("sequences_waiting", "For a place in it.", lambda: len(batch.waiting)),
            ("cache_pages", "In the target's pool.", lambda: batch.target.pool.size),
            ("cache_pages_held", "By running sequences.", lambda: batch.target.pool.held().sum()),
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
        """Each prompt's choices, which count up from the seed. It tokenizes, so it is not for the loop."""
        self.check_model(body.model)
        engine, seed = self.engine, secrets.randbits(32) if body.seed is None else body.seed
        settings = engine._settings({**body.settings(engine.max_context), **self._speculation})
        prompts = [
            engine._encoder.encode(each, settings.chat_template_kwargs, room=1) for each in body.prompts()
        ]
        choices = [replace(settings, seed=(seed + index) % 2**64) for index in range(body.n)]
        return [engine._request(prompt, choice) for prompt in prompts for choice in choices]

    def start(self, job: "Job") -> None:
        self.check_room(len(job.requests))
        loop = asyncio.get_running_loop()

        def deliver(index: int, news: Chunk | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._arrive, job, index, news)

        for index, request in enumerate(job.requests):
            self._open[request] = job
            self._scheduler.submit(request, partial(deliver, index))

    def _arrive(self, job: "Job", index: int, news: Chunk | Exception) -> None:
        if isinstance(news, Exception) or news.result:  # its place is free, however slowly it is read
            self._open.pop(job.requests[index], None)
        if isinstance(news, Chunk) and news.result:
            self._count(news.result.stats)
        job.inbox.put_nowait((index, news))

    def _count(self, stats: Stats) -> None:
        amounts = stats.prompt_tokens, stats.cached_prompt_tokens, 1 + sum(stats.round_lengths)
        for counter, amount in zip(self._counters, (*amounts, stats.drafted, stats.accepted), strict=True):
            counter.inc(amount)
        self._first.observe(stats.time_to_first_token)

    def stop(self, job: "Job") -> None:
        for request in job.requests:
            if self._open.pop(request, None):
                self._scheduler.cancel(request)

    def abort(self) -> None:
        self._closed = True
        for job in set(self._open.values()):
            self.stop(job)
            job.inbox.put_nowait((0, ApiError(503, _CLOSED)))


class Job:
    """The choices of one HTTP request."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.inbox: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()

    async def chunks(self) -> AsyncIterator[tuple[int, Chunk]]:
        left = len(self.requests)
        while left:
            index, news = await self.inbox.get()
            if isinstance(news, Exception):
                raise ApiError.of(news)
            left -= news.result is not None
            yield index, news
