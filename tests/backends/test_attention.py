"""rope_store, attend and commit against dense attention."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from specfast.backends.cpu import CpuBackend
from specfast.backends.state import OFF_PATH, Row
from tests.backends.helpers import make_step, poisoned, random_parents, tree_rows

SHAPES = [(1, 1, 2), (6, 2, 20), (4, 4, 64), (9, 3, 64), (29, 1, 8), (4, 2, 136)]  # heads, KV heads, size
LAYER = 1


class Rig:
    """Two sequences on shuffled pages that start out full of NaN."""

    def __init__(self, backend, heads, kv_heads, size, cache_dtype=torch.float32):
        self.backend, self.split, self.size, self.dtype = (
            backend,
            [heads, kv_heads, kv_heads],
            size,
            cache_dtype,
        )
        self.cache = backend.new_cache(2, kv_heads, size, 31, torch.randperm(31)[:24].view(2, 12).int())
        self.cache.keys.fill_(math.nan)
        self.cache.values.fill_(math.nan)
        self.angles = torch.rand(192, size // 2) * 7

    def random(self, rows):
        return torch.randn(rows, sum(self.split) * self.size)

    def run(self, qkv, outputs=(), others=()):
        self.step, qkv, out = (
            make_step(outputs, others),
            qkv.clone(),
            poisoned(len(qkv), self.split[0] * self.size),
        )
        rope = torch.cat([self.angles.cos(), self.angles.sin()], 1)
        self.backend.rope_store(qkv, rope, self.cache, LAYER, self.step)
        self.backend.attend(qkv, self.cache, LAYER, self.step, out)
        return out

    def dense(self, qkv):
        """Causal attention over one whole sequence, with RoPE as a complex product."""
        q, k, v = qkv.unflatten(1, (-1, self.size)).transpose(0, 1).split(self.split)
        turn = torch.polar(torch.ones(()), self.angles[: len(qkv)])
        q, k = (torch.complex(*x.chunk(2, -1)) * turn for x in (q, k))
        q, k = (torch.cat([x.real, x.imag], -1) for x in (q, k))
        k, v = (x.to(self.dtype).float() for x in (k, v))
        out = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)
        return out[0].transpose(0, 1).flatten(1)


def prompt(start, stop, lane=0):
    return [Row(0, lane, position, position) for position in range(start, stop)]


def path_to(row):
    return [node for node in range(64) if row.ancestors >> node & 1]


@pytest.mark.parametrize("shape", SHAPES)
def test_two_prompts_in_chunks(backend, shape):
    rig = Rig(backend, *shape)
    a, b = rig.random(70), rig.random(37)
    first = rig.run(torch.cat([a[:17], b]), others=prompt(0, 17) + prompt(0, 37, lane=1))
    last_first = rig.run(a[17:].roll(1, 0), prompt(69, 70), prompt(17, 69))
    assert_close(torch.cat([first[:17], last_first.roll(-1, 0)]), rig.dense(a))
    assert_close(first[17:], rig.dense(b))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("base", "nodes"), [(0, 5), (15, 64), (32, 19)])
def test_a_node_sees_the_prefix_and_its_ancestors(backend, shape, base, nodes):
    rig = Rig(backend, *shape)
    prefix, tree, rows = rig.random(base), rig.random(nodes), tree_rows(random_parents(nodes), base, lane=1)
    out = rig.run(torch.cat([tree, prefix]), rows, prompt(0, base, lane=1))
    for row in rows:
        assert_close(out[row.node], rig.dense(torch.cat([prefix, tree[path_to(row)]]))[-1])


def test_nan_in_a_sibling_stays_there(backend):
    rig = Rig(backend, 6, 2, 20)
    tree = rig.random(4)
    tree[1] = math.nan
    out = rig.run(tree, tree_rows([0, 0, 2], 0))
    assert_close(out[[0, 2, 3]], rig.dense(tree[[0, 2, 3]]))


@pytest.mark.parametrize("shape", SHAPES)
def test_commit_keeps_the_accepted_path(backend, shape):
    rig = Rig(backend, *shape)
    prefix, tree, rows = rig.random(13), rig.random(40), tree_rows(random_parents(40), 13)
    rig.run(torch.cat([tree, prefix]), rows, prompt(0, 13))
    path = path_to(rows[-1])
    rig.step.chosen[:] = OFF_PATH
    rig.step.chosen[path] = 0
    backend.commit(rig.cache, rig.step)
    sequence = torch.cat([prefix, tree[path], rig.random(1)])
    out = rig.run(sequence[-1:], prompt(len(sequence) - 1, len(sequence)))
    assert_close(out[0], rig.dense(sequence)[-1])


def test_the_16_bit_cache_rounds_to_float16_and_saturates(cpu):
    rig = Rig(CpuBackend(float32_cache=False, threads=2, isa=cpu.isa), 6, 2, 20, torch.float16)
    rig.angles.zero_()  # so that both sides round the same keys
    qkv = rig.random(50)
    assert_close(rig.run(qkv, others=prompt(0, 50)), rig.dense(qkv))

    values = torch.cat([torch.logspace(-9, 4.8, 38) * torch.randn(38).sign(), torch.tensor([1e9, -1e9])])
    qkv[0, -40:] = values
    out = rig.run(qkv[:1], prompt(0, 1)).view(2, 3, 20)[:, 0].flatten()
    assert torch.equal(out, values.clamp(-65504, 65504).half().float())
