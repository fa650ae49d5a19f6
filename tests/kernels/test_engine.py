"""Whole generations on the Triton back end: in the interpreter, and with `-m gpu` on a device."""

import math
import random
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from specfast import Engine, ModelError, Request, Tree
from specfast.backends.triton.backend import TritonBackend
from specfast.planning.costs import CostModel, PassCosts
from tests import tiny
from tests.drafters import eager_dflash, oracle, test_cross_tokenizer, test_trained
from tests.drafters.test_acceptance_head import lengths_follow_the_rule
from tests.drafters.test_dflash import FEW, SLIDING
from tests.engine import test_hybrid
from tests.kernels.capture import CaptureError, HostReads
from tests.models.test_decoder import transformers_scores
from tests.tiny import outcome

IDS = random.Random(0).choices(range(267), k=150)
SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "frequency_penalty": 0.4, "seed": 5}
COMMON = {"max_new_tokens": 8, "ignore_eos": True}


def graphs_of(engine):
    return engine.target.decoder.backend.graphs.graphs


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param(SAMPLED, marks=pytest.mark.oldest)],
    ids=["greedy", "sampled"],
)
def test_the_references_tokens_in_float32(open_engine, target, draft, settings):
    reference = Engine(target, draft=draft, dtype="float32", device="cpu", backend="reference")
    engine = open_engine(target, draft=draft, dtype="float32", cuda_graphs=False)
    assert engine.backend_name == "triton"
    for mode in ({"speculate": 0}, {"speculate": Tree(5)}, {"speculate": 2, "acceptance": "rejection"}):
        one, other = (each.generate(IDS[:14], **COMMON, **mode, **settings) for each in (engine, reference))
        assert (one.token_ids, one.stats.round_lengths) == (other.token_ids, other.stats.round_lengths)


def test_a_constraint_gives_the_references_tokens(open_engine, target, draft):
    pytest.importorskip("llguidance")
    settings = {"regex": "[a-f]{3}-[0-9]{2,3}", "temperature": 1, "seed": 2}
    reference = Engine(target, draft=None, dtype="float32", device="cpu", backend="reference")
    engine = open_engine(target, draft=draft, dtype="float32")
    found = engine.generate(IDS[:5], speculate=Tree(4), **settings)
    assert found.token_ids == reference.generate(IDS[:5], **settings).token_ids and found.stats.accepted


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dtype": "float32"}, 1e-4),
        ({"dtype": "float32", "quantize": "int8"}, 1e-4),
        ({"dtype": "float16"}, 0.02),
        ({"dtype": "bfloat16"}, 0.1),
        ({"dtype": "bfloat16", "quantize": "int4"}, 0.8),
    ],
    ids=str,
)
def test_scores_stay_close_to_the_references(open_engine, tmp_path, options, error):
    """The bounds are those of the other back ends. int4's grids follow each one's own activations."""
    model = tiny.save_model(tmp_path, tokenizer=None, attention_bias=True, mlp_bias=True)
    quantize = "int8" if options.get("quantize") == "int8" else None
    exact = Engine(model, quantize=quantize, dtype="float32", device="cpu", backend="reference").score(
        IDS[:30]
    )
    found = open_engine(model, **options).score(IDS[:30])
    assert (torch.tensor(found) - torch.tensor(exact)).abs().mean() < error


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family(open_engine, tmp_path, family):
    model = tiny.save_model(tmp_path, tokenizer=None, **tiny.FAMILIES[family])
    engine = open_engine(model, draft=model, dtype="float32", max_context=48)
    result = engine.generate(IDS[:29], speculate=2, max_new_tokens=4, logprobs=0)
    expected = transformers_scores(model, IDS[:29] + result.token_ids)[28:]
    assert_close(torch.tensor([each.logprob for each in result.logprobs]), expected, rtol=0, atol=2e-4)
    assert result.stats.accepted == 2


