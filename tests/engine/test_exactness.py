"""Speculation never changes the output."""

import itertools
import math
import random

import pytest

from specfast import Tree
from tests import tiny
from tests.tiny import outcome

SPECULATE = [1, 4, 63, "heuristic", "auto", Tree(1), Tree(7), Tree(63)]
SETTINGS = [
    {},
    {"temperature": 0.8},
    {"temperature": 1.2, "top_k": 12, "top_p": 0.9, "min_p": 0.02},
    {"repetition_penalty": 1.5, "presence_penalty": 0.3, "frequency_penalty": 0.4},
    {"temperature": 0.5, "frequency_penalty": -0.3, "logit_bias": {7: 3.0, 266: 4.0, 40: -math.inf}},
]
PROMPT = "one, two; one, two; one"


def assert_exact(engine, prompt=PROMPT, speculate=SPECULATE, length=70):
    """Returns how many drafted tokens were accepted, and how many were not."""
    accepted = drafted = 0
    for seed, settings in enumerate(SETTINGS):
        settings = {"max_new_tokens": length, "seed": seed, "ignore_eos": True, "logprobs": 2, **settings}
        plain = engine.generate(prompt, speculate=0, **settings)
        for mode in speculate:
            result = engine.generate(prompt, speculate=mode, **settings)
            assert outcome(result) == outcome(plain), (mode, settings)
            accepted, drafted = accepted + result.stats.accepted, drafted + result.stats.drafted
    assert tiny.pages_in_use(engine) == 0
    return accepted, drafted - accepted


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}],
    ids=str,
)
def test_with_a_draft_model(target, draft, options):
    assert min(assert_exact(tiny.core(target, draft=draft, device="cpu", **options))) > 300


@pytest.mark.usefixtures("always_planning", "no_history")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_as_target_and_as_drafter(tmp_path, family):
    target = tiny.save_model(tmp_path / "target", tokenizer=None, **tiny.FAMILIES[family])
    draft = tiny.variant(target, tmp_path / "draft", tiny.blur)
    for quantize in (None, "int4"):
        engine = tiny.core(target, draft=draft, device="cpu", quantize=quantize)
        assert min(assert_exact(engine, list(range(5, 19)), [4, Tree(20), "auto"], length=40)) > 30
    prompt = [5] * (engine.max_context - 3)  # learned positions end there
    assert outcome(engine.generate(prompt, speculate=9)) == outcome(engine.generate(prompt, speculate=0))


@pytest.mark.parametrize("family", tiny.MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, family):
    target = tiny.save_model(tmp_path / "target", tokenizer=None, **tiny.MULTIMODAL[family])
    engine = tiny.core(target, draft=tiny.variant(target, tmp_path / "draft", tiny.blur), device="cpu")
    assert min(assert_exact(engine, list(range(5, 19)), [4, Tree(20)], length=20)) > 30


@pytest.mark.usefixtures("always_planning", "no_history")
def test_with_lookup(target):
    assert min(assert_exact(tiny.core(target, draft="lookup", device="cpu"))) > 50


@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_with_drafts_from_earlier_answers(target, draft, drafter, simulated_clock):
    """Each plain answer is in the history by the time that it is asked for again."""
    engine = tiny.core(target, draft=draft if drafter == "model" else drafter, device="cpu")
    accepted, _ = assert_exact(engine, speculate=["auto"])
    assert accepted > 300  # The answers have 350 tokens.


def test_while_the_planner_runs_out_of_budget_now_and_then(target, draft, monkeypatch, simulated_clock):
    engine = tiny.core(target, draft=draft, device="cpu")
    budgets = itertools.cycle([False, False, True, False, True, True])
    monkeypatch.setattr("specfast.planning.host.HostCosts.out_of_budget", lambda host, now: next(budgets))
    settings = {"max_new_tokens": 60, "logit_bias": {7: 99}, "logprobs": 1}
    result = engine.generate([7] * 30, **settings)
    assert outcome(result) == outcome(engine.generate([7] * 30, speculate=0, **settings))
    assert 1 in result.stats.round_lengths and result.stats.accepted


@pytest.mark.parametrize("vocabulary", [260, 300])
def test_with_a_vocabulary_padded_differently(tmp_path, target, vocabulary):
    draft = tiny.variant(target, tmp_path / "draft", tiny.resize(vocabulary), vocab_size=vocabulary)
    engine = tiny.core(target, draft=draft, device="cpu")
    assert assert_exact(engine, speculate=[4, Tree(7)])[0] > 100
    assert (
        engine.generate([266], temperature=1, seed=0, acceptance="rejection", ignore_eos=True).stats.accepted
        > 50
    )


@pytest.mark.parametrize("context", [1, 2, 5, 33])
def test_with_a_draft_model_of_a_shorter_context(tmp_path, target, context):
    draft = tiny.variant(target, tmp_path / "draft", max_position_embeddings=context)
    assert min(assert_exact(tiny.core(target, draft=draft, device="cpu"), length=50)) > 0


