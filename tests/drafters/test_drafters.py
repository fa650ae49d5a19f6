"""Equal output cannot show a miswired drafter, which is only right less often. These tests do."""

import math
import random
from types import SimpleNamespace

import pytest

from specfast import Engine, Tree
from specfast.drafters.base import finish
from specfast.drafters.lookup import Repeats
from specfast.drafters.model import ModelDrafter
from specfast.planning.fixed import FixedRule
from specfast.planning.guesses import likeliest_tree
from specfast.settings import Settings
from tests import tiny


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 6, 1], [2, 3, 4, 5]),
        ([1, 2, 7, 7, 7, 7, 3, 2, 8, 1, 2], [7, 7, 7, 7]),  # the longest, not the latest
        ([1, 5, 1, 6, 7, 8, 9, 1], [6, 7, 8, 9]),  # among equals, the latest
        ([9, 1, 2, 1, 2], [1, 2, 1, 2]),
    ],
)
def test_lookup(tokens, guess):
    assert finish(FixedRule(4, tokens, None).draft(9)).tokens == guess


@pytest.mark.parametrize("letters", [1, 2, 3, 10])
def test_the_longest_repeated_ending_equals_a_search(letters):
    rng, repeats, text = random.Random(letters), Repeats(), b""
    for _ in range(400):
        text += bytes([rng.randrange(letters)])
        repeats.add(text[-1])
        assert repeats.match == max(n for n in range(len(text)) if text[len(text) - n :] in text[:-1])
        assert text[len(text) - repeats.match :] + bytes(repeats.sequel(1)) in text


@pytest.mark.parametrize("letters", [1, 2, 1000])
def test_the_work_for_a_token_does_not_grow_with_the_text(letters):
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    rng, repeats = random.Random(0), Repeats()
    repeats._moves = Counting(repeats._moves)
    for _ in range(20_000):
        repeats.add(rng.randrange(letters))
    assert 20_000 < repeats._moves.reads < 15 * 20_000


def test_lookup_follows_the_output():
    tokens = [1, 2]
    lookup = FixedRule(2, tokens, None)
    assert not finish(lookup.draft(9)).tokens
    tokens += [3, 4, 5, 3]
    assert finish(lookup.draft(9)).tokens == [4, 5]


@pytest.mark.parametrize("acceptance", ["match", "rejection"])
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1, "top_k": 30, "frequency_penalty": 1, "logit_bias": {9: 2}}]
)
def test_the_target_as_its_own_drafter_is_always_right(target, acceptance, settings):
    engine = Engine(target, draft=target, dtype="float32", device="cpu")
    common = {"ignore_eos": True, "acceptance": acceptance, "seed": 1, **settings}
    stats = engine.generate("hello", max_new_tokens=54, speculate=4, **common).stats
    assert (stats.round_lengths, stats.drafted, stats.accepted, stats.target_calls) == (
        [5] * 10 + [3],
        42,
        42,
        12,
    )
    for _ in range(2):  # it starts afresh with each request
        stats = engine.generate("hello", max_new_tokens=57, speculate="heuristic", **common).stats
        assert stats.round_lengths == [11, 13, 15, 17]


def test_the_heuristic_stays_within_its_bounds(tmp_path, target, monkeypatch):
    lengths, chain = [], ModelDrafter.chain
    monkeypatch.setattr(
        ModelDrafter, "chain", lambda self, length: lengths.append(length) or chain(self, length)
    )
    stranger = tiny.save_model(tmp_path / "stranger", seed=5)
    Engine(target, draft=stranger).generate(
        "hello", max_new_tokens=30, speculate="heuristic", ignore_eos=True
    )
    assert lengths[:13] == [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 1, 1, 1]

    long = tiny.variant(target, tmp_path / "long", max_position_embeddings=1400)
    engine = Engine(long, draft=long, dtype="float32", device="cpu")
    stats = engine.generate("hello", max_new_tokens=1300, speculate="heuristic", ignore_eos=True).stats
    assert stats.round_lengths[25:30] == [61, 63, 64, 64, 64]


@pytest.mark.parametrize("nodes", [3, 12, 63])
def test_a_drafter_with_a_history_proposes_what_a_fresh_one_does(engine, monkeypatch, nodes):
    """Its cache must hold the accepted tokens, whichever branch they were on."""
    trees = []

    def recording(drafter, *limits):
        trees.append((list(drafter._request.tokens), limits, (yield from likeliest_tree(drafter, *limits))))
        return trees[-1][2]

    monkeypatch.setattr("specfast.planning.fixed.likeliest_tree", recording)
    engine.generate("hello", max_new_tokens=80, speculate=Tree(nodes), ignore_eos=True)
    assert len(trees[0][2].tokens) == nodes
    for tokens, limits, found in trees:
        fresh = drafter_of(engine, tokens)
        assert finish(likeliest_tree(fresh, *limits), fresh._model.run) == found
        fresh.release()


def drafter_of(engine, tokens):
    return ModelDrafter(
        engine._scheduler.models[1], SimpleNamespace(tokens=tokens, settings=Settings(), lane=0)
    )


def test_a_drafter_skips_what_it_may_not_catch_up_on(engine):
    def ranking(drafter, rows=math.inf):
        drafter.begin(5, rows)
        found = finish(drafter.rank([()]), drafter._model.run)
        drafter.advance(0)
        return found, drafter.last_rows

    def fresh(tokens):
        drafter = drafter_of(engine, tokens)
        found, _ = ranking(drafter)
        drafter.release()
        return found

    engine.generate("hello", max_new_tokens=3, speculate=1, seed=0)  # sets the sampler, and warms the pass
    tokens = list(range(100))
    drafter = drafter_of(engine, tokens)
    first = ranking(drafter, 20)
    tokens += range(100, 130)
    second = ranking(drafter, 10)
    tokens.append(7)
    third, last = ranking(drafter, 50), (tokens.append(8), ranking(drafter, 80))[1]
    drafter.release()
    seen = [0, 1, 2, 3, *range(84, 100)]
    assert first == (fresh(seen), 20)
    assert second == (fresh([*seen, *range(120, 130)]), 10)
    assert third == (fresh([*seen, *range(120, 130), 7]), 1)
    assert last == (fresh(tokens[:4] + tokens[-76:]), 80)  # twice as much is worth a fresh start


def test_larger_trees_gain_more(engine):
    def rounds(mode):
        results = engine.generate(["a", "bc", "def"], max_new_tokens=150, speculate=mode, ignore_eos=True)
        return sum(result.stats.target_calls for result in results)

    assert rounds(Tree(40)) < rounds(Tree(8)) < rounds(2) < rounds(0)
