"""The ops of trained drafters, and `propose` for another tokenizer, against values worked out here."""

import math

import pytest
import torch
from torch.testing import assert_close

from specfast.backends.state import OFF_PATH, PAGE, HiddenCache
from specfast.runtime.tree import committed_rows
from tests.backends.helpers import activations, count, make_batch, one_rounding, poisoned, tree_rows
from tests.backends.test_sampling import make_sampler, propose

TREE = [0, 0, 2, 1]  # These are the parents of nodes 1 to 4.


def test_hidden_states_go_to_their_positions_and_come_back_for_their_children(backend):
    cache = HiddenCache(poisoned(5 * PAGE, 2087), torch.tensor([[4, 0], [3, 1]], dtype=torch.int32))
    expected, x, drafted = cache.states.clone(), activations(backend, 8, 2087), activations(backend, 8, 2087)
    batch = make_batch(tree_rows(TREE, 14, 1), committed_rows([0] * 9, 5, 7), max_rows=8)
    batch.chosen[:5] = torch.tensor([9, OFF_PATH, 9, 9, OFF_PATH])
    backend.store_hidden(x, cache, batch, False)
    expected[[62, 63, 16, 69, 70]] = x[[0, 2, 3, 5, 6]]
    assert_close(cache.states, expected, equal_nan=True, rtol=0, atol=0)

    backend.store_hidden(drafted, cache, batch, True)
    backend.load_hidden(cache, batch, out := poisoned(8, 2087))
    assert torch.equal(out[:7], torch.cat([x[:1], drafted[[0, 0, 2, 1]], x[5:7]])) and out[7].isnan().all()


@pytest.mark.parametrize("side", [0, 1])
def test_a_convolution_follows_each_rows_own_block(backend, side):
    x, static, dynamic = (
        activations(backend, 7, 1050),
        torch.randn(2, 3, 1050),
        activations(backend, 7, 2 * 3 * 50),
    )
    backend.convolve(
        x, static, dynamic, side, torch.tensor([4, 0, 1, 5, -1, -1, 99]), out := poisoned(7, 1050), count(6)
    )
    taps = static[side] + dynamic.view(7, 2, 3, 50)[:, side].repeat_interleave(21, -1)
    for row, sources in enumerate([[0, 4], [1, 0, 4], [2, 1, 0], [3, 5], [4], [5]]):
        assert_close(out[row], (taps[row, : len(sources)] * x[sources]).sum(0), **one_rounding(backend))
    assert out[6].isnan().all()


def two_trees():
    """Returns their batch, the start of each slot's block, and the row of the block that each node takes."""
    return (
        make_batch(tree_rows(TREE, 14, 1) + tree_rows([], 3, 0), max_rows=7),
        torch.tensor([3, 0]),
        [0, 1, 1, 2, 2, 3],
    )


@pytest.mark.parametrize("mapped", [False, True])
def test_logits_are_gathered_by_depth_or_by_row(backend, mapped):
    (batch, starts, sources), logits, bias = two_trees(), torch.randn(7, 300), torch.randn(7, 300)
    ids = torch.randperm(4100)[:300] if mapped else torch.arange(300)
    columns = torch.full((4100,), -1, dtype=torch.int32).index_copy(
        0, ids, torch.arange(300, dtype=torch.int32)
    )
    for more, own in (((starts, bias), logits[sources] + bias[:6]), ((None, None), logits[:6])):
        out = poisoned(7, 4100 if mapped else 300)
        backend.gather_logits(logits, *more, columns if mapped else None, batch, out)
        assert (
            torch.equal(out[:6], torch.full_like(out[:6], -math.inf).index_copy(1, ids, own))
            and out[6].isnan().all()
        )


def test_only_the_best_tokens_are_scored_again(backend):
    (batch, starts, sources), logits, out = two_trees(), torch.randn(4, 4100), poisoned(7, 4100)
    gates, parents, successors = (activations(backend, rows, 11) for rows in (4, 7, 4100))
    backend.rescore(logits, gates, starts, parents, successors, 5, batch, out)
    own = logits[sources]
    expected = (own + (parents[:6] * gates[sources]) @ successors.T).masked_fill(
        own < own.topk(5).values[:, -1:], -math.inf
    )
    assert_close(out[:6], expected)
    assert out[6].isnan().all()


@pytest.mark.parametrize("width", [70, 1003])
def test_a_drafters_own_tokens_get_the_bias_count_and_noise_of_the_targets(backend, width):
    sampler, batch = (
        make_sampler(500, seed=3, temperature=0.9, top_k=30, frequency=0.5),
        make_batch(tree_rows([], 5, 1)),
    )
    sampler.bias.normal_(), sampler.seen.random_(0, 5)
    ids, logits = (
        torch.cat([torch.randperm(500), torch.zeros(503, dtype=torch.int64)])[:width],
        torch.randn(1, width),
    )
    logits[:, 500:] = -math.inf
    tokens, scores = torch.zeros(1, 8, dtype=torch.int64), poisoned(1, 8)
    backend.propose(logits, batch, sampler, tokens, scores, ids.int())
    as_the_targets = torch.full((1, 500), -math.inf).index_copy(1, ids[:500], logits[:, :500])
    expected = propose(backend, as_the_targets, batch, sampler)
    assert torch.equal(ids[tokens], expected[0])
    assert_close(scores, expected[1])
