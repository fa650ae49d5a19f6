"""A position's logits are the same bits by every route through the target."""

import random

import pytest
import torch

from specfast.backends.state import write
from specfast.runtime.block_table import BlockTable
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.tree import committed_rows, root_row, tree_rows
from tests import tiny
from tests.models.test_decoder import IDS


class Probe:
    """Gives the target's raw logits for any rows."""

    def __init__(self, folder, **options):
        self.target = tiny.core(folder, draft=None, device="cpu", prefix_cache=False, **options).target
        self.block_table = BlockTable()

    def logits(self, rows, drafts=(), afresh=True):
        if afresh:
            self.target.pool.release(self.block_table)
        if drafts:
            write(self.target.decoder.batch.drafts[0], drafts, start=1)
        self.target.runner.run([SequenceInput.of(self.block_table, IDS, rows)])
        return self.target.decoder.logits[: len(rows)].clone()


@pytest.mark.parametrize("isa", tiny.INSTRUCTION_SETS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "float32"},
        {"dtype": "float16"},
        {"dtype": "bfloat16"},
        {"quantize": "int8"},
        {"quantize": "int4"},
    ],
    ids=str,
)
def test_logits_are_the_same_bits_by_every_route(target, options, isa, monkeypatch):
    monkeypatch.setenv("SPECFAST_ISA", isa)
    single = Probe(target, threads=1, **options)
    alone = torch.cat([single.logits(committed_rows(IDS, i, i + 1), afresh=False) for i in range(200)])
    rng = random.Random(0)
    for probe in (single, Probe(target, threads=2, **options)):
        for start, length in [(0, 9), (15, 2), (16, 17), (29, 64), (130, 7), (127, 30)]:
            expected, root = alone[start : start + length], root_row(IDS[start], start, 0)
            assert torch.equal(probe.logits(committed_rows(IDS, start, start + length)), expected)

            chain = IDS[start + 1 : start + length]
            assert torch.equal(probe.logits(tree_rows(root, range(length - 1)), chain), expected)

            parents, tokens, path = [], [], [0]
            for token in chain[:20]:  # the true path, among wrong branches
                for _ in range(rng.randrange(3)):
                    parents.append(rng.randrange(len(parents) + 1))
                    tokens.append(rng.randrange(267))
                parents.append(path[-1])
                tokens.append(token)
                path.append(len(tokens))
            tree = probe.logits(tree_rows(root, parents), tokens)
            assert torch.equal(tree[path], expected[: len(path)])