@pytest.mark.usefixtures("always_planning", "no_history")
def test_speculation_with_graphs_equals_plain_decoding_without(open_engine, target, draft):
    """The same graphs serve requests of other lengths, pages, trees and settings, bit for bit."""
    plain = open_engine(target, draft=None, cuda_graphs=False, dtype="bfloat16")
    engine, accepted = open_engine(target, draft=draft, dtype="bfloat16"), 0
    for pool in tiny.pools(engine):
        for paged in pool.cache.paged:
            paged.keys.fill_(math.nan)
            paged.values.fill_(math.nan)
    holder = engine.stream(IDS[:3], **COMMON)
    next(holder)  # so that the next request gets other pages than the later ones
    for prompt, mode, settings in [
        (IDS[:4], 3, {}),
        (IDS[5:18], Tree(3), SAMPLED),
        (IDS[:123], Tree(20), {"temperature": 0.5, "seed": 1, "logit_bias": {7: 2.0}}),
        (IDS[9:12], 5, {"repetition_penalty": 1.3}),
        (IDS[:3] * 2, "auto", {}),
    ]:
        result = engine.generate(prompt, speculate=mode, logprobs=2, **COMMON, **settings)
        assert outcome(result) == outcome(plain.generate(prompt, logprobs=2, **COMMON, **settings))
        accepted += result.stats.accepted
        holder.close()
    assert accepted > 10 and graphs_of(engine) and tiny.pages_in_use(engine) == 0


@pytest.mark.parametrize("quantize", ["int8", pytest.param("int4", marks=pytest.mark.oldest)])
def test_speculation_equals_plain_decoding_with_quantised_weights(open_engine, target, quantize):
    engine = open_engine(target, draft=target, dtype="bfloat16", quantize=quantize, max_context=32)
    plain, fast = (engine.generate(IDS[:17], speculate=k, logprobs=2, **COMMON) for k in (0, 3))
    assert outcome(fast) == outcome(plain) and fast.stats.accepted


@pytest.mark.usefixtures("always_planning", "no_history")
def test_a_batch_with_a_shared_start_equals_each_alone(open_engine, target, draft):
    plain = open_engine(target, draft=None, cuda_graphs=False, dtype="bfloat16", prefix_cache=False)
    engine = open_engine(target, draft=draft, dtype="bfloat16", cache_tokens=400)
    cases = [
        (IDS[:19], 2, {}),
        (IDS[:18], Tree(3), SAMPLED),
        (IDS[50:53], "auto", {"temperature": 1, "seed": 1}),
    ]
    streams = [
        engine.stream(prompt, speculate=mode, logprobs=1, **COMMON, **more) for prompt, mode, more in cases
    ]
    assert not any(next(stream).result for stream in streams)
    results = [list(stream)[-1].result for stream in streams]
    assert [*map(outcome, results)] == [
        outcome(plain.generate(p, logprobs=1, **COMMON, **m)) for p, _, m in cases
    ]
    assert results[1].stats.cached_prompt_tokens == 16


def test_warmup_captures_every_pass_ahead_and_touches_no_page(open_engine, target, draft, monkeypatch):
    monkeypatch.setattr(TritonBackend, "buckets", (1, 8, 64))
    engine = open_engine(target, draft=draft, dtype="bfloat16")
    stream = engine.stream(IDS[:9], speculate=2, logprobs=1, **COMMON)
    next(stream)
    before = [pool.cache.paged[0].keys.view(torch.int16).clone() for pool in tiny.pools(engine)]
    engine.loop.warm_up()
    assert_close([pool.cache.paged[0].keys.view(torch.int16) for pool in tiny.pools(engine)], before)
    assert len(graphs_of(engine)) == (count := 3 + 3 + 4)  # also for logprobs, uploads and growing trees
    *_, last = stream
    assert outcome(last.result) == outcome(engine.generate(IDS[:9], speculate=0, logprobs=1, **COMMON))
    assert len(graphs_of(engine)) == count


