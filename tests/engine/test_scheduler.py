"""A request's tokens do not depend on what else runs, or on what is cached."""

import itertools
import math
import random
import sys

import pytest

from specfast import AcceptanceHead, ModelError, Tree
from specfast.runtime.block_table import BlockTable
from specfast.runtime.model_runner import ModelRunner
from specfast.runtime.request_state import CacheScope
from specfast.runtime.target import Target
from tests import tiny
from tests.drafters import eager_dflash
from tests.drafters.test_acceptance_head import save_head
from tests.engine.test_exactness import SETTINGS
from tests.tiny import outcome

pytestmark = pytest.mark.usefixtures("overlapping")

IDS = random.Random(0).choices(range(3, 267), k=300)
LONG = {"max_new_tokens": 30, "ignore_eos": True}
PENALIZED = {"frequency_penalty": -0.7}  # A token that was counted once too often would change the text.


@pytest.fixture(scope="module")
def block(tmp_path_factory, target):
    return eager_dflash.save(tmp_path_factory.mktemp("block") / "model", target)


@pytest.fixture
def passes(monkeypatch):
    """Lists each pass that the host lays out: its runner, and the slots of its outputs and other rows."""
    found, upload = [], ModelRunner.upload

    def recording(runner, batch, outputs, others):
        found.append((runner, [row.req_index for row in outputs], [row.req_index for row in others]))
        return upload(runner, batch, outputs, others)

    monkeypatch.setattr(ModelRunner, "upload", recording)
    return found


def churn(engine, solo, rng, modes, steps):
    """Requests with common starts arrive, are read and are dropped. Returns the finished ones' statistics."""
    streams, finished = {}, []
    for _ in range(steps):
        if len(streams) < 7 and rng.random() < 0.3:
            prompt = IDS[: rng.choice([0, 16, 40, 150])] + rng.choices(IDS[:4], k=rng.randrange(1, 40))
            settings = {**rng.choice(SETTINGS), "seed": rng.randrange(99), "logprobs": rng.choice([None, 2])}
            settings |= {"max_new_tokens": rng.randrange(1, 70), "stop_token_ids": [rng.randrange(267)]}
            mode = rng.choice(modes)
            streams[engine.stream(prompt, **settings, **mode)] = prompt, settings, mode
        elif streams:
            stream = rng.choice(list(streams))
            if rng.random() < 0.02:
                stream.close(), streams.pop(stream)
            elif result := next(stream).result:
                prompt, settings, mode = streams.pop(stream)
                alone = solo.generate(
                    prompt, **settings, **(mode if "acceptance" in mode else {"speculate": 0})
                )
                assert outcome(result) == outcome(alone)
                finished.append(result.stats)
    for stream in streams:
        stream.close()
    assert tiny.pages_in_use(engine) == 0
    return finished


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["model", "short model", "block", "lookup"])
@pytest.mark.usefixtures("simulated_clock")
def test_arrivals_cancellations_and_settings_on_a_pool_too_small(target, draft, block, tmp_path, kind, seed):
    modes = [{"speculate": each} for each in (0, 3, 40, "heuristic", "auto", "auto", Tree(12))]
    modes += [{"speculate": each, "acceptance": "rejection"} for each in (2, "heuristic")]
    if "model" in kind:
        modes.append({"speculate": AcceptanceHead(save_head(tmp_path / "head")[0])})
    if kind == "short model":
        draft = tiny.variant(draft, tmp_path / "short", max_position_embeddings=70)
    options = {"draft": {"block": block, "lookup": "lookup"}.get(kind, draft), "device": "cpu"}
    engine = tiny.core(target, max_batch=[8, 3, 2][seed], cache_tokens=[420, 320, 320][seed], **options)
    finished = churn(
        engine, tiny.core(target, prefix_cache=False, **options), random.Random(seed), modes, 700
    )
    assert len(finished) > 12 and any(stats.cached_prompt_tokens for stats in finished)


