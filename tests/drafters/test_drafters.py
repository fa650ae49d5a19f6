"""Equal output cannot show a miswired drafter, which is only right less often. These tests do."""

import pytest

from specfast import Engine, Tree
from specfast.drafters.lookup import Lookup
from specfast.drafters.model import ModelDrafter
from tests import tiny


@pytest.mark.parametrize(
    ("tokens", "match", "guess"),
    [
        ([1], 0, []),
        ([1, 2, 3], 0, []),
        ([1, 2, 3, 4, 5, 6, 1], 1, [2, 3, 4, 5]),
        ([1, 2, 7, 7, 7, 7, 3, 2, 8, 1, 2], 2, [7, 7, 7, 7]),  # the longest, not the latest
        ([1, 5, 1, 6, 7, 8, 9, 1], 1, [6, 7, 8, 9]),  # among equals, the latest
        ([9, 1, 2, 1, 2], 2, [1, 2, 1, 2]),
        ([0xD800, 200_000, 0xD800], 1, [200_000, 0xD800] * 2),
    ],
)
def test_lookup(tokens, match, guess):
    assert (Lookup(tokens).match(), Lookup(tokens).chain(4).tokens) == (match, guess)


def test_lookup_follows_the_output():
    tokens = [1, 2]
    lookup = Lookup(tokens)
    assert not lookup.chain(2).tokens
    tokens += [3, 4, 5, 3]
    assert lookup.chain(2).tokens == [4, 5]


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
    trees, tree = [], ModelDrafter.tree

    def recording(self, *limits):
        trees.append((list(self._tokens), limits, tree(self, *limits)))
        return trees[-1][2]

    monkeypatch.setattr(ModelDrafter, "tree", recording)
    engine.generate("hello", max_new_tokens=80, speculate=Tree(nodes), ignore_eos=True)
    assert len(trees[0][2].tokens) == nodes
    for tokens, limits, found in trees:
        fresh = ModelDrafter(engine._scheduler.models[1], tokens, 0)
        assert tree(fresh, *limits) == found
        fresh.close()


def test_larger_trees_gain_more(engine):
    def rounds(mode):
        results = engine.generate(["a", "bc", "def"], max_new_tokens=150, speculate=mode, ignore_eos=True)
        return sum(result.stats.target_calls for result in results)

    assert rounds(Tree(40)) < rounds(Tree(8)) < rounds(2) < rounds(0)