@pytest.mark.parametrize(
    "settings",
    [
        {"speculate": 3, **SAMPLED, "logprobs": 1, "acceptance": "rejection"},
        {"speculate": Tree(5)},
        SAMPLED,
        {"speculate": 0},
    ],
    ids=["chain", "tree", "auto", "plain"],
)
@pytest.mark.usefixtures("always_planning", "no_history")
def test_a_round_is_one_upload_replays_and_one_read(open_engine, target, draft, settings, monkeypatch):
    monkeypatch.setattr(TritonBackend, "buckets", (2, 16))
    engine = open_engine(target, draft=draft, dtype="bfloat16", max_context=64, cache_tokens=200)
    engine.loop.warm_up()
    scheduler, queue, calls = engine.loop.stepper.scheduler, engine.target.decoder.backend.queue, []
    if "speculate" not in settings:  # The planner is told that drafting costs nothing.
        monkeypatch.setattr(CostModel, "observe", lambda *_, **__: None)
        engine.loop.stepper.planner.stats.costs.current = PassCosts(
            1e3, np.ones(512), np.ones(512), np.full(512, 1e-3), np.full(25, -7.0)
        )
    for prompt in (IDS[:14], IDS[20:22]):
        request = engine.factory.make(prompt, engine.check_settings({**settings, "ignore_eos": True}))
        engine.loop.submit(request, calls.append)
    while len(calls) < 4:  # By then the drafter has read both prompts.
        engine.loop._step()
    for name in ("_scatter", "download"):
        monkeypatch.setattr(queue, name, Mock(wraps=getattr(queue, name)))
    monkeypatch.setattr("specfast.models.decoder.Decoder.forward", lambda *_: pytest.fail("not a replay"))
    with HostReads(pytest.fail):
        engine.loop._step(), engine.loop._step()
    assert queue._scatter.call_count == queue.download.call_count == 2
    drafts = settings.get("speculate") != 0
    assert [request.output.stats.drafted > 0 for request in scheduler.running] == [drafts, drafts]


def test_rounds_that_are_launched_ahead_give_the_same_bits_and_compile_nothing(
    open_engine, target, monkeypatch
):
    monkeypatch.setattr(TritonBackend, "buckets", (2, 16))
    engine = open_engine(target, draft=None, dtype="bfloat16", max_context=64, cache_tokens=400)
    engine.loop.warm_up()
    backend = engine.target.backend
    graphs = len(graphs_of(engine))
    requests = [
        Request(IDS[:length], max_new_tokens=tokens, logprobs=1, ignore_eos=True, **SAMPLED)
        for length, tokens in ((3, 3), (14, 5))
    ]
    monkeypatch.setattr(engine.target, "feed_tokens", feed := Mock(wraps=engine.target.feed_tokens))
    ahead = engine.generate(requests)
    assert {0: 1} in [call.args[0] for call in feed.call_args_list]  # The second has taken the first's row.
    backend.queue.asynchronous = False
    assert [*map(outcome, ahead)] == [*map(outcome, engine.generate(requests))]
    assert len(graphs_of(engine)) == graphs


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("read", [int, torch.Tensor.tolist, torch.nonzero, lambda count: torch.tensor([1])])
def test_the_stand_in_catches_a_planted_host_read(open_engine, target, read, monkeypatch):
    embed = pytest.importorskip("specfast.kernels.embed")
    launch, count = embed.launch, torch.tensor([1])
    monkeypatch.setattr(embed, "launch", lambda *given, **more: (read(count), launch(*given, **more)))
    with pytest.raises(CaptureError):
        open_engine(target, draft=None).generate([5])


