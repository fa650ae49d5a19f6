"""What the benchmarks share: the machine's read bandwidth, and a look inside an engine."""

import platform
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from specfast import Engine
from specfast.backends.base import Backend
from specfast.backends.cpu import CpuBackend, allocate
from specfast.target import Target

# Python puts a script's folder first on the path. There kernels.py would hide the PyPI package
# `kernels`, which transformers imports when the first tokenizer is loaded.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def target_of(engine: Engine) -> Target:
    return engine._scheduler.models[0]


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


class Bandwidth:
    """Reads a buffer far larger than any cache, with the back end's threads."""

    def __init__(self, backend: Backend) -> None:
        self._device, self._bytes = backend.device, 1 << 30
        self._ways: list[Callable[[], object]]
        if isinstance(backend, CpuBackend):
            data = allocate(self._bytes, huge_pages=True).fill_(1)
            self._ways = [partial(backend.native.read, data, ahead) for ahead in (0, 512, 2048)]
        else:
            self._ways = [torch.ones(self._bytes // 4, device=backend.device).sum]

    def measure(self) -> float:
        """Bytes per second, by whichever distance of prefetching is fastest just now."""
        return self._bytes / min(seconds(way, self._device) for way in self._ways)


def describe(backend: Backend) -> str:
    if backend.device.type == "cuda":
        return f"{torch.cuda.get_device_name(backend.device)}, {backend.name} back end"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    chip = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    details = f" ({backend.isa}, {backend.threads} threads)" if isinstance(backend, CpuBackend) else ""
    return f"{chip}, {backend.name} back end{details}"
