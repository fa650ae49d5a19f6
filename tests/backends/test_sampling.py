"""propose, accept and logprobs: the reference against worked examples, and the kernels against it."""

import math
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import generation

from specfast.backends.noise import Stream, uniform
from specfast.backends.state import INVALID, NODES, OFF_PATH, Sampler, SamplingParams, write
from tests.backends.helpers import (
    CPU,
    ONE_DTYPE,
    make_batch,
    poisoned,
    random_parents,
    tree_rows,
)


@pytest.fixture(params=[*ONE_DTYPE, "reference"])
def backend(request, make):
    """Logits are float32 whatever the activations are."""
    return make(request.param)


def make_sampler(vocabulary, seed=0, **settings):
    sampler = Sampler(vocabulary, 2, CPU)
    sampler.settings[:] = torch.tensor(SamplingParams(**settings))
    sampler.seeds[:] = seed
    sampler.allocate_proposals(2 * NODES)
    write(sampler.proposal_addresses, sampler.place_proposals({0: NODES, 1: NODES}))
    for room in sampler.proposals.values():
        room.zero_()
    return sampler


def propose(backend, logits, batch, sampler, candidates=8):
    tokens, scores = torch.full((len(logits), candidates), -7), poisoned(len(logits), candidates)
    backend.propose(logits, batch, sampler, tokens, scores)
    return tokens, scores


def distribution(backend, logits, **settings):
    sampler = make_sampler(len(logits), rejection=1, **{"temperature": 1, **settings})
    propose(backend, logits[None], make_batch(tree_rows([], 5)), sampler)
    return sampler.proposals[0][0]


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(0, 1, 0), (9, 1, 0), (0, 0.8, 0), (0, 1, 0.1), (40, 0.9, 0.02)]
)
def test_filters_agree_with_transformers(backend, top_k, top_p, min_p):
    logits = torch.randn(1003) * 2
    steps = [
        generation.TemperatureLogitsWarper(0.7),
        generation.TopKLogitsWarper(top_k or 1003),
        generation.TopPLogitsWarper(top_p),
        generation.MinPLogitsWarper(min_p),
    ]
    expected = generation.LogitsProcessorList(steps)(None, logits[None])[0].softmax(0)
    found = distribution(backend, logits, temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p)
    assert torch.equal(found > 0, expected > 0)
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 1}, [9]),
        ({"top_k": 3}, [1, 4, 9]),
        ({"top_p": 0.5}, [1, 9]),
        ({"top_p": 1e-30}, [9]),
        ({"top_p": 0, "top_k": 0}, [1, 4, 8, 9, 10]),
        ({"top_k": 7}, [1, 4, 8, 9, 10]),
        ({"min_p": 1}, [9]),
        ({"temperature": 1e-42}, [9]),
    ],
)
def test_edges_of_the_filters_and_ties_to_the_lowest_id(backend, settings, kept):
    logits = torch.full((11,), -math.inf)
    logits[[1, 4, 8, 10]], logits[9] = 0, 1
    assert distribution(backend, logits, **settings).nonzero().flatten().tolist() == kept


@pytest.mark.parametrize("tuned", ONE_DTYPE, indirect=True)
@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 5000}, {"top_k": 256}, {"top_k": 40, "top_p": 0.7}, {"top_p": 0.9, "min_p": 1e-4}],
)
def test_a_large_vocabulary_with_many_ties(tuned, reference, filters):
    logits, results = (torch.randn(1, 9001) * 8).round() / 4, []
    for backend in (tuned, reference):
        sampler, batch = make_sampler(9001, -5, temperature=0.9, **filters), make_batch(tree_rows([], 70))
        backend.accept(logits, batch, sampler)
        kept = distribution(backend, logits[0], **filters) > 0
        results.append((batch.chosen, kept, *propose(backend, logits, batch, sampler)))
    assert_close(*results)


