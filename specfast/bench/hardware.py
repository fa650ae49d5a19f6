"""Describes the hardware, and measures how fast it reads memory."""

import platform
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from specfast.backends.base import Backend
from specfast.runtime.target import Target

if TYPE_CHECKING:
    from specfast.backends.cpu.backend import CpuBackend

Work = Callable[[], object]


def bytes_per_pass(target: Target, context: float) -> float:
    """Returns the bytes that plain decoding has to read for a token: the weights and the cache."""
    caches = sum(
        layer.mixer.cache_spec.bytes_read(target.backend, context) for layer in target.decoder.config.layers
    )
    return target.config.bytes_per_pass + caches


def seconds(work: Work, device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


class Bandwidth:
    """Reads a buffer far larger than any cache, with the back end's threads."""

    def __init__(self, backend: Backend) -> None:
        self._device = backend.device
        self._bytes = 1 << 30
        if backend.name == "cpu":
            from specfast.backends.cpu.backend import allocate

            data = allocate(self._bytes, huge_pages=True).fill_(1)
            native = cast("CpuBackend", backend).native
            self._ways: list[Work] = [partial(native.read, data, ahead) for ahead in (0, 512, 2048, 8192)]
        else:
            # It reads several times, or a GPU's time to start and to report back would count as reading.
            ones = torch.ones(self._bytes // 4, device=backend.device)
            times = 8
            self._ways = [lambda: [ones.sum() for _ in range(times)]]
            self._bytes = times * self._bytes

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
