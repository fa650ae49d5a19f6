"""Keeps the server's metrics for Prometheus."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from specfast.engine.core import EngineCore
from specfast.results import Result

_COUNTERS = {
    "prompt_tokens": "Tokens of the prompts.",
    "cached_prompt_tokens": "Prompt tokens that were found in the prefix cache.",
    "generated_tokens": "Tokens of the answers.",
    "drafted_tokens": "Draft tokens that the target checked.",
    "accepted_tokens": "Draft tokens that are in the answers.",
}


class Metrics:
    def __init__(self, engine: EngineCore) -> None:
        scheduler = engine.loop.stepper.scheduler
        pool = engine.target.pool
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "specfast", "registry": self.registry}
        self.responses = Counter("responses", "Responses, by their HTTP status.", ["status"], **ours)
        self._counters = [Counter(name, text, **ours) for name, text in _COUNTERS.items()]
        self._first, self._between, self._whole = (
            Histogram(f"{name}_seconds", text, buckets=[least * 2**step for step in range(15)], **ours)
            for name, text, least in (
                ("time_to_first_token", "Time to the first token, with the time in the queue.", 0.01),
                ("inter_token_latency", "Time between tokens. Those of one round share its time.", 0.0005),
                ("e2e_request_latency", "Time to the last token, with the time in the queue.", 0.05),
            )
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

    def count_round(self, tokens: int, seconds: float) -> None:
        for _ in range(tokens):
            self._between.observe(seconds / tokens)

    def count_result(self, result: Result, seconds: float) -> None:
        stats = result.stats
        amounts = stats.prompt_tokens, stats.cached_prompt_tokens, len(result.token_ids)
        for counter, amount in zip(self._counters, (*amounts, stats.drafted, stats.accepted), strict=True):
            counter.inc(amount)
        self._first.observe(stats.time_to_first_token)
        self._whole.observe(seconds)