def test_a_list_shares_the_passes_of_target_and_drafter(target, draft, passes):
    engine = tiny.core(target, draft=draft, max_batch=3, cache_tokens=1000, device="cpu")
    prompts = [IDS[i : i + 9] for i in range(5)]
    results = engine.generate(prompts, speculate=3, **LONG)
    for model in (engine.target, engine.speculator):
        assert max(len(set(outputs)) for runner, outputs, _ in passes if runner is model.runner) == 3
    alone = [engine.generate(prompt, speculate=3, **LONG) for prompt in prompts]
    assert [(outcome(r), r.stats.round_lengths) for r in results] == [
        (outcome(r), r.stats.round_lengths) for r in alone
    ]


def test_small_trees_from_large_blocks(tmp_path, target):
    block = eager_dflash.save(tmp_path / "block", target, block_size=16)
    engine = tiny.core(target, draft=block, cache_tokens=2000, device="cpu")
    assert all(r.stats.drafted for r in engine.generate([[i] for i in range(8)], speculate=Tree(2), **LONG))


def test_a_draft_model_prefills_a_long_prompt_in_chunks_too(target, draft, passes):
    engine = tiny.core(target, draft=draft, cache_tokens=1000, device="cpu")
    stream = engine.stream([5], speculate=0, **LONG)
    next(stream)
    engine.generate(IDS, speculate=2, max_new_tokens=4)
    drafter = engine.speculator.runner
    reads = [i for i, (runner, _, others) in enumerate(passes) if runner is drafter and len(others) > 50]
    assert len(reads) == 3 and all(0 in passes[i + 1][1] for i in reads)


def test_its_own_pages_do_not_count_as_cached(target):
    engine = tiny.core(target, draft=None, device="cpu")
    running = engine.stream([5], **LONG)
    next(running)
    reading = engine.factory.make(IDS[:150], engine.check_settings({"max_new_tokens": 1}))
    engine.loop.submit(reading, (news := []).append)
    next(running), next(running)
    engine.loop.stepper.scheduler.preempt_all()
    engine.loop.run_until(lambda: news)
    assert news[0].result.stats.cached_prompt_tokens == 0


def test_a_sequence_is_preempted_and_gives_the_same_text(target, passes):
    engine = tiny.core(target, draft=None, prefix_cache=False, device="cpu")
    prompts, settings = [IDS[:60], IDS[60:120]], {"max_new_tokens": 200, "ignore_eos": True}
    results = engine.generate(prompts, **settings)
    assert sum(len(others) for *_, others in passes) > 2 * 60 + 100  # it was computed again
    assert [*map(outcome, results)] == [outcome(engine.generate(prompt, **settings)) for prompt in prompts]


def test_a_stream_flows_while_a_long_prompt_is_prefilled(target, passes):
    engine = tiny.core(target, draft=None, cache_tokens=1000, device="cpu")
    stream = engine.stream([5], **LONG)
    next(stream), passes.clear()
    engine.generate(IDS, max_new_tokens=1)
    assert sum(bool(others) for *_, others in passes) == 10
    assert all(0 in outputs and len(others) <= 32 for _, outputs, others in passes)


@pytest.fixture(scope="module")
def long_context(tmp_path_factory, target, draft):
    """Gives a target and a draft model that hold 2,000 tokens."""
    folder = tmp_path_factory.mktemp("long")
    return [
        tiny.variant(model, folder / name, max_position_embeddings=2000)
        for name, model in (("target", target), ("draft", draft))
    ]


@pytest.mark.parametrize("work", ["prefill", "draft prefill", "scoring"])
def test_a_short_request_does_not_wait_out_a_long_prompt(long_context, work):
    engine = tiny.core(long_context[0], draft=long_context[1], cache_tokens=3000, device="cpu")
    settings = engine.check_settings({"max_new_tokens": 3, "speculate": 2 * (work == "draft prefill")})

    def submit(prompt):
        if work == "scoring":
            request = engine.factory.make_scoring(prompt, 0, CacheScope())
        else:
            request = engine.factory.make(prompt, settings)
        engine.loop.submit(request, lambda _: None)
        return request

    long = submit(IDS * 6)
    engine.loop.stepper.step()
    if work == "draft prefill":
        engine.loop.run_until(lambda: long.has_output)
    short = submit(IDS[100:])
    engine.loop.run_until(lambda: short.ended)
    assert not long.ended
    engine.loop.run_until(lambda: long.ended)


