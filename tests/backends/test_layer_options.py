"""The options of ops that only some families use, against the reference."""

import pytest
import torch
from torch.testing import assert_close

from specfast.backends.base import Norm
from specfast.backends.formats import FLOAT32, MXFP4, NVFP4
from specfast.backends.state import Row
from tests.backends.helpers import activations, count, make_batch, one_rounding, poisoned, tree_rows
from tests.backends.test_imported import sources
from tests.backends.test_layers import EXPERTS, HIDDEN, WIDTH, assert_near


@pytest.mark.parametrize(("activation", "parts"), [("sigmoid", 1), ("softcap", 1), ("clamped_swiglu", 2)])
def test_activations(tuned, reference, activation, parts):
    x = activations(tuned, 5, HIDDEN) * torch.tensor([2**-12, 2**-3, 1, 4, 2**10])[:, None]
    matrices = list(activations(tuned, parts, WIDTH, HIDDEN))
    found, expected = poisoned(5, WIDTH), poisoned(5, WIDTH)
    for each, out in ((tuned, found), (reference, expected)):
        each.linear(x, each.pack(matrices, FLOAT32), out, count(5), activation)
    for row in range(5):
        assert_near(found[row], expected[row], tuned)


def test_multiply(backend):
    x, other = activations(backend, 4, 37), activations(backend, 4, 100)
    expected = torch.cat([x[:3] * other[:3, 50:87], x[3:]])
    backend.multiply(x, other, 50, count(3))
    assert_close(x, expected, **one_rounding(backend))


def test_a_scaled_residual(tuned, reference):
    residual, delta = activations(tuned, 2, 3, HIDDEN)
    norm, found, expected = Norm(torch.randn(HIDDEN), 0.1), poisoned(2, 3, HIDDEN), poisoned(2, 3, HIDDEN)
    for each, (stored, out) in ((tuned, found), (reference, expected)):
        each.add_norm(stored.copy_(residual), delta, norm, out, count(3), torch.tensor([0.3]))
    assert_close(expected[0], (residual + delta) * 0.3)
    assert_near(found, expected, tuned)


def test_groups_of_columns_are_normed_apart(tuned, reference):
    found, norm = activations(tuned, 4, 100), Norm(torch.randn(3, 24), 1e-6)
    expected = found.clone()
    tuned.norm_columns(found, 10, norm, count(3))
    reference.norm_columns(expected, 10, norm, count(3))
    assert_close(found, expected, **one_rounding(tuned))


@pytest.mark.parametrize("format", [FLOAT32, MXFP4, NVFP4], ids=["float", "mxfp4", "nvfp4"])
def test_experts_with_biases_and_gains(tuned, reference, format):
    shapes = (2, EXPERTS * WIDTH, HIDDEN), (1, EXPERTS * HIDDEN, WIDTH)
    parts = [
        sources(format, *shape) if format.imported else list(activations(tuned, *shape)) for shape in shapes
    ]
    biases = [torch.randn(shape[:2]) for shape in shapes]
    x, router, gains = activations(tuned, 19, HIDDEN), torch.randn(19, EXPERTS), torch.rand(EXPERTS)
    found, expected = poisoned(19, HIDDEN), poisoned(19, HIDDEN)
    for each, out in ((tuned, found), (reference, expected)):
        weights = [each.pack(own, format, bias) for own, bias in zip(parts, biases, strict=True)]
        each.experts(x, router, 2, "chosen", *weights, out, count(19), "clamped_swiglu", gains)
    assert_near(found, expected, tuned)


@pytest.mark.parametrize(("heads", "kv_heads", "size", "window"), [(6, 2, 24, 20), (4, 1, 512, None)])
def test_value_norms_query_scales_sinks_and_queries_alone(tuned, reference, heads, kv_heads, size, window):
    prompt, tree = [Row(0, 0, at, at) for at in range(37)], tree_rows([0, 0, 1], 37)
    qkv = activations(tuned, 41, (heads + 2 * kv_heads) * size)
    angles, norm = torch.rand(48, size // 2) * 7, Norm(torch.randn(3, size), 1e-6)
    rope, scales, sinks = torch.cat([angles.cos(), angles.sin()], 1), torch.rand(48), torch.randn(heads) + 2
    found, expected = poisoned(2, 41, heads * size), poisoned(2, 41, heads * size)
    for each, outs in ((tuned, found), (reference, expected)):
        cache = each.new_cache(1, kv_heads, size, 3, torch.tensor([[2, 0, 1]] * 2, dtype=torch.int32))
        batch = make_batch(tree, prompt)
        for x, out in zip((qkv.clone(), qkv[:, : heads * size].clone()), outs, strict=True):
            each.rope_store(x, rope, cache, 0, batch, norm, scales, x.shape[1] == heads * size)
            each.attend(x, cache, 0, batch, out, window, None, sinks)
    assert torch.equal(found[0], found[1])
    assert_near(found, expected, tuned)


def test_as_roots(backend):
    rows = [*tree_rows([0, 0, 1], 37), *tree_rows([0], 5, req_index=1)]
    batch, roots = make_batch(rows, [Row(7, 1, 4, 4)], max_rows=9), make_batch([], max_rows=9)
    backend.as_roots(batch, roots)
    assert (int(roots.count), int(roots.outputs)) == (7, 6)
    assert [row[1:6] for row in roots.read()] == [(0, 37, 37, 0, 1)] * 4 + [(1, 5, 5, 0, 1)] * 2 + [
        (1, 4, 4, 0, 1)
    ]