@pytest.mark.parametrize("count", [5000, 12000])
def test_top_p_cuts_a_long_tail_at_the_right_token(backend, count):
    logits = (torch.randn(50003) * 8).round() / 4
    ranked, order = logits.double().sort(descending=True, stable=True)
    top_p = ranked.softmax(0).cumsum(0)[count - 2 : count].mean().item()  # half way into the last one kept
    kept = distribution(backend, logits, top_p=top_p).nonzero().flatten()
    assert torch.equal(kept, order[:count].sort().values)


def test_bias_and_penalties_count_ancestors_but_not_siblings(backend):
    sampler = make_sampler(6, repetition=2, presence=0.5, frequency=0.25)
    sampler.seen[1] = torch.tensor([0, 1, 1, 2, 0, 0])  # 1 and 2 in the prompt, 3 once in the output
    sampler.bias[1, 1] = 2
    batch = make_batch(tree_rows([0, 0, 2], 5, req_index=1))
    batch.drafts[1, 1:4] = torch.tensor([5, 3, 4])
    logits = torch.tensor([4.0, 4, -4, 4, 4, 4]).repeat(4, 1)
    tokens, scores = propose(backend, logits, batch, sampler, candidates=6)
    assert tokens[3].tolist() == [0, 5, 1, 4, 3, 2]
    assert scores[3].tolist() == [4, 4, 3, 1.25, 1, -8]


def test_accept_counts_the_tokens_on_the_path(backend):
    batch, sampler = make_batch(tree_rows([0, 0, 2], 9, req_index=1)), make_sampler(6)
    batch.drafts[1, 1:4] = torch.tensor([5, 3, 4])
    backend.accept(50 * torch.eye(6)[[3, 1, 4, 3]], batch, sampler)
    assert sampler.seen.tolist() == [[0] * 6, [0, 0, 0, 4, 2, 0]]


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.3, "top_k": 5, "top_p": 0.9}], ids=str)
def test_a_masked_row_draws_as_if_its_other_logits_were_minus_infinity(backend, settings):
    for seed in range(4):
        logits, allowed = torch.randn(5, 1003), torch.rand(5, 1024) < 0.1
        allowed[2], allowed[4] = True, torch.arange(1024) == (31, 32, 999, 1002)[seed]
        masked, plain = (make_sampler(1003, seed, **settings) for _ in range(2))
        words = np.packbits(allowed[[4, 3, 1, 0]].numpy(), axis=1, bitorder="little").view(np.int32)
        masked.masks[:4], masked.mask_rows[:5] = torch.from_numpy(words), torch.tensor([3, 2, -1, 1, 0])
        found, expected = (make_batch(tree_rows([0, 1, 2, 3], 9)) for _ in range(2))
        for node in range(5):  # Each node gets the token that was drawn before it, so that all are reached.
            backend.accept(logits.masked_fill(~allowed[:, :1003], -math.inf), expected, plain)
            found.drafts[0, node + 1] = expected.drafts[0, node + 1] = expected.chosen[node]
        backend.accept(logits, found, masked)
        assert torch.equal(found.chosen, expected.chosen) and allowed[range(5), found.chosen[:5]].all()