def test_with_a_draft_model_that_gives_nan(tmp_path, target):
    draft = tiny.variant(target, tmp_path / "draft", lambda t: t["model.norm.weight"].fill_(math.nan))
    assert assert_exact(tiny.core(target, draft=draft, device="cpu"), length=20)[1] > 0


def test_the_reference_back_end_gives_the_same_tokens_in_float32(target, draft):
    cpu, reference = (
        tiny.core(target, draft=draft, dtype="float32", device="cpu", backend=b) for b in ("cpu", "reference")
    )
    for settings in SETTINGS:
        for mode in ({"speculate": 0}, {"speculate": Tree(7)}, {"speculate": 3, "acceptance": "rejection"}):
            one, other = (
                e.generate(PROMPT, max_new_tokens=25, seed=3, **mode, **settings) for e in (cpu, reference)
            )
            assert (one.token_ids, one.stats.round_lengths) == (other.token_ids, other.stats.round_lengths)


def test_free_pages_full_of_nan(engine):
    for mode in (0, 4, Tree(20)):
        expected = engine.generate(PROMPT, max_new_tokens=60, speculate=mode)
        for pool in tiny.pools(engine):
            for paged in pool.cache.paged:
                paged.keys.fill_(math.nan)
                paged.values.fill_(math.nan)
        result = engine.generate(PROMPT, max_new_tokens=60, speculate=mode)
        assert (outcome(result), result.stats.round_lengths) == (
            outcome(expected),
            expected.stats.round_lengths,
        )


@pytest.fixture(scope="module")
def oracle(target):
    """Drafts with the target itself, so that every draft is accepted whole."""
    return tiny.core(target, draft=target, dtype="float32", device="cpu")


@pytest.mark.parametrize("mode", [7, Tree(20), "heuristic"])
def test_an_end_at_every_offset_of_a_draft(oracle, mode, overlapping):
    letters = dict.fromkeys(
        oracle.tokenizer.encode("abcdefghijklmnopqrstuvwxyz", add_special_tokens=False), 30.0
    )
    common = {"logit_bias": letters, "presence_penalty": 20, "logprobs": 1}  # each letter once
    whole = oracle.generate(PROMPT, max_new_tokens=20, speculate=mode, **common)
    assert len(set(whole.text)) == 20 and max(whole.stats.round_lengths) > 2
    for at in range(19):
        for end, tokens, text, reason in [
            ({"stop_token_ids": [whole.token_ids[at]]}, at + 1, at, "stop"),
            ({"stop": whole.text[at : at + 2]}, at + 2, at, "stop"),
            ({"max_new_tokens": at + 1}, at + 1, at + 1, "length"),
        ]:
            for speculate in (0, mode):
                result = oracle.generate(PROMPT, speculate=speculate, **common, **end)
                expected = whole.token_ids[:tokens], whole.text[:text], whole.logprobs[:tokens], reason
                assert outcome(result) == expected
                assert sum(result.stats.round_lengths) == tokens - 1


def test_the_models_end_token_inside_a_draft(oracle):
    common = {"temperature": 1, "logit_bias": {tiny.EOS: 3.5}}
    inside = 0
    for seed in range(20):
        *_, last = oracle.stream(PROMPT, seed=seed, speculate=9, **common)
        assert outcome(last.result) == outcome(oracle.generate(PROMPT, seed=seed, speculate=0, **common))
        inside += (
            last.token_ids[-1] == tiny.EOS and last.from_draft[-1] and last.result.finish_reason == "stop"
        )
    assert inside > 5


@pytest.mark.parametrize("room", [1, 2, 17])
def test_up_to_the_last_position_of_the_context(engine, room):
    prompt = random.Random(room).choices(range(267), k=engine.max_context - room)
    plain = engine.generate(prompt, speculate=0, ignore_eos=True)
    assert (len(plain.token_ids), plain.finish_reason) == (room, "length")
    for mode in SPECULATE:
        assert outcome(engine.generate(prompt, speculate=mode, ignore_eos=True)) == outcome(plain)


def test_nan_off_the_path_or_after_the_end_is_no_error(tmp_path, target, engine, overlapping):
    tokens = engine.generate(PROMPT, max_new_tokens=5).token_ids
    unused = sorted(set(range(267)) - {*engine.tokenizer.encode(PROMPT), *tokens[:-1]})

    def spoil(tensors):
        tensors["model.embed_tokens.weight"][unused] = math.nan

    spoilt = tiny.core(tiny.variant(target, tmp_path / "model", spoil), draft=target, device="cpu")
    for mode in (9, Tree(40)):
        assert spoilt.generate(PROMPT, speculate=mode, stop_token_ids=tokens[-1:]).token_ids == tokens
