"""The one way in which the benchmarks time a target: its passes, its plain decoding and its memory.

Each function returns a measure, for `measure.medians` to take in turn with others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from specfast.backends.base import Backend
from specfast.backends.state import NODES, write
from specfast.bench.hardware import Work, seconds
from specfast.engine.core import EngineCore
from specfast.runtime.block_table import BlockTable
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.target import Target
from specfast.runtime.tree import root_row, tree_rows

Measure = Callable[[], float]


def prompt(length: int) -> list[int]:
    """Returns tokens that every model has, and that seldom repeat."""
    return [3 + index * 7919 % 256 for index in range(length)]


def bucket(backend: Backend, rows: int) -> int:
    return next(size for size in backend.buckets if size >= rows)


def timer(work: Work, backend: Backend) -> Measure:
    """Measures the seconds until the device has done the work."""
    return partial(seconds, work, backend.device)


def decoding(engine: EngineCore, context: int, tokens: int, **settings: Any) -> Measure:
    """Measures the tokens/s of plain decoding behind a prompt of `context` tokens."""
    run = partial(engine.generate, prompt(context), max_new_tokens=tokens, speculate=0)
    return lambda: run(**{"ignore_eos": True, **settings}).stats.tokens_per_second


def prefill(engine: EngineCore, length: int) -> Measure:
    """Measures the tokens/s with which a prompt is read."""
    return lambda: length / engine.generate(prompt(length), max_new_tokens=1).stats.time_to_first_token


class ChainPass:
    """Runs the target over a chain of rows, behind at most `longest` tokens in the cache.

    The cache is filled with noise, which is far quicker than a prefill. Experts and recurrent layers need
    `prefilled`, as their time depends on what they are given.
    """

    def __init__(self, target: Target, longest: int, prefilled: bool = False) -> None:
        self._target = target
        self._block_table = BlockTable()
        target.pool.reserve(self._block_table, longest)
        write(target.batch.drafts[0], prompt(NODES))
        if prefilled:
            target.runner.run([SequenceInput(self._block_table, prompt(longest), [], 0, longest)])
            return
        for cache in target.pool.cache.paged:
            for entries in (cache.keys, cache.values):
                # The pool of sliding layers has fewer pages.
                pages = [page for page in self._block_table.pages if page < entries.shape[2]]
                entries[:, :, pages] = torch.randn_like(entries[0, :, : len(pages)])

    def run(self, rows: int, context: int) -> None:
        """Runs the pass, and leaves its rows in the target's batch."""
        self._block_table.num_computed = context
        chain = tree_rows(root_row(0, context, context + 1), range(rows - 1))
        self._target.runner.run([SequenceInput.of(self._block_table, [], chain)])

    def timer(self, rows: int, context: int) -> Measure:
        return timer(partial(self.run, rows, context), self._target.backend)
