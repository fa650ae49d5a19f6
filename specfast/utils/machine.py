"""Finds the cores and the memory that this process may use, inside a container too."""

import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from specfast.errors import CapacityError, SpecfastError, one_line

CAPTURING = threading.Lock()  # A CUDA graph's capture can bear neither another, nor that memory is freed.
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# PyTorch, the system, the dynamic linker and Python's threads each have their own words for it.
_NO_MEMORY = re.compile(
    "out of memory|can(not|'t) allocate memory|bad_alloc|failed to map segment|can't start new thread",
    re.IGNORECASE,
)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _control_groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroups (version 1 or 2) and of their ancestors."""
    for line in _words(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))


def cores() -> int:
    """Returns the number of physical cores, capped by the affinity mask and the CPU quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _control_groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def free_memory(device: torch.device) -> int:
    """Returns the bytes that can still be allocated on the device. Cached files do not count as used."""
    if device.type == "cuda":
        with CAPTURING:
            torch.cuda.empty_cache()  # Otherwise the memory of a closed engine would count as used.
        return int(torch.cuda.mem_get_info(device)[0])
    limits = [psutil.virtual_memory().available]
    process = psutil.Process()
    if hasattr(process, "rlimit"):  # These are the limits of `ulimit -v` and `ulimit -d`.
        used = process.memory_info()
        for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (most := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                limits.append(most - taken)
    for group in _control_groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=False))
            limits.append(int(limit[0]) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return min(limits)


def as_capacity_error(error: Exception) -> Exception:
    """Returns a CapacityError if the error or its cause is a failed allocation, and else the error."""
    cause: BaseException | None = error
    while cause and not isinstance(error, CapacityError):
        from_system = not isinstance(cause, SpecfastError)  # Our own messages can quote a user's text.
        if isinstance(cause, MemoryError) or (from_system and _NO_MEMORY.search(str(cause))):
            found = CapacityError(
                f"memory has run out ({one_line(cause)}): lower max_batch, max_context or cache_tokens,"
                " or quantize"
            )
            found.__cause__ = error
            return found
        cause = cause.__cause__
    return error


@contextmanager
def capacity_errors() -> Iterator[None]:
    """Turns a failed allocation into a CapacityError."""
    try:
        yield
    except Exception as error:
        if (found := as_capacity_error(error)) is error:
            raise
        raise found from error
