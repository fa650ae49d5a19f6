"""Connects the event loop to the engine, and keeps the open requests."""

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

from specfast.engine.asynchronous import AsyncBridge
from specfast.engine.core import EngineCore
from specfast.engine.request import EngineRequest, Output, ScoreRequest
from specfast.errors import naming_prompt
from specfast.results import Chunk, Logprob
from specfast.runtime.request_state import CacheScope
from specfast.server.access import cache_scope
from specfast.server.bodies import MAX_CHOICES, Body, TextBody
from specfast.server.errors import ApiError
from specfast.server.infilling import Infilling
from specfast.server.metrics import Metrics
from specfast.settings import Settings
from specfast.text.detokenizer import Vocabulary
from specfast.text.grammar_spec import needs_grammar

_CLOSED = "the server is shutting down"


# A request's log-probabilities are held until it ends. It may have this many, alternatives included.
_MOST_ECHOED = 1 << 19
_MOST_LOGPROBS = 1 << 21
_SANDBOXES = 4  # The number of grammars that compile at once, and of answers that are validated.
# Where a template does not know `reasoning_effort`, these efforts limit the tokens of reasoning.
_EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}


class Service:
    def __init__(self, engine: EngineCore, name: str, defaults: dict[str, Any], max_queue: int) -> None:
        """`defaults` are the settings for a request that leaves them out."""
        self.engine = engine
        self.name = name
        self._defaults = {"temperature": 1.0, **engine.sampling_defaults(without=defaults), **defaults}
        self.metrics = Metrics(engine)
        self.capacity = engine.target.batch.max_batch + max_queue
        self._open: dict[EngineRequest, Job] = {}  # Each of these has a place in the batch or the queue.
        self._arriving: set[anyio.CancelScope] = set()  # These requests are being read or tokenized.
        self._compiling = anyio.CapacityLimiter(_SANDBOXES)
        self._validate = partial(run_sync, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(_SANDBOXES))
        self._closed = False

    def check_room(self, sequences: int) -> None:
        if self._closed:
            raise ApiError(503, _CLOSED)
        if self._open and len(self._open) + sequences > self.capacity:
            raise ApiError(429, "the queue is full: try again later", code="queue_full")

    def settings(self, given: dict[str, Any]) -> Settings:
        """Returns a request's checked settings, with the server's defaults for those that it leaves out."""
        variables = self._defaults.get("chat_template_kwargs", {}) | given.get("chat_template_kwargs", {})
        settings = self.engine.check_settings({**self._defaults, **given, "chat_template_kwargs": variables})
        effort = str(variables.get("reasoning_effort"))
        if effort in _EFFORT_BUDGETS and "reasoning_budget" not in given:
            template = self.engine.encoder.template(variables, bool(settings.tools))
            if effort == "none" or "reasoning_effort" not in template:
                settings.reasoning_budget = _EFFORT_BUDGETS[effort]
        return settings

    def job(self, client: Scope, body: Body) -> "Job":
        """Checks a body and tokenizes its prompts, so it must not run on the loop."""
        given = body.prompts()
        choices = len(given) * body.n
        if choices > (most := max(self.capacity, MAX_CHOICES)):
            raise ApiError(
                400, f"the prompts times n must be at most {most}: send fewer, or raise --max-queue", "prompt"
            )
        settings = self.settings(body.settings())
        if isinstance(body, TextBody) and body.suffix:
            infilling = Infilling.of(self.engine.text_tokenizer)
            given = [infilling.prompt(self.engine.encoder, prefix, body.suffix) for prefix in given]
            settings.stop_token_ids += infilling.end_tokens
        per_token = 1 + (settings.logprobs or 0)
        if settings.logprobs is not None:
            most = max(_MOST_LOGPROBS // (choices * per_token), 1)
            if settings.min_new_tokens > most:
                raise ApiError(
                    400, f"with these logprobs and n, min_tokens must be at most {most}", "min_tokens"
                )
            settings.max_new_tokens = settings.length_limit(most, chat=True)
        bridge = AsyncBridge(self.engine.loop, self._validate, self._on_output)
        scope = cache_scope(client, body.cache_salt, body.prompt_cache_key)
        job = Job(body, settings, scope, bridge, self.engine.vocabulary)
        for index, prompt in enumerate(given):
            with naming_prompt(index, len(given)):
                job.prompts.append(self.engine.factory.encode(prompt, settings, room=int(body.generates)))
        if job.echoes and sum(map(len, job.prompts)) * body.n * per_token > _MOST_ECHOED:
            raise ApiError(
                400, f"the echoed tokens times n times (logprobs + 1) must be at most {_MOST_ECHOED}", "echo"
            )
        return job

    async def make_requests(self, job: "Job") -> None:
        """Makes a request for each choice of each prompt. Compiling a grammar for them can take seconds."""
        factory = self.engine.factory
        settings = job.settings

        def make() -> None:
            if job.echoes and settings.logprobs is not None:
                job.scorings = [
                    factory.make_scoring(prompt, settings.logprobs, job.scope) for prompt in job.prompts
                ]
            if job.body.generates:
                seed = secrets.randbits(32) if job.body.seed is None or job.body.seed == -1 else job.body.seed
                seeded = [replace(settings, seed=(seed + index) % 2**64) for index in range(job.body.n)]
                job.requests = [
                    factory.make(prompt, choice, job.scope) for prompt in job.prompts for choice in seeded
                ]

        await run_sync(
            make, abandon_on_cancel=True, limiter=self._compiling if needs_grammar(settings) else None
        )

    def admit(self, job: "Job") -> None:
        """Takes a place for each of the job's choices, which its prompts use first if they are scored."""
        places = job.requests or job.scorings
        self.check_room(len(places))
        self._open.update(dict.fromkeys(places, job))

    async def start(self, job: "Job") -> None:
        """Scores the job's prompts, if it asks for that, and then submits its choices."""
        job.scores = [[] for _ in job.prompts]
        job.bridge.submit(job.scorings)
        async for index, chunk in job.chunks(job.scorings):
            assert chunk.result and chunk.result.logprobs is not None
            job.scores[index] = chunk.result.logprobs
        job.bridge.submit(job.requests)

    def _on_output(self, request: EngineRequest, output: Output, now: float) -> None:
        """Keeps the metrics, and frees the place of a request that has ended, even if it is still unread."""
        job = self._open.get(request)
        if isinstance(output, Exception) or output.result:
            self._open.pop(request, None)
        if job and isinstance(output, Chunk) and not isinstance(request, ScoreRequest):
            if request in job.last_tokens:
                self.metrics.count_round(len(output.token_ids), now - job.last_tokens[request])
            job.last_tokens[request] = now
            if output.result:
                self.metrics.count_result(output.result, now - job.arrival)

    def stop(self, job: "Job") -> None:
        for request in (*job.scorings, *job.requests):
            self._open.pop(request, None)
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
            job.bridge.fail(ApiError(503, _CLOSED))


class Job:
    """Holds the engine's requests for the choices of one HTTP request, and their outputs."""

    def __init__(
        self, body: Body, settings: Settings, scope: CacheScope, bridge: AsyncBridge, vocabulary: Vocabulary
    ) -> None:
        self.body = body
        self.settings = settings
        self.scope = scope
        self.bridge = bridge
        self.vocabulary = vocabulary
        self.echoes = isinstance(body, TextBody) and body.echo
        self.prompts: list[list[int]] = []
        # There is one of these for each prompt, if it is echoed with log-probabilities.
        self.scorings: list[EngineRequest] = []
        self.scores: list[list[Logprob]] = []
        self.requests: list[EngineRequest] = []  # One for each choice, unless max_tokens is 0.
        self.arrival = time.monotonic()
        self.last_tokens: dict[EngineRequest, float] = {}  # The time at which each choice last got tokens.

    async def chunks(self, requests: list[EngineRequest]) -> AsyncIterator[tuple[int, Chunk]]:
        try:
            async for indexed_chunk in self.bridge.chunks(requests):
                yield indexed_chunk
        except Exception as error:
            raise ApiError.of(error) from error
