"""What the benchmarks share: their start, and the medians of measures that take turns."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import TypeVar

import typer

_FOLDER = Path(__file__).resolve().parent
sys.path.append(str(_FOLDER.parent))  # for a checkout that has not been installed

from specfast.cli import terminal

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
