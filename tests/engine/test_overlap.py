"""Where the device runs by itself, a plain round is launched before the last one is read."""

import math
import random
from statistics import fmean
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

from specfast import ModelError, Tree
from specfast.engine.clock import EngineClock
from specfast.runtime.target import Target
from specfast.runtime.timeline import Timeline
from tests import tiny
from tests.drafters import eager_dflash
from tests.engine import test_hybrid
from tests.engine.simulated import HOST_SECONDS, simulated_engine
from tests.engine.test_exactness import SETTINGS
from tests.tiny import outcome

IDS = random.Random(0).choices(range(3, 267), k=300)
PLAIN = {"speculate": 0, "ignore_eos": True, "frequency_penalty": -0.7}
UNREPEATED = {"ignore_eos": True, "presence_penalty": 50}  # Lookup finds nothing in such a text.


@pytest.fixture(scope="module")
def models(tmp_path_factory, target):
    hybrids = {
        name: tiny.save_model(tmp_path_factory.mktemp(name), **test_hybrid.MODELS[name], **test_hybrid.LONG)
        for name in ("qwen3.5", "gemma3")
    }
    return {"llama": target, **hybrids}


def submit(engine, prompt, deliver, **settings):
    request = engine.factory.make(prompt, engine.check_settings(settings))
    engine.loop.submit(request, deliver)
    return request


def test_the_order_of_launches_reads_and_chunks(target):
    engine, queue = simulated_engine(target, draft=None)
    request = submit(engine, [5, 6], lambda _: queue.events.append("chunk"), max_new_tokens=5, **PLAIN)
    steps = []
    while not request.ended:
        engine.loop.stepper.step()
        steps.append(", ".join(queue.events))
        queue.events.clear()
    assert steps == [
        "launch 1, read 1, chunk",  # The first token waits for nothing.
        "launch 2",
        "launch 3, read 2, chunk",
        "launch 4, read 3, chunk",
        "launch 5, read 4, chunk",
        "read 5, chunk",  # No row goes beyond the limit.
    ]


@pytest.mark.parametrize("end", ["stop", "stop_token_ids"])
def test_a_last_token_does_not_wait_for_the_row_behind_it(target, engine, end):
    letters = dict.fromkeys(engine.tokenizer.encode("abcdef", add_special_tokens=False), 50.0)
    settings = {"logit_bias": letters, "presence_penalty": 30, "speculate": 0, "max_new_tokens": 6}
    whole = engine.generate([5], **settings)
    settings[end] = [whole.text[3] if end == "stop" else whole.token_ids[3]]
    overlapping, queue = simulated_engine(target, draft=None)
    assert outcome(overlapping.generate([5], **settings)) == outcome(engine.generate([5], **settings))
    assert queue.events[-2:] == ["launch 5", "read 4"] and queue.now < queue.busy_until


@pytest.mark.parametrize(
    ("settings", "ahead"),
    [({}, 10), ({"speculate": 2}, 0), ({"min_new_tokens": 6}, 5), ({"regex": "[a-z]{99}"}, 0)],
    ids=str,
)
def test_a_round_that_needs_the_last_token_on_the_host_waits(target, settings, ahead):
    if "regex" in settings:
        pytest.importorskip("llguidance")
    engine, queue = simulated_engine(target, draft="lookup")
    engine.generate([5], max_new_tokens=12, **PLAIN | settings)
    assert sum(queue.ahead) == ahead


def test_a_busy_batch_keeps_the_device_busy(target):
    engine, queue = simulated_engine(target, draft=None, max_batch=4, cache_tokens=2000)
    for index in range(12):
        last = submit(engine, IDS[index : 9 * index + 2], lambda _: None, max_new_tokens=9 + index, **PLAIN)
    engine.loop.run_until(lambda: last.ended)
    assert len(queue.ahead) > 40 and all(queue.ahead[2:])


