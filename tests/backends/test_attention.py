"""rope_store, attend and commit against dense attention."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from specfast.backends.base import Norm
from specfast.backends.state import OFF_PATH, Row
from tests.backends.helpers import (
    GPU,
    INTERPRETED,
    activations,
    in_one_dtype,
    make_batch,
    poisoned,
    random_parents,
    rounded,
    tree_rows,
)

SHAPES = [(1, 1, 2), (6, 2, 20), (4, 4, 64), (9, 3, 64), (29, 1, 8), (4, 2, 136)]  # heads, KV heads, size
LONG = [(8, 2, 128), (2, 1, 256), (3, 3, 4)]
LAYER = 1


class Rig:
    """Two sequences on shuffled pages that start out full of NaN."""

    def __init__(self, backend, heads, kv_heads, size, window=None, cache_dtype=None, pages=5):
        self.backend, self.split, self.size = backend, [heads, kv_heads, kv_heads], size
        self.window, self.dtype = window, cache_dtype or backend.dtype
        table = torch.randperm(71)[: 2 * pages].view(2, pages).int()
        self.cache = backend.new_cache(2, kv_heads, size, 71, table)
        self.cache.keys.fill_(math.nan)
        self.cache.values.fill_(math.nan)
        self.angles, self.norm, self.scale = torch.rand(512, size // 2) * 7, None, None
        self.sinks = None

    def random(self, rows):
        return activations(self.backend, rows, sum(self.split) * self.size)

    def store(self, qkv, outputs=(), others=()):
        """Runs rope_store with an extra row of padding, which must stay as it is."""
        self.batch = make_batch(outputs, others, max_rows=len(qkv) + 1)
        qkv = torch.cat([qkv, torch.ones(1, qkv.shape[1])])
        rope = torch.cat([self.angles.cos(), self.angles.sin()], 1) if self.angles.any() else None
        self.backend.rope_store(qkv, rope, self.cache, LAYER, self.batch, self.norm)
        assert (qkv[-1] == 1).all()
        return qkv

    def run(self, qkv, outputs=(), others=(), queries_only=False):
        qkv, out = self.store(qkv, outputs, others), poisoned(len(qkv) + 1, self.split[0] * self.size)
        qkv = qkv[:, : out.shape[1]].contiguous() if queries_only else qkv
        self.backend.attend(qkv, self.cache, LAYER, self.batch, out, self.window, self.scale, self.sinks)
        assert out[-1].isnan().all()
        return out[:-1]

    def dense(self, qkv, causal=True):
        """Attention over one whole sequence, with RoPE as a complex product."""
        q, k, v = qkv.unflatten(1, (-1, self.size)).transpose(0, 1).split(self.split)
        if self.norm:
            q, k = (
                F.rms_norm(x, [self.size], g, self.norm.eps)
                for x, g in zip((q, k), self.norm.gain, strict=True)
            )
        turn = torch.polar(torch.ones(()), self.angles[: len(qkv)])
        q, k = (torch.complex(*x.chunk(2, -1)) * turn for x in (q, k))
        q, k = (torch.cat([x.real, x.imag], -1) for x in (q, k))
        q, k, v = rounded(self.backend, q), *(x.to(self.dtype).float() for x in (k, v))
        behind = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
        seen = ((behind >= 0) | (not causal)) & (behind < (self.window or math.inf))
        if self.sinks is not None:  # A sink is one more entry, of zeros, whose bias is its score.
            k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
            bias = torch.where(seen, 0.0, -math.inf).expand(len(q), -1, -1)
            seen = torch.cat([bias, self.sinks[:, None, None].expand(-1, len(qkv), 1)], -1)[None]
        out = F.scaled_dot_product_attention(
            q[None], k[None], v[None], seen, scale=self.scale, enable_gqa=True
        )
        return out[0].transpose(0, 1).flatten(1)

    def check(self, found, expected):
        """In 16 bits the weights are rounded before they meet values of up to 4, and so is the result."""
        half = torch.finfo(self.backend.dtype).eps / 2
        assert_close(found, expected, rtol=1.3e-6 + half, atol=1e-5 + 4 * half)


def prompt(start, stop, req_index=0):
    return [Row(0, req_index, position, position) for position in range(start, stop)]


def path_to(row):
    return [node for node in range(64) if row.ancestors >> node & 1]


@in_one_dtype
@pytest.mark.parametrize("shape", SHAPES)
def test_two_prompts_in_chunks(backend, shape):
    rig = Rig(backend, *shape)
    a, b = rig.random(70), rig.random(37)
    first = rig.run(torch.cat([a[:17], b]), others=prompt(0, 17) + prompt(0, 37, req_index=1))
    last_first = rig.run(a[17:].roll(1, 0), prompt(69, 70), prompt(17, 69))
    rig.check(torch.cat([first[:17], last_first.roll(-1, 0)]), rig.dense(a))
    rig.check(first[17:], rig.dense(b))


@in_one_dtype
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("base", "nodes"), [(0, 5), (15, 64), (32, 19)])
def test_a_node_sees_the_prefix_and_its_ancestors(backend, shape, base, nodes):
    rig = Rig(backend, *shape)
    prefix, tree, rows = (
        rig.random(base),
        rig.random(nodes),
        tree_rows(random_parents(nodes), base, req_index=1),
    )
    out = rig.run(torch.cat([tree, prefix]), rows, prompt(0, base, req_index=1))
    for row in rows:
        rig.check(out[row.node], rig.dense(torch.cat([prefix, tree[path_to(row)]]))[-1])


@in_one_dtype
@pytest.mark.parametrize(
    ("shape", "window"), [*((shape, None) for shape in LONG), *(((6, 2, 20), w) for w in (1, 3, 70, 200))]
)
def test_long_sequences_side_by_side(backend, shape, window, monkeypatch):
    if backend.name == "triton":
        monkeypatch.setattr("specfast.kernels.attend._SHORTEST_SPLIT", 128)
    rig = Rig(backend, *shape, window, pages=32)
    a, b, tree, rows = rig.random(447), rig.random(193), rig.random(4), tree_rows([0, 0, 2], 447)
    rig.store(torch.cat([a, b[:190]]), others=prompt(0, 447) + prompt(0, 190, req_index=1))
    out = rig.run(torch.cat([tree, b[190:]]), rows, prompt(190, 193, req_index=1))
    rig.check(out[[0, 2, 3]], rig.dense(torch.cat([a, tree[[0, 2, 3]]]))[447:])
    rig.check(out[4:], rig.dense(b)[190:])


@pytest.mark.parametrize(("base", "nodes", "window"), [(0, 16, None), (126, 64, None), (250, 9, 140)])
def test_a_block_sees_all_of_itself(backend, base, nodes, window):
    rig = Rig(backend, 6, 2, 20, window, pages=17)
    qkv, block = rig.random(base + nodes), tree_rows(range(nodes - 1), base)
    rig.store(qkv[:base], others=prompt(0, base))
    out = rig.run(qkv[base:], [row._replace(ancestors=2**nodes - 1) for row in block])
    rig.check(out, rig.dense(qkv, causal=False)[base:])


@pytest.mark.parametrize("window", [None, 150])
def test_a_row_gets_the_same_bits_alone_in_a_prompt_and_in_a_tree(tuned, window):
    rig = Rig(tuned, 4, 1, 64, window, pages=23)
    qkv, other = rig.random(330), rig.random(200)
    rig.store(torch.cat([qkv[:280], other]), others=prompt(0, 280) + prompt(0, 200, req_index=1))
    whole = rig.run(qkv[280:], others=prompt(280, 330))
    for at in (280, 318, 319, 320):  # at 320 a tile moves from the tail to the prefix
        assert torch.equal(rig.run(qkv[at : at + 1], prompt(at, at + 1))[0], whole[at - 280])
    # The odd nodes are wrong branches, so each even one lies away from its position's entry.
    rows, tree = tree_rows([node // 2 * 2 for node in range(62)], 295), rig.random(63)
    tree[::2] = qkv[295:327]
    out = rig.run(torch.cat([other[-1:], tree]), prompt(199, 200, req_index=1) + rows)
    assert torch.equal(out[1::2], whole[15:47])


@in_one_dtype
def test_nan_behind_the_window_or_in_another_sequence_stays_there(backend):
    rig = Rig(backend, 2, 1, 20, window=200, pages=19)
    clean, spoilt = rig.random(300), rig.random(300) * math.nan
    expected, clean[:100] = rig.dense(clean)[-1], math.nan
    rig.store(torch.cat([clean, spoilt]), others=prompt(0, 300) + prompt(0, 300, req_index=1))
    out = rig.run(torch.cat([clean[-2:], spoilt[-1:]]), prompt(298, 300) + prompt(299, 300, req_index=1))
    rig.check(out[1], expected)
    assert out[[0, 2]].isnan().all()


@pytest.mark.parametrize("shape", [(6, 2, 20), (17, 1, 64)])
def test_head_norms_and_a_context_stored_without_queries(backend, shape):
    rig = Rig(backend, *shape)
    rig.norm, qkv = Norm(torch.rand(2, shape[2]) + 0.5, 0.3), rig.random(21)
    rig.store(qkv[:18, shape[0] * shape[2] :], others=prompt(0, 18))
    rig.check(rig.run(qkv[18:], prompt(18, 21)), rig.dense(qkv)[18:])


def test_a_layer_without_rope_and_with_a_scale_of_its_own(backend):
    rig = Rig(backend, 6, 2, 20)
    rig.angles, rig.scale, qkv = 0 * rig.angles, 0.07, rig.random(21)
    rig.check(rig.run(qkv, others=prompt(0, 21)), rig.dense(qkv))


@pytest.mark.parametrize("backend", [INTERPRETED[0], GPU, "reference"], indirect=True)
@pytest.mark.parametrize("shape", [(6, 2, 20), (2, 1, 512)])
def test_sinks_and_queries_alone(backend, shape):
    rig = Rig(backend, *shape, pages=9)
    rig.sinks, qkv = torch.tensor([3, 200, -200, 0, 5, -math.inf])[: shape[0]], rig.random(140)
    rig.store(qkv[:135], others=prompt(0, 135))
    rig.check(rig.run(qkv[135:], others=prompt(135, 140), queries_only=True), rig.dense(qkv)[135:])


def test_nan_in_a_sibling_stays_there(backend):
    rig = Rig(backend, 6, 2, 20)
    tree = rig.random(4)
    tree[1] = math.nan
    out = rig.run(tree, tree_rows([0, 0, 2], 0))
    rig.check(out[[0, 2, 3]], rig.dense(tree[[0, 2, 3]]))


@pytest.mark.parametrize("shape", SHAPES)
def test_commit_keeps_the_accepted_path(backend, shape):
    rig = Rig(backend, *shape)
    prefix, tree, rows = rig.random(13), rig.random(40), tree_rows(random_parents(40), 13)
    rig.store(torch.cat([tree, prefix]), rows, prompt(0, 13))
    path = path_to(rows[-1])
    rig.batch.chosen[:] = OFF_PATH
    rig.batch.chosen[path] = 0
    backend.commit(rig.cache, rig.batch)
    sequence = torch.cat([prefix, tree[path], rig.random(1)])
    out = rig.run(sequence[-1:], prompt(len(sequence) - 1, len(sequence)))
    rig.check(out[0], rig.dense(sequence)[-1])


@pytest.mark.parametrize("backend", [INTERPRETED[0], GPU], indirect=True)
def test_commit_takes_the_widest_heads(backend):
    test_commit_keeps_the_accepted_path(backend, (1, 1, 512))


def test_the_16_bit_cache_rounds_to_float16_and_gives_nan_beyond_it(cpu):
    rig = Rig(type(cpu)(float32=False, threads=2), 6, 2, 20, cache_dtype=torch.float16)
    rig.angles.zero_()  # so that both sides round the same keys
    qkv = rig.random(50)
    rig.check(rig.run(qkv, others=prompt(0, 50)), rig.dense(qkv))

    values = torch.cat([torch.logspace(-9, 4.8, 38) * torch.randn(38).sign(), torch.tensor([1e9, -1e9])])
    qkv[0, -40:] = values
    out = rig.run(qkv[:1], prompt(0, 1)).view(2, 3, 20)[:, 0].flatten()
    assert torch.equal(out[:-2], values[:-2].half().float()) and out[-2:].isnan().all()


@pytest.mark.parametrize("backend", [INTERPRETED[0], GPU], indirect=True)
@pytest.mark.parametrize("window", [None, 270])
def test_no_choice_of_tiles_or_of_company_changes_a_bit(backend, window, monkeypatch):
    """With at most four splits, their stride doubles at position 384, in the prompt and in the tree."""
    from specfast.kernels import attend, tiles

    monkeypatch.setattr(attend, "_PROGRAMS", 4)
    monkeypatch.setattr(attend, "_SHORTEST_SPLIT", 64)
    rig = Rig(backend, 3, 1, 8, window, pages=32)
    texts, tree = rig.random(2 * 390).view(2, 390, -1), rig.random(7)
    rig.store(texts.flatten(0, 1), others=prompt(0, 390) + prompt(0, 390, req_index=1))
    nodes, qkv = tree_rows([0, 0, 2, 1, 3, 0], 382, req_index=1), torch.cat([tree, texts[0, 379:]])
    found = rig.run(qkv, nodes, prompt(379, 390))
    rig.check(found[7:], rig.dense(texts[0])[379:])
    for tile in [(64, 5, 1, False), (128, 3, 29, False), (64, 5, 1, True), (128, 5, 8, True)]:
        with monkeypatch.context() as patch:
            patch.setattr(tiles, "ATTENTION", {64: tiles.AttentionTile(*tile)})
            assert torch.equal(rig.run(qkv, nodes, prompt(379, 390)), found), tile
    for position in (383, 384):
        assert torch.equal(
            rig.run(texts[0, position, None], prompt(position, position + 1))[0], found[position - 372]
        )
    path = path_to(nodes[5])
    assert torch.equal(rig.run(tree[path], prompt(382, 386, req_index=1)), found[path])


@pytest.mark.parametrize("backend", [INTERPRETED[1], GPU], indirect=True)
def test_rows_too_many_for_the_scratch_are_folded_in_wide_tiles_to_the_same_bits(backend, monkeypatch):
    """With one query to a row, a tile has more rows than are compared at a time."""
    rig = Rig(backend, 1, 1, 16, pages=25)
    a, b, nodes = rig.random(400), rig.random(9), tree_rows(random_parents(9), 0, req_index=1)
    rig.store(a, others=prompt(0, 400))
    rows = torch.cat([b, a[300:]]), nodes, prompt(300, 400)
    found = rig.run(*rows)
    assert backend.buffers()
    rig.check(found[9:], rig.dense(a)[300:])
    monkeypatch.setattr("specfast.kernels.attend._MOST_SCRATCH", 100_000)
    assert torch.equal(rig.run(*rows), found)
    assert not backend.buffers()


@pytest.mark.parametrize("backend", [INTERPRETED[0], GPU], indirect=True)
def test_a_launch_leaves_its_counters_at_zero(backend):
    rig = Rig(backend, 6, 2, 20)
    rig.run(rig.random(4), tree_rows([0, 0, 0], 0))
    (counters,) = (buffer for (name, *_), buffer in backend.buffers().items() if name == "counters")
    assert not counters.any()


@in_one_dtype
@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_a_later_value_that_is_no_number_spoils_only_the_rows_that_see_it(backend, junk):
    rig = Rig(backend, 2, 1, 20)
    qkv = rig.random(9)
    expected, qkv[6, -1] = rig.dense(qkv), junk
    out = rig.run(qkv, others=prompt(0, 9))
    rig.check(out[:6], expected[:6])
    assert not out[6:, -1].isfinite().any()