def test_a_short_request_overtakes_a_long_one_that_waits_for_pages(long_context):
    engine = tiny.core(long_context[0], draft=None, prefix_cache=False, device="cpu")
    settings = engine.check_settings({"max_new_tokens": 1})
    first, second, short = (engine.factory.make(prompt, settings) for prompt in (IDS * 4, IDS * 4, IDS[:9]))
    for request in (first, second, short):
        engine.loop.submit(request, lambda _: None)
    engine.loop.run_until(lambda: short.ended)
    assert not first.ended and list(engine.loop.stepper.scheduler.waiting) == [second]
    engine.loop.run_until(lambda: second.ended)


def test_short_prompts_do_not_starve_a_long_one(long_context):
    engine = tiny.core(long_context[0], draft=None, cache_tokens=4000, prefix_cache=False, device="cpu")
    settings = engine.check_settings({"max_new_tokens": 1})
    long, *short = (engine.factory.make(prompt, settings) for prompt in (IDS * 2, *[IDS[:100]] * 60))
    for request in (long, *short):
        engine.loop.submit(request, lambda _: None)
    engine.loop.run_until(lambda: long.ended)
    assert 5 < sum(request.ended for request in short) < 30


@pytest.mark.parametrize("kind", ["model", "block"])
def test_a_second_turn_computes_only_what_is_new(target, draft, block, passes, kind):
    options = {"draft": {"model": draft, "block": block}[kind], "device": "cpu"}
    engine, fresh = tiny.core(target, **options), tiny.core(target, prefix_cache=False, **options)
    prompt = IDS[:70] + engine.generate(IDS[:70], speculate=3, **LONG).token_ids + IDS[:9]
    passes.clear()
    second = engine.generate(prompt, speculate=3, **LONG)
    assert second.stats.cached_prompt_tokens == 96
    assert max(len(others) for *_, others in passes) < 9 + 2 * 16  # the drafter's too
    for _ in range(2):
        expected = fresh.generate(prompt, speculate=3, **LONG)
    assert expected.stats.cached_prompt_tokens == 0
    assert (outcome(second), second.stats.round_lengths) == (outcome(expected), expected.stats.round_lengths)


def test_a_block_drafter_takes_no_page_that_lacks_its_context(target, block):
    engine = tiny.core(target, draft=block, device="cpu")
    found = [engine.generate(IDS[:70], speculate=k, **LONG).stats.cached_prompt_tokens for k in (0, 3, 0, 3)]
    assert found == [0, 0, 64, 64]


def test_the_least_recently_used_pages_go_first(target):
    engine = tiny.core(target, draft=None, device="cpu")  # 24 pages

    def cached(first):
        return engine.generate([first, *IDS[:159]], max_new_tokens=1).stats.cached_prompt_tokens

    assert [cached(first) for first in (1, 2, 1, 3, 1)] == [0, 0, 144, 0, 144]
    assert 0 < cached(2) < 144  # its end has gone, and its start is left


def test_equal_prompts_in_one_batch_are_prefilled_once(target):
    engine = tiny.core(target, draft=None, cache_tokens=2000, device="cpu")
    assert [r.stats.cached_prompt_tokens >= 280 for r in engine.generate([IDS] * 3, max_new_tokens=2)] == [
        0,
        1,
        1,
    ]


def test_one_requests_nan_ends_no_other(tmp_path, target, engine):
    expected = engine.generate([5], **LONG).token_ids
    spoilt = min(set(range(6, 267)) - set(expected))
    model = tiny.variant(
        target, tmp_path / "model", lambda t: t["model.embed_tokens.weight"][spoilt].fill_(math.nan)
    )
    engine = tiny.core(model, device="cpu")
    stream = engine.stream([5], **LONG)
    next(stream)
    with pytest.raises(ModelError, match="NaN"):
        engine.generate([spoilt])
    assert list(stream)[-1].result.token_ids == expected


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_shared_pass_that_fails_ends_only_the_request_at_fault(engine, monkeypatch, retries, error):
    expected, collector = outcome(engine.generate([5], **LONG, **PENALIZED)), Target.collector

    def failing(target, requests, *arguments):
        if any(request.prompt == [6] and request.has_output for request in requests):
            raise error
        return collector(target, requests, *arguments)

    monkeypatch.setattr(Target, "collector", failing)
    stream = engine.stream([5], speculate=2, **LONG, **PENALIZED)
    next(stream)
    with pytest.raises(error):
        engine.generate([6], **LONG)
    assert outcome(list(stream)[-1].result) == expected
    assert retries == ["ZeroDivisionError"] * (error is ZeroDivisionError)
    retries.clear()