@pytest.mark.parametrize(
    ("family", "drafter", "seed"),
    [("llama", "model", 0), ("llama", "block", 1), ("qwen3.5", "lookup", 2), ("gemma3", "model", 3)],
)
def test_random_workloads_give_the_synchronous_engines_tokens(models, draft, tmp_path, family, drafter, seed):
    model, rng = models[family], random.Random(seed)
    if drafter == "block":
        draft = eager_dflash.save(tmp_path / "block", model)
    options = {"draft": "lookup" if drafter == "lookup" else draft, "max_batch": 4, "cache_tokens": 420}
    if family == "gemma3":  # Only beside a larger pool do sliding layers get their own.
        options |= {"max_batch": 3, "cache_tokens": 720}
    engine, queue = simulated_engine(model, row_cost=0.3, **options)
    assert bool(engine.target.pool.side_pools) == (family != "llama")
    synchronous = tiny.core(model, draft=None, device="cpu", prefix_cache=False)
    texts, streams, finished = [[], IDS[:16], IDS[:40], IDS[:150]], {}, 0
    for _ in range(900):
        if len(streams) < 6 and rng.random() < 0.3:
            prompt = rng.choice(texts)[:200] + rng.choices(IDS[:4], k=rng.randrange(1, 20))
            settings = {**rng.choice(SETTINGS), "seed": rng.randrange(99), "logprobs": rng.choice([None, 2])}
            settings["max_new_tokens"] = rng.randrange(1, 60)
            settings["min_new_tokens"] = rng.choice([0, 0, 0, 1])
            settings["stop_token_ids"] = rng.sample(range(267), 4)
            settings["stop"] = rng.sample("abcdefgh", 3)
            speculate = rng.choices([0, "auto", 3, Tree(9)], [20, 10, 1, 1])[0]
            streams[engine.stream(prompt, speculate=speculate, **settings)] = prompt, settings
        elif (chance := rng.random()) < 0.01:
            engine.loop.stepper.scheduler.preempt_all()
        elif chance < 0.02:
            assert engine.score(IDS[:20]) == synchronous.score(IDS[:20])
        elif chance < 0.03:
            engine.loop.warm_up()
        elif streams:
            stream = rng.choice(list(streams))
            if chance < 0.05:
                stream.close(), streams.pop(stream)
            elif result := next(stream).result:
                prompt, settings = streams.pop(stream)
                assert outcome(result) == outcome(synchronous.generate(prompt, **settings))
                texts.append(prompt + result.token_ids)
                finished += 1
    for stream in streams:
        stream.close()
    assert finished > 20 and 0.3 < fmean(queue.ahead) < 0.95 and tiny.pages_in_use(engine) == 0


def test_a_request_is_preempted_with_its_token_in_flight(target, engine):
    crowded, queue = simulated_engine(target, draft=None, prefix_cache=False)
    prompts, settings = [IDS[:60], IDS[60:120]], {"max_new_tokens": 120, **PLAIN}
    results = crowded.generate(prompts, **settings)
    assert [*map(outcome, results)] == [*map(outcome, engine.generate(prompts, **settings))]
    assert len(queue.ahead) > 130 and fmean(queue.ahead) > 0.9


def test_no_row_lies_beyond_the_context(target, engine):
    overlapping, queue = simulated_engine(target, draft=None)
    prompt = (IDS * 2)[: engine.max_context - 5]
    assert outcome(overlapping.generate(prompt, **PLAIN)) == outcome(engine.generate(prompt, **PLAIN))
    (row,) = overlapping.target.batch.read()
    assert row.position == engine.max_context - 2 and queue.ahead[-1]


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gemma3"])
def test_a_needless_row_leaves_the_prefix_cache_as_it_would_be(models, family):
    """The end token fills a page, whose snapshot would replace the one that the next turn can use."""
    options = {"draft": None, "max_batch": 1}
    engines = (
        tiny.core(models[family], device="cpu", **options),
        simulated_engine(models[family], **options)[0],
    )
    settings = {**UNREPEATED, "max_new_tokens": 40, "cache_salt": "whole"}
    tokens = engines[0].generate(IDS[:20], **settings).token_ids
    for length in (47, 48, 49):
        settings |= {"stop_token_ids": [tokens[length - 21]], "cache_salt": str(length)}
        found = []
        for engine in engines:
            text = IDS[:20] + engine.generate(IDS[:20], **settings).token_ids
            assert len(text) == length
            second = engine.generate(text[:-1] + IDS[:5], **settings)
            found.append((outcome(second), second.stats.cached_prompt_tokens))
        assert found[0] == found[1] and found[0][1] == (length - 1) // 16 * 16


