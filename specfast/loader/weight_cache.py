"""Keeps a model's packed weights in the user's cache folder, so that a later start only maps them.

A file is one line of JSON, padded to a page, and then the blocks of each matrix.
"""

import contextlib
import json
import math
import mmap
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from specfast.checkpoint.files import ModelFiles
from specfast.errors import SettingError
from specfast.models.stored import StoredMatrix
from specfast.utils.logging import log

if TYPE_CHECKING:
    from specfast.backends.cpu.backend import CpuBackend

_FORMAT_VERSION = 1
_HEADER_BYTES = 4096
_LIMIT_VARIABLE = "SPECFAST_CACHE_GB"
_DEFAULT_LIMIT_GB = "20"
_SMALLEST_BYTES = 32 << 20  # Smaller weights are packed in a few milliseconds.
_CHUNK_BYTES = 16 << 20  # Each thread checksums this much at a time.
_SUFFIX = ".weights"


def _code_digest() -> str:
    """Hashes the package, since a change to almost any of its files can change a packed weight."""
    package = Path(__file__).parents[1]
    paths = sorted(path for pattern in ("*.so", "**/*.py") for path in package.glob(pattern))
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


_CODE = _code_digest()  # An upgrade can replace the files while this process runs.


def _limit() -> float:
    given = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with contextlib.suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return float(given) * 1e9
    raise SettingError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, or 0 for no cache, not {given!r}")


def _sources(files: ModelFiles) -> dict[Path, float]:
    """Returns the files that the weights are made from, each with the time at which its model was opened."""
    found: dict[Path, float] = {}
    for source in [files, files.adapter.files] if files.adapter else [files]:
        configs = [source.local(path.name) for path in sorted(source.folder.glob("*config.json"))]
        found |= {path.resolve(): source.opened_at for path in [*source.weights(), *configs] if path}
    return found


def _checksum(blocks: Iterable[Tensor], threads: int) -> str:
    from xxhash import xxh3_128_digest, xxh3_128_hexdigest  # A GPU runs without this package.

    chunks = [chunk.numpy().data for block in blocks for chunk in block.split(_CHUNK_BYTES)]
    with ThreadPoolExecutor(threads) as pool:
        return xxh3_128_hexdigest(b"".join(pool.map(xxh3_128_digest, chunks)))


def _huge_file_bytes() -> int:
    """Returns how much of this process's files Linux has mapped in huge pages."""
    with contextlib.suppress(OSError):
        if found := re.search(r"FilePmdMapped: +(\d+) kB", Path("/proc/self/smaps_rollup").read_text()):
            return 1024 * int(found[1])
    return 0


class WeightCache:
    """The file that holds these matrices of a model, in this order, as this back end packs them."""

    def __init__(self, files: ModelFiles, matrices: Sequence[StoredMatrix], backend: "CpuBackend") -> None:
        sizes = [replace(matrix, rest=None).size(backend) for matrix in matrices]
        # int4's calibration runs the model, so it depends on whether activations are rounded.
        settings = (
            [(matrix.format, matrix.parts[0].shape) for matrix in matrices],
            backend.isa,
            backend.may_round,
        )
        self._name = files.name
        self._sizes = sizes
        self._backend = backend
        self._limit = _limit()
        self._padded = [size + -size % 64 for size in sizes]  # The kernels need whole cache lines.
        self._file_bytes = _HEADER_BYTES + sum(self._padded)
        folder = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        sources = _sources(files)
        stats = {path: path.stat() for path in sources}
        settled = all(stats[path].st_ctime <= opened_at for path, opened_at in sources.items())
        self._enabled = settled and _SMALLEST_BYTES <= self._file_bytes <= self._limit
        # The name says which weights these are, and the stamp whether they are current.
        key = sha256(repr((list(sources), settings)).encode()).hexdigest()
        self._path = Path(folder, "specfast", key + _SUFFIX)
        changes = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats.values()]
        self._stamp = sha256(repr((key, changes, _CODE, torch.__version__)).encode()).hexdigest()

    def _header(self, blocks: Iterable[Tensor]) -> bytes:
        checksum = _checksum(blocks, self._backend.threads)
        fields = {"format_version": _FORMAT_VERSION, "stamp": self._stamp, "checksum": checksum}
        return json.dumps(fields).encode().ljust(_HEADER_BYTES - 1) + b"\n"

    def load(self) -> list[Tensor] | None:
        """Maps each matrix's blocks. Returns None if the file is missing, stale or damaged."""
        if not self._enabled:
            return None
        try:
            with self._path.open("rb") as file:
                memory = mmap.mmap(file.fileno(), self._file_bytes, access=mmap.ACCESS_COPY)
        except (OSError, ValueError):  # A file that is too short gives the latter.
            return None
        with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels take the hint.
            memory.madvise(mmap.MADV_HUGEPAGE)
        header = memory[:_HEADER_BYTES]
        if self._stamp.encode() not in header:
            return None
        huge_before = _huge_file_bytes()
        data = torch.frombuffer(memory, dtype=torch.uint8, offset=_HEADER_BYTES)
        if header != self._header(self._blocks(data)):  # This reads, and so maps, every page.
            log.warning("%s is damaged, so %s is packed anew", self._path, self._name)
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)  # Eviction takes the files that were used longest ago.
        # From small pages, decoding is 8% slower. Only recent kernels and file systems map huge ones.
        if sys.platform == "linux" and _huge_file_bytes() - huge_before < len(data) / 2:
            data = self._backend.copy_to_huge_pages(data)
        return self._blocks(data)

    def _blocks(self, data: Tensor) -> list[Tensor]:
        return [block[:size] for block, size in zip(data.split(self._padded), self._sizes, strict=True)]

    def save(self, blocks: Sequence[Tensor]) -> None:
        if not self._enabled:
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_room()
            self._write(blocks)
        except OSError as error:
            log.warning(
                "the packed weights of %s cannot be kept in %s (%s); %s=0 turns that cache off",
                *(self._name, self._path.parent, error.strerror, _LIMIT_VARIABLE),
            )

    def _make_room(self) -> None:
        self._path.unlink(missing_ok=True)
        stats = {}
        for path in self._path.parent.glob("*" + _SUFFIX):
            with contextlib.suppress(FileNotFoundError):  # Another process is making room too.
                stats[path] = path.stat()
        used = sum(stat.st_size for stat in stats.values())
        room = min(self._limit, (used + shutil.disk_usage(self._path.parent).free) / 2)
        if self._file_bytes > room:
            raise OSError(0, "it would take over half of the disk's free space")
        for path in sorted(stats, key=lambda path: stats[path].st_mtime):
            if used + self._file_bytes > room:
                path.unlink(missing_ok=True)
                used -= stats[path].st_size

    def _write(self, blocks: Sequence[Tensor]) -> None:
        """Writes under another name first. What a killed process leaves there is evicted like any file."""
        descriptor, partial = tempfile.mkstemp(_SUFFIX, "partial-", self._path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(self._header(blocks))
                for block, padded in zip(blocks, self._padded, strict=True):
                    file.write(block.numpy().data)
                    file.write(bytes(padded - len(block)))
            os.replace(partial, self._path)
        finally:
            Path(partial).unlink(missing_ok=True)
