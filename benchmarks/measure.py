"""What the benchmarks share: their start, and the timing of passes."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import TypeVar

import torch
import typer

_FOLDER = Path(__file__).resolve().parent
sys.path.append(str(_FOLDER.parent))  # for a checkout that has not been installed

from specfast.cli import terminal
from specfast.runtime.block_table import BlockTable
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.target import Target
from specfast.runtime.tree import root_row, tree_rows

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

Key = TypeVar("Key")


def run(app: typer.Typer) -> None:
    # Python puts a script's folder first on the path. There kernels.py would hide the PyPI package
    # `kernels`, which transformers imports on demand.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _FOLDER]
    terminal.run(app)


def medians(measures: Mapping[Key, Callable[[], float]], repeats: int) -> dict[Key, float]:
    """Returns each measure's median. They take turns, and the first turn only warms them up."""
    turns = [[measure() for measure in measures.values()] for _ in range(1 + repeats)]
    return {key: median(turn[index] for turn in turns[1:]) for index, key in enumerate(measures)}


class TimedPass:
    """Runs the target over a chain of rows, behind a cache that is filled with noise instead of a prefill."""

    def __init__(self, target: Target, longest: int) -> None:
        self._target = target
        self._block_table = BlockTable()
        target.pool.reserve(self._block_table, longest)
        for cache in target.pool.cache.paged:
            for entries in (cache.keys, cache.values):
                # The pool of sliding layers has fewer pages.
                pages = [page for page in self._block_table.pages if page < entries.shape[2]]
                entries[:, :, pages] = torch.randn_like(entries[0, :, : len(pages)])

    def run(self, rows: int, context: int) -> None:
        self._block_table.num_computed = context
        chain = tree_rows(root_row(0, context, context + 1), range(rows - 1))
        self._target.runner.run([SequenceInput.of(self._block_table, [], chain)])
