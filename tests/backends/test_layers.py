"""The ops of special layers against the reference, which test_decoder.py holds against transformers."""

import random

import pytest
import torch
from torch.testing import assert_close

from specfast.backends.base import DeltaRule, Norm
from specfast.backends.formats import FLOAT32, INT4, INT8
from specfast.backends.state import OFF_PATH, Row, StateCache, StateSlots
from tests.backends import test_imported
from tests.backends.helpers import (
    ONE_DTYPE,
    activations,
    count,
    make_batch,
    one_rounding,
    poisoned,
    tree_rows,
)

EXPERTS, WIDTH, HIDDEN = 5, 37, 70


def assert_near(found, expected, backend):
    """Several results on the way are rounded to the activations' type."""
    assert (found - expected).norm() < (1e-5 + 4 * torch.finfo(backend.dtype).eps) * expected.norm()


def mixture(backend, x, router, top_k, scoring, weights):
    backend.experts(x, router, top_k, scoring, *weights, out := poisoned(*x.shape), count(len(x)), "silu")
    return out


@pytest.mark.parametrize(("top_k", "scoring"), [(2, "all"), (3, "chosen"), (5, "sigmoid")])
def test_experts(tuned, reference, top_k, scoring):
    parts = (
        list(activations(tuned, 2, EXPERTS * WIDTH, HIDDEN) / 8),
        [activations(tuned, EXPERTS * HIDDEN, WIDTH) / 8],
    )
    x, router = activations(tuned, 19, HIDDEN), torch.randn(19, EXPERTS).round()  # with ties
    found, expected = (
        mixture(each, x, router, top_k, scoring, [each.pack(own, FLOAT32) for own in parts])
        for each in (tuned, reference)
    )
    assert_near(found, expected, tuned)


@pytest.mark.parametrize("format", [INT8, INT4, test_imported.FORMATS["gptq"]], ids=["int8", "int4", "gptq"])
def test_a_row_gets_the_same_bits_beside_any_others_and_reads_only_its_experts(tuned, format):
    shapes = (2, EXPERTS * WIDTH, HIDDEN), (1, EXPERTS * HIDDEN, WIDTH)
    parts = [
        test_imported.sources(format, *shape) if format.imported else list(torch.randn(shape))
        for shape in shapes
    ]
    for part in [] if format.imported else parts[1]:
        part[-HIDDEN:] = torch.nan
    x, router, weights = (
        activations(tuned, 19, HIDDEN),
        torch.randn(19, EXPERTS),
        [tuned.pack(each, format) for each in parts],
    )
    router[:, -1] = -9
    router[3] = torch.nan
    whole = mixture(tuned, x, router, 2, "chosen", weights)
    assert whole.isnan().any(1).tolist() == [row == 3 for row in range(19)]
    for rows in (1, 7):
        assert torch.equal(mixture(tuned, x[-rows:], router[-rows:], 2, "chosen", weights), whole[-rows:])


@pytest.mark.parametrize(("first", "width"), [(0, 1100), (37, 45), (1059, 41)])
def test_norm_columns(backend, first, width):
    x = activations(backend, 3, 1100)
    norm = Norm(torch.randn(width), 0.01)
    expected = x.clone()
    columns = expected[:2, first : first + width]
    columns *= (columns.square().mean(1, keepdim=True) + norm.eps).rsqrt() * norm.gain
    backend.norm_columns(x, first, norm, count(2))
    assert_close(x, expected, **one_rounding(backend))


class Layer:
    """One recurrent layer, with two value heads for each key head, whose states start as NaN."""

    def __init__(self, backend, keys=12, values=20, key_heads=1, max_batch=2, slots=4):
        torch.manual_seed(1)
        heads = 2 * key_heads
        channels = 2 * key_heads * keys + heads * values
        self.backend, self.width = backend, heads * values
        decay = torch.randn(2, heads) - torch.tensor([[2], [0]])
        self.rule = DeltaRule(
            key_heads, keys, torch.randn(4, channels), decay, Norm(torch.randn(values), 1e-6)
        )
        self.cache = StateCache(
            poisoned(1, slots, heads, keys * values + 4 * (2 * keys + values)),
            torch.zeros(max_batch, 4, dtype=torch.int64),
        )
        self.cache.slots[0] = torch.tensor(StateSlots(3, 3))
        self.cache.slots[1:] = torch.tensor(StateSlots(1, 1))
        self.tokens = torch.randn(99, channels + heads * (values + 2)).bfloat16().float()

    def run(self, outputs, others=(), tokens=None, accepted=()):
        batch, x = (
            make_batch(outputs, others, max_batch=len(self.cache.slots)),
            self.tokens[tokens or [row.position for row in (*outputs, *others)]],
        )
        self.backend.recur(x, self.rule, self.cache, 0, batch, out := poisoned(len(x), self.width))
        batch.chosen[:] = torch.tensor([0 if r in accepted else OFF_PATH for r in range(len(batch.chosen))])
        self.backend.recur(x, self.rule, self.cache, 0, batch, untouched := poisoned(*out.shape), commit=True)
        assert untouched.isnan().all()
        return out


