"""Draft models with recurrent layers. Their state must follow the accepted tokens, and only those."""

import random
from itertools import pairwise

import pytest
import torch

from specfast import CapacityError, Engine, Request, Tree
from tests import tiny
from tests.drafters import oracle
from tests.drafters.test_cross_tokenizer import letters, merging_tokenizer, renumbered
from tests.engine.test_hybrid import FEW, assert_trees_are_exact
from tests.models.test_decoder import IDS
from tests.tiny import outcome

QWEN = tiny.RECURRENT["qwen3.5"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("recurrent"), **QWEN)


def count_rows(engine):
    """Returns a list that gets the rows of each of the drafter's first passes and prefill chunks."""
    rows, run = [], engine.speculator.run
    engine.speculator.run = lambda inputs: rows.append(run(inputs)) or rows[-1]
    return rows


@pytest.mark.parametrize("backend", ["cpu", tiny.slow("reference")])
def test_each_nodes_children_are_those_of_transformers(tmp_path, backend):
    target = oracle.save_target(tmp_path / "target")
    folder = tiny.save_model(tmp_path / "drafter", 3, None, vocab_size=oracle.VOCABULARY, **QWEN)
    drafter = oracle.load_target(folder)

    def expected(text, _):
        return lambda path: drafter(torch.tensor([text + path])).logits[0, -1]

    engine = tiny.core(target, draft=folder, dtype="float32", device="cpu", backend=backend, max_batch=2)
    accepted, deepest = oracle.check(engine, expected, Tree(24), 5, oracle.PROMPT[:25])
    assert accepted > 1 and deepest > 1


@pytest.mark.parametrize("acceptance", ["match", "rejection"])
def test_as_its_own_drafter_it_is_always_right_and_reads_no_token_twice(model, acceptance):
    engine = tiny.core(model, draft=model, dtype="float32", device="cpu")
    rows = count_rows(engine)
    settings = {"temperature": 1, "seed": 1, "acceptance": acceptance, "ignore_eos": True, "speculate": 6}
    first = engine.generate(IDS[:100], max_new_tokens=57, **settings)
    assert first.stats.round_lengths == [7] * 8
    assert sum(rows) == 101 + 7 * 2  # A round leaves the last drafted token unread, and adds the target's.

    # A second turn resumes from a snapshot within the answer, which a commit of drafted nodes has taken.
    rows.clear()
    second = engine.generate([*IDS[:100], *first.token_ids, 9], max_new_tokens=15, **settings)
    assert second.stats.round_lengths == [7, 7]
    assert rows[0] == 159 - 144


@pytest.mark.slow
def test_a_batch_with_preemption_drafts_as_each_request_alone(model, tmp_path):
    blurred = tiny.variant(model, tmp_path / "blurred", tiny.blur)
    engine = tiny.core(model, draft=blurred, device="cpu", cache_tokens=400, max_batch=3)
    alone = Engine(model, draft=blurred, device="cpu", max_batch=1, prefix_cache=False)
    rng = random.Random(0)
    releases, release = [], engine.speculator.pool.release
    engine.speculator.pool.release = lambda table: releases.append(release(table))
    for _ in range(2):
        prompts = [IDS[: rng.choice([1, 40, 60])] + rng.choices(IDS, k=rng.choice([0, 9])) for _ in range(5)]
        cases = [
            {"speculate": rng.choice([5, Tree(9), Tree(30)]), "seed": seed, "max_new_tokens": 80, **FEW}
            for seed in range(5)
        ]
        results = engine.generate([Request(each, **case) for each, case in zip(prompts, cases, strict=True)])
        for prompt, case, result in zip(prompts, cases, results, strict=True):
            expected = alone.generate(prompt, **case)
            assert outcome(result) == outcome(expected)
            assert result.stats.round_lengths == expected.stats.round_lengths
    assert len(releases) > 10  # Some requests were preempted before they ended.
    assert tiny.pages_in_use(engine) == 0


def test_it_changes_no_token_of_any_target(target, model, overlapping):
    assert_trees_are_exact(tiny.core(target, draft=model, device="cpu", max_batch=2))


def test_through_text_it_is_as_right_as_with_the_targets_tokens(model, tmp_path):
    engine = tiny.core(model, draft=renumbered(model, tmp_path / "other"), dtype="float32", device="cpu")
    rows = count_rows(engine)
    result = engine.generate("hello", max_new_tokens=41, speculate=4, logit_bias=letters(engine))
    assert result.stats.round_lengths == [5] * 8
    assert rows[1:] == [2] * 7


@pytest.mark.parametrize("speculate", [3, "auto"])
def test_through_text_it_never_takes_a_token_back(target, tmp_path, speculate):
    """Its tokenizer would merge new letters with the last ones, and has nothing for the token 0."""
    folder = tiny.save_model(tmp_path, 7, merging_tokenizer, **QWEN)
    engine = tiny.core(target, draft=folder, dtype="float32", device="cpu", max_batch=1, prefix_cache=False)
    speculator, positions = engine.speculator, []
    run = speculator.run

    def recording(inputs):
        positions.append((inputs[0].block_table.num_computed, list(inputs[0].tokens)))
        return run(inputs)

    speculator.run = recording
    bias = letters(engine, "abc") | {0: 50.0}
    settings = {"max_new_tokens": 60, "temperature": 3, "seed": 0, "logit_bias": bias}
    result = engine.generate("hello", speculate=speculate, **settings)
    assert outcome(result) == outcome(engine.generate("hello", speculate=0, **settings))
    assert 0 in result.token_ids and (speculate == "auto" or len(positions) > 10)
    for (_, read), (computed, text) in pairwise(positions):
        assert computed == 0 or (computed >= len(read) and text[: len(read)] == read)


def test_its_states_are_sized_before_loading(tmp_path, target, monkeypatch):
    wide = {"linear_num_value_heads": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    folder = tiny.save_model(tmp_path, **(QWEN | wide))
    monkeypatch.setattr("specfast.utils.machine.free_memory", lambda _: 540 << 20)
    with pytest.raises(CapacityError, match="draft='lookup'"):
        Engine(target, draft=folder, device="cpu")
    assert Engine(target, draft=folder, device="cpu", max_batch=1).generate("a", max_new_tokens=3).token_ids
