"""What the benchmarks share: timing, and the machine's read bandwidth."""

import platform
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, TypeVar, cast

import torch
import typer

_FOLDER = Path(__file__).resolve().parent
sys.path.append(str(_FOLDER.parent))  # for a checkout that has not been installed

from specfast.backends.base import Backend
from specfast.cli import terminal
from specfast.runtime.kv_pool import BlockTable, bytes_per_token
from specfast.runtime.model_runner import SequenceInput
from specfast.runtime.target import Target
from specfast.runtime.tree import root_row, tree_rows

if TYPE_CHECKING:
    from specfast.backends.cpu import CpuBackend

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

Key = TypeVar("Key")
Work = Callable[[], object]


def run(app: typer.Typer) -> None:
    # Python puts a script's folder first on the path. There kernels.py would hide the PyPI package
    # `kernels`, which transformers imports when the first tokenizer is loaded.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _FOLDER]
    terminal.run(app)


def bytes_per_pass(target: Target, context: float) -> float:
    """Returns the bytes that plain decoding has to read for a token: the weights and the cache."""
    decoder = target.decoder
    return decoder.weights.bytes_per_pass + context * bytes_per_token(decoder.config, decoder.backend)


def seconds(work: Work, device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def medians(measures: Mapping[Key, Callable[[], float]], repeats: int) -> dict[Key, float]:
    """Returns each measure's median. They take turns, and the first turn only warms them up."""
    turns = [[measure() for measure in measures.values()] for _ in range(1 + repeats)]
    return {key: median(turn[index] for turn in turns[1:]) for index, key in enumerate(measures)}


class TimedPass:
    """Runs the target over a chain of rows, behind a cache that is filled with noise instead of a prefill."""

    def __init__(self, target: Target, longest: int) -> None:
        self._target, self._block_table = target, BlockTable()
        target.pool.reserve(self._block_table, longest)
        for pool in (target.pool.cache.keys, target.pool.cache.values):
            noise = torch.randn_like(pool[0, :, : len(self._block_table.pages)])
            pool[:, :, self._block_table.pages] = noise

    def run(self, rows: int, context: int) -> None:
        self._block_table.num_computed = context
        chain = tree_rows(root_row(0, context, context + 1), range(rows - 1))
        self._target.runner.run([SequenceInput.of(self._block_table, [], chain)])


class Bandwidth:
    """Reads a buffer far larger than any cache, with the back end's threads."""

    def __init__(self, backend: Backend) -> None:
        self._device, self._bytes = backend.device, 1 << 30
        self._ways: list[Work]
        if backend.name == "cpu":
            from specfast.backends.cpu import allocate

            data, native = allocate(self._bytes, huge_pages=True).fill_(1), cast("CpuBackend", backend).native
            self._ways = [partial(native.read, data, ahead) for ahead in (0, 512, 2048, 8192)]
        else:
            # It reads several times, or a GPU's time to start and to report back would count as reading.
            ones, times = torch.ones(self._bytes // 4, device=backend.device), 8
            self._ways, self._bytes = [lambda: [ones.sum() for _ in range(times)]], times * self._bytes

    def measure(self) -> float:
        """Returns bytes per second, with whichever prefetch distance is fastest just now."""
        return self._bytes / min(seconds(way, self._device) for way in self._ways)


def describe(backend: Backend) -> str:
    if backend.device.type == "cuda":
        return f"{torch.cuda.get_device_name(backend.device)}, {backend.name} back end"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    chip = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    cpu = cast("CpuBackend", backend)
    details = f" ({cpu.isa}, {cpu.threads} threads)" if backend.name == "cpu" else ""
    return f"{chip}, {backend.name} back end{details}"
