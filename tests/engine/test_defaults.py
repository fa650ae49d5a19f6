"""What a request gets when it names nothing: its length, its noise, and whose caches it shares."""

import random

import pytest

import specfast
from specfast import Engine, Request
from specfast.runtime.request_state import CacheScope
from specfast.runtime.target import Target
from tests import tiny
from tests.drafters import eager_eagle3, oracle

CHAT = [{"role": "user", "content": "hi"}]
IDS = random.Random(0).choices(range(3, 267), k=300)


def test_every_public_name_is_listed():
    assert set(specfast.__all__) <= set(dir(specfast))


@pytest.mark.parametrize(
    ("prompt", "settings", "tokens"),
    [
        (CHAT, {}, 300),
        (CHAT, {"max_new_tokens": 5}, 5),
        ("a", {}, 256),
        ([5], {}, 256),
        ([5], {"max_new_tokens": None}, 319),
        ([5], {"min_new_tokens": 270}, 270),
    ],
)
def test_the_length(engine, prompt, settings, tokens):
    assert len(engine.generate(prompt, ignore_eos=True, speculate=0, **settings).token_ids) == tokens


def test_one_seed_gives_different_prompts_independent_samples(engine):
    settings = {"temperature": 1e6, "seed": 1, "max_new_tokens": 1}  # Only the noise decides.
    results = engine.generate([[token] for token in range(60)], **settings)
    assert len({result.token_ids[0] for result in results}) > 45  # 60 draws of 267 give 54 on average.
    assert engine.generate([7], **settings).token_ids == results[7].token_ids


def test_a_salt_keeps_pages_and_answers_apart(target):
    engine = Engine(target, draft="lookup", device="cpu")

    def gains(cache_salt):
        settings = {"temperature": 5, "seed": 1, "max_new_tokens": 20, "ignore_eos": True, "speculate": 4}
        stats = engine.generate(IDS[:40], cache_salt=cache_salt, **settings).stats
        return stats.cached_prompt_tokens > 0, stats.accepted > 0

    for cache_salt in ("one", "two", "", None):
        assert [gains(cache_salt), gains(cache_salt)] == [(False, False), (True, True)]
    engine.score(IDS[100:140], cache_salt="one")
    results = engine.generate(
        [Request(IDS[100:140], cache_salt=salt) for salt in (None, "one")], max_new_tokens=1
    )
    assert [result.stats.cached_prompt_tokens for result in results] == [0, 32]


@pytest.mark.parametrize("kind", ["draft model", "eagle3"])
def test_a_salt_keeps_the_drafters_pages_apart(target, draft, tmp_path, kind):
    if kind == "eagle3":
        target, draft = oracle.save_target(tmp_path / "target"), eager_eagle3.save(tmp_path / "eagle")
    engine, cached = tiny.core(target, draft=draft, device="cpu"), []
    for cache_salt in ("one", "one", "two"):
        engine.generate(
            oracle.PROMPT[:40], cache_salt=cache_salt, max_new_tokens=3, ignore_eos=True, speculate=2
        )
        cached.append(len(engine.speculator.pool._cached))
    assert cached == [2, 2, 4]


def test_a_stream_goes_on_while_a_long_text_is_scored(target, overlapping, monkeypatch):
    engine = tiny.core(target, draft=None, device="cpu", cache_tokens=1000)
    expected, score, lengths = engine.score(IDS), Target.score, []
    stream = engine.stream([5], max_new_tokens=100, ignore_eos=True, speculate=0)
    next(stream)
    (running,) = engine.loop.stepper.scheduler.running

    def recording(*arguments):
        lengths.append(len(running.tokens))
        return score(*arguments)

    monkeypatch.setattr(Target, "score", recording)
    assert engine.score(IDS) == expected
    assert len(lengths) == 10 and lengths == list(range(lengths[0], lengths[0] + 10))
    stream.close()


@pytest.mark.parametrize("family", ["mistral", "qwen3.5"])
def test_a_scored_text_that_is_preempted_keeps_its_scores(tmp_path, family):
    model = tiny.save_model(tmp_path, **(tiny.FAMILIES | tiny.RECURRENT)[family])
    engine = tiny.core(model, draft=None, device="cpu", prefix_cache=family != "mistral")
    expected, outputs = engine.score(IDS), []
    engine.loop.submit(engine.factory.make_scoring(IDS, 0, CacheScope.of("new")), outputs.append)
    engine.loop._step(), engine.loop._step()
    engine.loop.stepper.scheduler.preempt_all()
    engine.loop.run_until(lambda: outputs)
    assert [each.logprob for each in outputs[0].result.logprobs] == expected