def text(start, stop, req_index=0):
    return [Row(0, req_index, position, position) for position in range(start, stop)]


@pytest.mark.parametrize(("keys", "values"), [(12, 20), (128, 128)])
def test_recur(tuned, reference, keys, values):
    found, expected = (
        Layer(each, keys, values).run(text(5, 7) + text(0, 1, 1), text(0, 5)) for each in (tuned, reference)
    )
    assert_near(found, expected, tuned)


@pytest.mark.parametrize("backend", [*ONE_DTYPE, "reference"], indirect=True)
def test_a_tree_gives_each_path_its_bits_and_commits_only_the_accepted(backend):
    alone, layer, rng = Layer(backend), Layer(backend), random.Random(0)
    expected = torch.cat([alone.run(text(position, position + 1)) for position in range(10)])
    parents, tokens, path = [], [3], [0]
    for position in range(4, 8):  # This is the true path, among wrong branches.
        for _ in range(rng.randrange(3)):
            parents.append(rng.randrange(len(parents) + 1))
            tokens.append(rng.randrange(50, 99))
        parents.append(path[-1])
        path.append(len(tokens))
        tokens.append(position)
    layer.cache.slots[0] = torch.tensor(StateSlots(3, 3, snapshot=0, snapshot_length=6))
    found = layer.run(tree_rows(parents, 3), text(0, 3), [*tokens, 0, 1, 2], accepted=path[:-1])
    assert torch.equal(found[path], expected[3:8])
    assert torch.equal(layer.run(text(7, 10)), expected[7:])
    layer.cache.slots[1] = torch.tensor(StateSlots(source=0, own=2))
    assert torch.equal(layer.run(text(6, 10, req_index=1)), expected[6:])


@pytest.mark.parametrize("backend", ONE_DTYPE, indirect=True)
def test_requests_of_every_kind_in_one_pass(backend, reference, monkeypatch):
    """On triton, a program takes several requests and rows in turn, and the heads do not fill their tiles."""
    if backend.name == "triton":
        monkeypatch.setattr("specfast.kernels.recur._SCAN_PROGRAMS", 24)
        monkeypatch.setattr("specfast.kernels.recur._INPUT_PROGRAMS", 5)
    layers = [Layer(each, 6, 5, key_heads=3, max_batch=260, slots=9) for each in (backend, reference)]
    outputs = [*tree_rows([0, 0, 1, 1, 3], 2, 259), *text(0, 1, 7), *tree_rows([0, 1], 4, 0), *text(2, 3, 3)]
    found = []
    for layer in layers:
        layer.run(text(1, 2), text(0, 1))
        layer.cache.slots[0] = torch.tensor(StateSlots(source=3, own=0, snapshot=1, snapshot_length=3))
        layer.cache.slots[3] = torch.tensor(StateSlots(source=3, own=2, snapshot=4, snapshot_length=3))
        layer.cache.slots[7] = torch.tensor(StateSlots(5, 5))
        layer.cache.slots[9] = torch.tensor(StateSlots(6, 6))
        layer.cache.slots[259] = torch.tensor(StateSlots(7, 7, snapshot=8, snapshot_length=6))
        others = text(2, 4) + text(0, 2, 9) + text(0, 2, 259)
        found.append(layer.run(outputs, others, list(range(17)), accepted=[0, 1, 3, 5, 6, 7, 10]))
    assert_near(*found, backend)
    for state, expected in zip(*(layer.cache.states[0] for layer in layers), strict=True):
        assert_near(state, expected, backend)


@pytest.mark.parametrize("backend", ONE_DTYPE, indirect=True)
@pytest.mark.parametrize(
    "parents",
    [[0, *(node // 2 for node in range(2, 64))], [node - 1 - (node - 1) % 2 for node in range(1, 64)]],
    ids=["binary", "spine with leaves"],
)
def test_the_trees_that_branch_most(backend, reference, parents):
    """The first holds the most states at once. The second would hold 31 if its spine ran first."""
    found, expected = (
        Layer(each, 4, 4, max_batch=1).run(tree_rows(parents, 0), tokens=list(range(64)))
        for each in (backend, reference)
    )
    assert_near(found, expected, backend)
