"""Equal output cannot show a miswired drafter, which is only right less often. These tests do."""

import math

import pytest

from specfast import Tree
from specfast.drafters.kinds.draft_model import DraftModelProposer
from specfast.engine.request import EngineRequest
from specfast.runtime.block_table import BlockTable
from specfast.runtime.request_state import RequestState
from specfast.settings import Settings
from tests import tiny


@pytest.mark.parametrize("acceptance", ["match", "rejection"])
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1, "top_k": 30, "frequency_penalty": 1, "logit_bias": {9: 2}}]
)
def test_the_target_as_its_own_drafter_is_always_right(target, acceptance, settings):
    engine = tiny.core(target, draft=target, dtype="float32", device="cpu")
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
    lengths, begin = [], DraftModelProposer.begin
    monkeypatch.setattr(
        DraftModelProposer, "begin", lambda self, depth: lengths.append(depth) or begin(self, depth)
    )
    stranger = tiny.save_model(tmp_path / "stranger", seed=5)
    tiny.core(target, draft=stranger).generate(
        "hello", max_new_tokens=30, speculate="heuristic", ignore_eos=True
    )
    assert lengths[:13] == [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 1, 1, 1]

    long = tiny.variant(target, tmp_path / "long", max_position_embeddings=1400)
    engine = tiny.core(long, draft=long, dtype="float32", device="cpu")
    stats = engine.generate("hello", max_new_tokens=1300, speculate="heuristic", ignore_eos=True).stats
    assert stats.round_lengths[25:30] == [61, 63, 64, 64, 64]


@pytest.mark.parametrize("nodes", [3, 12, 63])
def test_a_drafter_with_a_history_proposes_what_a_fresh_one_does(engine, monkeypatch, nodes):
    """Its cache must hold the accepted tokens, whichever branch they were on."""
    trees, take = [], EngineRequest.take

    def recording(request, verified, bounds):
        batch = engine.target.decoder.batch
        shape = [row.ancestors for row in batch.read()[: 1 + verified.drafted]]
        trees.append((list(request.tokens), shape, batch.drafts[0, 1 : len(shape)].tolist()))
        return take(request, verified, bounds)

    monkeypatch.setattr(EngineRequest, "take", recording)
    engine.generate("hello", max_new_tokens=100, speculate=Tree(nodes), ignore_eos=True)
    early = [tree for tree in trees[1:] if len(tree[0]) < 80]
    assert {len(tokens) for *_, tokens in early} == {nodes}
    for text, *expected in early:
        trees.clear()
        stream = engine.stream(text[:-1], speculate=Tree(nodes), ignore_eos=True)
        next(stream), next(stream), stream.close()
        assert trees[1] == (text, *expected)


def drafter_of(engine, tokens):
    request = RequestState([], Settings())
    request.tokens = tokens
    proposer = engine.speculator.proposer(request, BlockTable())
    proposer.sync()
    return proposer


def test_a_drafter_skips_what_it_may_not_catch_up_on(engine):
    def ranking(drafter, rows=math.inf):
        drafter.sync()
        drafter.begin(5, rows)
        rows, trees = engine.speculator.run([drafter.first_pass(5, 0)]), engine.target.trees
        return (trees.tokens[0].tolist(), trees.scores[0].tolist()), rows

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