def test_a_planted_python_scalar_changes_the_text(open_engine, target, monkeypatch):
    """The position that keys the noise comes from Python, which is right only without graphs."""
    accept, position = pytest.importorskip("specfast.kernels.accept").accept, [0]

    def planted(scratch, logits, batch, sampler):
        batch.rows[:, -1].fill_(position[0])
        accept(scratch, logits, batch, sampler)

    def tokens(**options):
        position[0], found = 1, []
        engine = open_engine(target, draft=None, dtype="bfloat16", **options)
        engine.loop.stepper.queue.asynchronous = False  # Each chunk then comes before the next round.
        for chunk in engine.stream([5], temperature=5, seed=0, max_new_tokens=3):
            found += chunk.token_ids
            position[0] += 1
        return found

    expected = tokens()
    monkeypatch.setattr("specfast.kernels.accept.accept", planted)
    assert tokens(cuda_graphs=False) == expected != tokens()


def test_a_block_drafters_logits_through_graphs(open_engine, target, tmp_path):
    block = eager_dflash.save(tmp_path / "block", target, **SLIDING)
    engine = open_engine(target, draft=block, dtype="float32", max_context=128)

    def sees(layer, behind):
        return (behind >= 0) & (behind < 9) | (layer == 1)

    chunks = eager_dflash.check(engine, block, target, IDS[:10], 3, sees, speculate=Tree(7), **FEW)
    assert any(any(chunk.from_draft) for chunk in chunks)


@pytest.mark.parametrize("kind", ["EAGLE-3", "DSpark", pytest.param("DFlash2", marks=pytest.mark.oldest)])
def test_a_trained_drafters_children_through_graphs(open_engine, tmp_path, kind):
    small = oracle.save_target(tmp_path / "small")
    folder, expected = test_trained.save(kind, tmp_path / "drafter", small)
    engine = open_engine(small, draft=folder, dtype="float32", max_context=64)
    assert oracle.check(engine, expected, Tree(4), 2, oracle.PROMPT[:3])[1] > 0


def test_a_drafter_with_another_tokenizer(open_engine, tmp_path, target):
    twin = test_cross_tokenizer.renumbered(target, tmp_path / "twin")
    engine = open_engine(target, draft=twin, dtype="float32", max_context=64)
    settings = {**COMMON, **SAMPLED, "logit_bias": test_cross_tokenizer.letters(engine)}
    plain, fast = (engine.generate("one", speculate=k, **settings) for k in (0, 3))
    assert outcome(fast) == outcome(plain) and fast.stats.round_lengths == [4, 3]


def test_an_acceptance_head(open_engine, target, draft, tmp_path, monkeypatch):
    engine = open_engine(target, draft=draft, dtype="float32", max_context=64)
    assert min(lengths_follow_the_rule(engine, draft, tmp_path / "head", monkeypatch, 2, 0.5, (2, 6), 3)) < 6


def test_a_head_too_wide_is_refused(open_engine, tmp_path, target):
    with pytest.raises(ModelError, match=r"head_dim of 514.*at most 512"):
        open_engine(tiny.variant(target, tmp_path / "wide", head_dim=514))


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma3"])
def test_trees_and_prefixes_with_recurrent_or_sliding_layers(open_engine, tmp_path, draft, family):
    model = tiny.save_model(tmp_path, **test_hybrid.MODELS[family], max_position_embeddings=3000)
    engine = open_engine(model, draft=draft, dtype="float32", max_batch=1)
    settings = {**test_hybrid.FEW, "seed": 0, "max_new_tokens": 5}
    plain, fast = (engine.generate(IDS[:40], speculate=each, **settings) for each in (0, Tree(5)))
    assert outcome(fast) == outcome(plain) and fast.stats.accepted and fast.stats.cached_prompt_tokens == 32
    expected = transformers_scores(model, IDS[:40] + plain.token_ids)[39:]
    assert_close(torch.tensor([each.logprob for each in plain.logprobs]), expected, rtol=0, atol=2e-4)
    assert engine.target.pool.side_pools
