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


def test_gate(backend):
    x, gates = activations(backend, 3, 1100), activations(backend, 3, 1100)
    expected = torch.cat([x[:2] * gates[:2].sigmoid(), x[2:]])
    backend.gate(x, gates, count(2))
    assert_close(x, expected, **one_rounding(backend))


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
    """One recurrent layer, of a key head and two value heads, whose states start as NaN."""

    def __init__(self, backend, keys=12, values=20):
        torch.manual_seed(1)
        self.backend, self.values = backend, values
        decay = torch.randn(2, 2) - torch.tensor([[2], [0]])
        self.rule = DeltaRule(
            1, keys, torch.randn(4, 2 * keys + 2 * values), decay, Norm(torch.randn(values), 1e-6)
        )
        self.cache = StateCache(
            poisoned(1, 4, 2, keys * values + 4 * (2 * keys + values)), torch.zeros(2, 4, dtype=torch.int64)
        )
        self.cache.slots[:] = torch.tensor([StateSlots(3, 3), StateSlots(1, 1)])
        self.tokens = torch.randn(99, 2 * keys + 4 * values + 4).bfloat16().float()

    def run(self, outputs, others=(), tokens=None, accepted=()):
        batch, x = (
            make_batch(outputs, others),
            self.tokens[tokens or [row.position for row in (*outputs, *others)]],
        )
        self.backend.recur(x, self.rule, self.cache, 0, batch, out := poisoned(len(x), 2 * self.values))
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