def seeds(backend, count):
    interpreted = backend.name == "triton" and not torch.cuda.is_available()
    return range(count // 5 if interpreted else count)


def random_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    vocabulary, rejection = rng.choice([3, 33, 1003]), rng.random() < 0.4
    rows, sampler = [], make_sampler(vocabulary)
    for req_index in range(2):
        nodes = rng.choice([1, 5, 20, 64])
        rows += tree_rows(
            list(range(nodes - 1)) if rejection else random_parents(nodes), rng.randrange(999), req_index
        )
        choices = [
            [0, 0.6, 1.5],
            [0, 2, 20],
            [1, 0.9, 0.4],
            [0, 0.05],
            [1, 1.3],
            [0, 0.4],
            [0, -0.2],
            [rejection],
        ]
        sampler.settings[req_index] = torch.tensor([rng.choice(options) for options in choices])
        sampler.seeds[req_index] = rng.randrange(-(2**63), 2**63)
    sampler.bias.normal_(0, 0.3)
    sampler.seen.random_(0, 5)
    logits = torch.randn(len(rows), vocabulary)
    logits[:, :3] += 3 * math.log10(vocabulary)
    batch = make_batch(rows)
    batch.drafts.random_(0, 3)
    return logits, batch, sampler


@pytest.mark.parametrize("tuned", ONE_DTYPE, indirect=True)
def test_propose_equals_the_reference(tuned, reference):
    for seed in seeds(tuned, 25):
        results = []
        for backend in (tuned, reference):
            logits, batch, sampler = random_case(seed)
            narrower = logits[:, : logits.shape[1] - seed % 2].contiguous()
            results.append((*propose(backend, narrower, batch, sampler), sampler.proposals))
        assert_close(*results)


@pytest.mark.parametrize("tuned", ONE_DTYPE, indirect=True)
def test_accept_equals_the_reference(tuned, reference):
    accepted = 0
    for seed in seeds(tuned, 80):
        results = []
        for backend in (tuned, reference):
            logits, batch, sampler = random_case(seed)
            for room in sampler.proposals.values():
                room[:] = torch.rand(room.shape).softmax(-1)
            backend.accept(logits, batch, sampler)
            results.append((batch.chosen.tolist(), sampler.seen.tolist()))
        assert results[0] == results[1]
        accepted += sum(token >= 0 for token in results[0][0]) - 2
    assert accepted > len(seeds(tuned, 80))


@pytest.mark.parametrize("temperature", [0, 0.1])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_the_walk_and_logits_that_are_not_numbers(backend, temperature, bad):
    batch, sampler = make_batch(tree_rows([0, 0, 1, 2, 2], 9)), make_sampler(10, temperature=temperature)
    batch.drafts[0, 1:6] = torch.tensor([4, 7, 8, 3, 8])
    logits = 50 * torch.eye(10)[[7, 8, 8, 0, 0, 2]]
    logits[[1, 3, 4], 9] = bad
    backend.accept(logits, batch, sampler)
    assert batch.chosen.tolist() == [7, OFF_PATH, 8, OFF_PATH, OFF_PATH, 2]
    logits[2, 9] = bad
    backend.accept(logits, batch, sampler)
    assert batch.chosen.tolist() == [7, OFF_PATH, INVALID, OFF_PATH, OFF_PATH, OFF_PATH]
    tokens, scores = propose(backend, logits, batch, sampler)
    assert tokens[2, 0] == 0 and scores[2].isfinite().tolist() == [True] + [False] * 7


@pytest.mark.parametrize("vocabulary", [5, 50003])
def test_logprobs(backend, vocabulary):
    logits, batch = torch.randn(3, vocabulary) * 4, make_batch(tree_rows([0, 0], 2))
    batch.chosen[:] = torch.tensor([4, OFF_PATH, 0])
    tokens, values = torch.zeros(3, 5, dtype=torch.int64), poisoned(3, 6)
    backend.logprobs(logits, batch, tokens, values)
    expected = logits.double().log_softmax(1).float()
    assert torch.equal(tokens[::2], expected[::2].topk(5).indices)
    assert_close(values[::2, 1:], expected[::2].topk(5).values)
    assert_close(values[::2, 0], expected[[0, 2], [4, 0]])
    assert values[1].isnan().all()


def test_noise_is_uniform_and_unrelated_between_neighbouring_keys():
    keys = [(0, 0, Stream.DRAW), (1, 0, Stream.DRAW), (1 << 32, 0, Stream.DRAW), (0, 1, Stream.DRAW)]
    draws = torch.stack([uniform(*key, 100_001, CPU) for key in [*keys, (0, 0, Stream.TEST)]])
    assert draws.min() > 0 and draws.max() < 1
    assert (draws[0].sort().values - torch.linspace(0, 1, 100_001)).abs().max() < 0.007
    series = torch.cat([draws[:, 1:], draws[:1, :-1]])  # the last is the neighbouring token id
    assert (torch.corrcoef(series) - torch.eye(6)).abs().max() < 0.015
