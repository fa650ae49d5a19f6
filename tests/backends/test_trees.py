"""grow: the reference against worked examples, and the kernels against it."""

import math
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from specfast.backends.state import NODES, ForwardBatch, Row, Sampler, SamplingParams
from specfast.backends.trees import BRANCHES, COST_TABLE, MISS_LOGIT, TREE, DraftTrees, Growth, Shape
from specfast.planning.calibration import Calibration
from specfast.runtime.tree import committed_rows, root_row
from tests.backends.helpers import CPU, GPU, INTERPRETED

SLOTS = 3
KERNELS = ["portable", INTERPRETED[0], GPU]  # Every instruction set runs the same C++.
everywhere = pytest.mark.parametrize("backend", [*KERNELS, "reference"], indirect=True)


class Round:
    """Drafts with a function from a request slot and a path to a ranking, as {token: score}."""

    def __init__(self, backend, shapes, drafter, guesses=(), others=(), temperature=0, **costs):
        self.backend, self.drafter, self.batch = (
            backend,
            drafter,
            ForwardBatch(NODES * SLOTS + 90, SLOTS, CPU),
        )
        self.trees, self.sampler = DraftTrees(self.batch), Sampler(1, SLOTS, CPU)
        self.sampler.settings[:] = torch.tensor(SamplingParams(temperature))
        self.roots = [root_row(70 + i, 100 + i, 101 + i, SLOTS - 1 - i) for i in range(len(shapes))]
        self.trees.plain.write(self.roots, others)
        self.trees.guesses[: len(guesses)] = torch.tensor(guesses, dtype=torch.int32)
        table = self.trees.costs.numpy().view(COST_TABLE)
        Calibration().fill(table)
        for name, value in costs.items():
            table[name] = value
        nodes = []
        for index, (shape, root) in enumerate(zip(shapes, self.roots, strict=True)):
            self.trees.shapes[index] = torch.tensor(shape._replace(fresh=shape.ranked, first=len(nodes)))
            nodes += [(root.req_index, (0,) * depth) for depth in range(shape.ranked)]
        self.passes = []
        for _ in range(max(shape.most_passes for shape in shapes) - 1):
            self._step(nodes, last=False)
            self.passes.append(self.batch.read())
            nodes = self.paths()
        self._step(nodes, last=True)
        self.state = self.trees.state.numpy().view(TREE)[: len(shapes), 0]

    def _step(self, nodes, last):
        self.trees.scores[:] = -math.inf
        for row, node in enumerate(nodes):
            ranking = self.drafter(*node)
            self.trees.tokens[row, : len(ranking)] = torch.tensor(list(ranking))
            self.trees.scores[row, : len(ranking)] = torch.tensor(list(ranking.values()))
        self.backend.grow(self.trees, self.batch, self.sampler, last)

    def paths(self):
        """Returns the request slot and the drafted tokens that each output row sees."""
        drafts, rows = self.batch.drafts.tolist(), self.batch.read()[: int(self.batch.outputs)]
        return [
            (
                row.req_index,
                tuple(drafts[row.req_index][i] for i in range(1, NODES) if row.ancestors >> i & 1),
            )
            for row in rows
        ]

    def tree(self):
        return [path for _, path in self.paths()]


def ranked(growth, nodes, depth, passes, **more):
    return Shape(growth, nodes, depth, width=4, ranked_depth=depth, most_passes=passes, ranked=1, **more)


@everywhere
def test_a_chain_takes_the_best_candidates_and_leaves_the_prefill_behind_it(backend):
    prefill = committed_rows(range(200), 110, 200, 1)
    done = Round(
        backend,
        [ranked(Growth.CHAIN, 3, 3, 3, draft_base=40), Shape()],
        lambda _, path: {len(path): 0, 9: 0},
        others=prefill,
    )
    assert done.tree() == [(), (0,), (0, 1), (0, 1, 2), ()]
    assert done.passes == [[Row(0, 2, 41, 40, 1, 0b11, 102)], [Row(0, 2, 42, 40, 2, 0b111, 103)]]
    assert done.batch.read()[3:] == [Row(0, 2, 103, 100, 3, 0b1111, 104), done.roots[1], *prefill]