def test_the_hosts_work_grows_no_faster_than_the_queue(target):
    engine = tiny.core(target, draft=None, device="cpu")

    def lines(prompts):
        counter = itertools.count()

        def trace(*_):
            next(counter)
            return trace

        sys.settrace(trace)
        try:
            engine.generate([[5]] * prompts, max_new_tokens=1)
        finally:
            sys.settrace(None)
        return next(counter)

    lines(8)
    assert lines(800) < 10.5 * lines(80)


def test_scoring_between_rounds_leaves_the_penalties_counts_alone(engine):
    expected = outcome(engine.generate([5], **LONG, **PENALIZED))
    for chunk in engine.stream([5], **LONG, **PENALIZED):  # noqa: B007
        engine.score([7, 8, 9])
    assert outcome(chunk.result) == expected


def test_where_the_device_runs_by_itself_a_round_is_delivered_during_the_next(target, passes, monkeypatch):
    engine, seen = tiny.core(target, draft=None, device="cpu"), []
    request = engine.factory.make([5], engine.check_settings({**LONG, "max_new_tokens": 5}))
    engine.loop.submit(request, lambda _: seen.append(len(passes)))
    engine.loop.run_until(lambda: len(seen) == 5)
    assert seen == ([1, 3, 4, 5, 5] if engine.loop.stepper.queue.asynchronous else [1, 2, 3, 4, 5])


def test_a_needless_round_that_fails_does_not_spoil_a_finished_answer(engine, monkeypatch):
    letters = dict.fromkeys(engine.tokenizer.encode("abcdef", add_special_tokens=False), 50.0)
    settings = {"logit_bias": letters, "presence_penalty": 30, "speculate": 0, "max_new_tokens": 6}
    text, collector = engine.generate([5], **settings).text, Target.collector

    def failing(target, requests, *arguments):
        if requests[0].block_table.num_computed > 3:
            raise MemoryError
        return collector(target, requests, *arguments)

    monkeypatch.setattr(Target, "collector", failing)
    assert engine.generate([5], stop=text[2], **settings).text == text[:2]


@pytest.mark.parametrize("speculate", [0, 3, Tree(20), "auto"])
@pytest.mark.parametrize("kind", ["draft model", "another tokenizer"])
def test_a_shared_prefix_counts_once_for_admission(tmp_path, target, draft, engine, kind, speculate):
    """Alone, each needs 20 of the pool's 64 pages. The drafter's own may run out, which only stops it."""
    if kind == "another tokenizer":
        draft = tiny.save_model(tmp_path, tokenizer=tiny.piece_tokenizer)
    crowded = tiny.core(target, draft=draft, device="cpu", cache_tokens=960)
    prompts = [[*range(5, 245), last] for last in range(7)]
    settings = {"max_new_tokens": 25, "ignore_eos": True}
    stepper = crowded.loop.stepper
    step = stepper.step
    most = []
    stepper.step = lambda: step() or most.append(len(stepper.scheduler.running))
    results = crowded.generate(prompts, speculate=speculate, **settings)
    assert [*map(outcome, results)] == [*map(outcome, engine.generate(prompts, speculate=0, **settings))]
    assert max(most) >= 6 and tiny.pages_in_use(crowded) == 0


def test_a_drafter_without_pages_sits_out(target, draft):
    engine = tiny.core(target, draft=draft, device="cpu")
    pool = engine.speculator.pool
    pool.reserve(others := BlockTable(), (pool.size - 4) * 16)
    assert engine.generate("a" * 200, speculate=3, max_new_tokens=9, ignore_eos=True).stats.drafted == 0
    pool.release(others)
    assert engine.generate("a" * 200, speculate=3, max_new_tokens=9, ignore_eos=True).stats.drafted