def test_logits_that_are_no_numbers_feed_no_invalid_token(tmp_path, target, engine):
    settings = {**UNREPEATED, "max_new_tokens": 8, "speculate": 0}
    tokens = engine.generate([5], **settings).token_ids
    model = tiny.variant(
        target, tmp_path / "model", lambda t: t["model.embed_tokens.weight"][tokens[3]].fill_(math.nan)
    )
    spoilt, queue = simulated_engine(model, draft=None)
    with pytest.raises(ModelError, match="position 5 are NaN"):
        spoilt.generate([5], **settings)
    assert queue.ahead[-1] and spoilt.target.batch.read()[0].token == 0


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("during", ["launch", "read"])
def test_a_failure_with_two_rounds_in_flight_loses_no_token(
    target, engine, monkeypatch, retries, during, error
):
    settings, collector, rounds = {"max_new_tokens": 12, **PLAIN}, Target.collector, []
    expected = [outcome(engine.generate([token], **settings)) for token in (5, 6)]

    def fail():
        raise error

    def failing(*arguments):
        rounds.append(collector(*arguments))
        if len(rounds) != 5:
            return rounds[-1]
        return fail() if during == "launch" else fail

    monkeypatch.setattr(Target, "collector", failing)
    overlapping, outputs = simulated_engine(target, draft=None)[0], ([], [])
    requests = [submit(overlapping, [5 + i], outputs[i].append, **settings) for i in range(2)]
    if error is KeyboardInterrupt:
        with pytest.raises(error):
            overlapping.loop.run_until(lambda: False)
    overlapping.loop.run_until(lambda: all(request.ended for request in requests))
    assert [outcome(chunks[-1].result) for chunks in outputs] == expected
    assert retries == ["ZeroDivisionError"] * (error is ZeroDivisionError)
    retries.clear()


def test_auto_waits_for_each_round_while_drafting_pays(target, draft):
    engine, queue = simulated_engine(target, draft=draft)
    stats = engine.generate([5], max_new_tokens=200, ignore_eos=True).stats
    assert stats.accepted > 70 and not any(queue.ahead)


@pytest.mark.usefixtures("no_history")
def test_auto_launches_ahead_while_drafting_does_not_pay_and_then_drafts_again(target):
    engine, queue = simulated_engine(target, draft="lookup")
    engine.generate([5], max_new_tokens=200, **UNREPEATED)
    # A planned round idles the device for a tenth of a pass, and planning may take 1% of the time.
    assert fmean(queue.ahead[50:]) == pytest.approx(0.9, abs=0.03)
    stats = engine.loop.stepper.planner.stats
    assert stats.costs.current.seconds == pytest.approx(1, rel=0.01)
    assert stats.host.seconds(planned=True, size=1) == pytest.approx(0.1, rel=0.01)
    assert engine.generate([7] * 30, logit_bias={7: 99}, max_new_tokens=200).stats.accepted > 160


def test_a_slow_reader_does_not_count_as_the_planners_time(target):
    engine, queue = simulated_engine(target, draft="lookup")
    for _ in engine.stream([5], max_new_tokens=100, **UNREPEATED):
        queue.now += 50
    host = engine.loop.stepper.planner.stats.host
    assert host.seconds(planned=True, size=1) == pytest.approx(HOST_SECONDS)


def test_lookup_keeps_up_while_the_device_is_busy(target, monkeypatch):
    monkeypatch.setattr("specfast.planning.host.HostCosts.has_budget", False)
    engine, queue = simulated_engine(target, draft="lookup")
    request = submit(engine, IDS[:30], lambda _: None, ignore_eos=True)
    engine.loop.run_until(lambda: len(request.tokens) == 40)
    assert queue.ahead[-1] and request._lookup._automaton.tokens == request.tokens[:-1]


def test_the_stats_have_the_devices_speed_and_no_time_of_the_hosts(target, monkeypatch):
    engine, queue = simulated_engine(target, draft=None)
    monkeypatch.setattr("specfast.engine.clock.time", SimpleNamespace(perf_counter=lambda: queue.now))
    stats = engine.generate([5], max_new_tokens=51, **PLAIN).stats
    assert stats.time_to_first_token == pytest.approx(1 + HOST_SECONDS)
    assert (stats.verify_seconds, stats.host_seconds) == pytest.approx(
        (50, HOST_SECONDS)
    )  # One round waited.


@pytest.mark.parametrize(("pause", "counted"), [(0.25, 0.25), (60, 1)])
def test_the_clock_counts_the_devices_work_between_steps_and_not_a_slow_reader(monkeypatch, pause, counted):
    time = SimpleNamespace(now=0.0, seconds=lambda earlier, later: later - earlier)
    time.perf_counter = time.mark = lambda: time.now
    monkeypatch.setattr("specfast.engine.clock.time", time)
    timeline, clock = Timeline(time, 0), EngineClock(None)
    timeline.begin()
    time.now += 1
    timeline.end("verify")
    with clock.running():
        clock.launch(timeline)
    time.now += pause
    with clock.running():
        clock.finish(timeline)
    assert clock.now() == counted and clock.totals() == (0, 1)