@everywhere
def test_a_guess_and_a_drafter_share_one_tree(backend):
    shape = ranked(Growth.PLANNED, 63, 3, 2, guess_length=3, match=8)
    done = Round(
        backend,
        [shape],
        lambda _, path: {2: 0} if path else {1: 0, 7: -1},
        [7, 8, 9],
        child_probabilities=1,
        child_weight=1,
    )
    assert sorted(done.tree()) == [(), (1,), (1, 2), (7,), (7, 2), (7, 8), (7, 8, 9)]
    first, second = Calibration().probabilities({1: 0, 7: -1}, MISS_LOGIT)
    probabilities = dict(zip(done.tree(), done.state["probabilities"][0].tolist(), strict=False))
    assert [probabilities[1,], probabilities[7,]] == pytest.approx([0.65 * first, 0.65 * second + 0.35])
    assert probabilities[7, 8, 9] == pytest.approx(probabilities[7,] * 0.5 * 0.8)


@everywhere
def test_a_block_gives_every_node_of_a_depth_the_same_children(backend):
    shape = Shape(Growth.LIKELIEST, 5, 9, block=1, ranked=2, most_passes=1)
    done = Round(backend, [shape], lambda _, path: {3: 0, 4: -0.5} if path else {1: 0, 2: -1})
    assert done.tree() == [(), (1,), (1, 3), (2,), (1, 4), (2, 3)]


@everywhere
@pytest.mark.parametrize(
    ("row", "draft_pass", "tree"), [(0.5, 0, 3), (0.87, 0, 2), (0.5, 0.5, 1), (0.99, 0, 0)]
)
def test_a_planned_tree_takes_only_what_pays(backend, row, draft_pass, tree):
    """Each node has 0.95 of its parent's probability, and the planner expects that."""
    costs = {
        "nodes": row * np.arange(NODES),
        "draft_pass": draft_pass,
        "child_probabilities": 0.95,
        "child_weight": 1 / NODES,
    }
    done = Round(backend, [ranked(Growth.PLANNED, 9, 9, 3)], lambda *_: {5: 0}, **costs)
    assert done.tree() == [(5,) * depth for depth in range(tree + 1)]
    assert [len(rows) for rows in done.passes] == [tree > 1, tree > 2]


def random_round(backend, seed):
    rng, shapes = random.Random(seed), []
    for index in range(rng.choice([1, SLOTS])):
        nodes, depth, kind = rng.choice([0, 3, 12, 63]), rng.choice([2, 63]), rng.choice([0, 1, 1, 1, 5])
        guess = index * NODES, rng.choice([0, 2, 30]), rng.choice([0, 1, 19])
        drafter = (
            min(rng.choice([1, 16]), nodes),
            rng.randrange(99),
            kind > 1,
            rng.choice([2, 63]) if kind else 0,
        )
        passes = rng.choice([1, 3, 6]) if kind == 1 else 1
        shapes.append(
            Shape(
                rng.choice([*Growth, Growth.PLANNED]),
                nodes,
                depth,
                *guess,
                *drafter,
                passes,
                rng.randrange(-999, 0),
                kind,
            )
        )

    def drafter(req_index, path):
        own = random.Random(f"{seed} {req_index} {path}")
        scores = sorted((own.gauss(0, 3) for _ in range(own.choice([1, 3, BRANCHES]))), reverse=True)
        return dict(zip(own.sample(range(BRANCHES), len(scores)), scores, strict=True))

    costs = {
        name: np.cumsum([0] + [rng.random() * 0.1 for _ in range(1, NODES)])
        for name in ("nodes", "expansions")
    }
    costs |= {
        "child_probabilities": [rng.random() for _ in range(NODES)],
        "child_weight": 1 / 32,
        "draft_pass": rng.random() / 2,
    }
    guesses = rng.choices(range(BRANCHES), k=SLOTS * NODES)
    return Round(backend, shapes, drafter, guesses, temperature=rng.choice([0, 0.7]), **costs)


@pytest.mark.parametrize("backend", KERNELS, indirect=True)
def test_grow_equals_the_reference(backend, reference):
    expanded = 0
    for seed in range(12 if backend.name == "triton" and not torch.cuda.is_available() else 100):
        one, other = (random_round(each, seed) for each in (backend, reference))
        assert (one.passes, one.batch.read(), one.paths()) == (
            other.passes,
            other.batch.read(),
            other.paths(),
        )
        for found, expected in zip(one.state, other.state, strict=True):
            assert (
                found["rankings"][: found["size"]].tolist()
                == expected["rankings"][: expected["size"]].tolist()
            )
            for name in ("probabilities", "expected", "pass_rows", "first"):
                assert_close(torch.tensor(found[name]), torch.tensor(expected[name]))
        expanded += sum(map(len, one.passes))
    assert expanded > seed
