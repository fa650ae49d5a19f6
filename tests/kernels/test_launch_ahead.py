"""Two rounds in a GPU's queue at once, with the host rewriting its buffers meanwhile."""

import random
from unittest.mock import Mock

import torch

from specfast import Request
from tests.kernels.test_engine import IDS, SAMPLED
from tests.tiny import outcome

# The interpreter runs the same test at a toy size, so that a GPU's time is not spent on mistakes in it.
SIZES = {"cuda": {"requests": 40, "tokens": 30}, "cpu": {"requests": 4, "tokens": 5}}
LAG_CYCLES = 10_000_000  # This is about 5 ms, in which the host prepares the next round.


def test_a_device_that_lags_behind_the_host_gives_the_synchronous_tokens(
    device, open_engine, target, monkeypatch
):
    monkeypatch.setattr("specfast.backends.triton.backend.TritonBackend.buckets", (2, 16))
    engine = open_engine(target, draft=None, dtype="bfloat16", max_context=64, cache_tokens=400, max_batch=3)
    size, rng = SIZES[device], random.Random(0)
    requests = [
        Request(
            IDS[: rng.randrange(1, size["tokens"])],
            max_new_tokens=rng.randrange(3, size["tokens"]),
            stop_token_ids=rng.sample(range(267), 9),
            logprobs=rng.choice([None, 2]),
            **SAMPLED | {"seed": seed},
        )
        for seed in range(size["requests"])
    ]
    replay = engine.target.runner.replay

    def lagging(rows):
        if device == "cuda":  # A tiny model's pass would end before the host has begun the next.
            torch.cuda._sleep(LAG_CYCLES)
        replay(rows)

    monkeypatch.setattr(engine.target.runner, "replay", lagging)
    monkeypatch.setattr(engine.target, "feed_tokens", feed := Mock(wraps=engine.target.feed_tokens))
    ahead = engine.generate(requests)
    assert feed.call_count >= size["requests"] // 2
    engine.target.backend.queue.asynchronous = False
    assert [*map(outcome, ahead)] == [*map(outcome, engine.generate(requests))]
