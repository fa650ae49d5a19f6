"""Opens the weight files of a folder, which are safetensors or pickles."""

import json
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specfast.checkpoint.folder import Folder
from specfast.checkpoint.tensors import FORMATS, Index, StoredTensor, damaged
from specfast.errors import ModelError

_DTYPES = {
    **{name: format.dtype for name, format in FORMATS.items()},
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_MAPPED = 1 << 24  # After this many bytes, a file is mapped again.


class _Safetensors:
    """Maps its file afresh now and then, so what was read does not stay resident.

    The safetensors package would parse the header for each mapping, and one with many experts has
    megabytes. So the package only checks the file.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read = 0
        self._mapping: np.ndarray | None = None
        try:
            with safe_open(path, framework="pt"), path.open("rb") as file:
                self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self._start = file.tell()
            self._size = path.stat().st_size
        except (SafetensorError, OSError) as error:
            raise damaged(path, error) from error
        self._header.pop("__metadata__", None)

    def _data(self) -> np.ndarray:
        """Returns the bytes after the header. Another thread may drop the mapping meanwhile."""
        if (mapping := self._mapping) is None:
            try:
                file = torch.from_file(str(self._path), False, self._size, dtype=torch.uint8, device="cpu")
            except RuntimeError as error:
                raise damaged(self._path, error) from error
            self._mapping = mapping = file.numpy()[self._start :]
        return mapping

    def read(self, name: str, index: Index) -> Tensor:
        entry: dict[str, Any] = self._header[name]
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise ModelError(f"{self._path}: {name} is stored as {entry['dtype']}, which is not supported")
        data = self._data()[slice(*entry["data_offsets"])]
        flat = torch.frombuffer(data, dtype=dtype) if len(data) else torch.empty(0, dtype=dtype)
        values = flat.view(entry["shape"])[index]
        self._read += values.nbytes
        if self._read > _MAPPED:
            self._mapping = None
            self._read = 0
        return values

    def tensors(self) -> dict[str, StoredTensor]:
        return {
            name: StoredTensor.whole(partial(self.read, name), entry["dtype"], entry["shape"])
            for name, entry in sorted(self._header.items())
        }


def _pickled(path: Path) -> dict[str, StoredTensor]:
    """Opens a pickled checkpoint. One from before PyTorch 1.6 cannot be mapped, and is read whole."""
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        places = {name: (t.data_ptr(), t.shape, t.stride(), t.dtype) for name, t in tensors.items()}
    except Exception as error:  # Unpickling can raise anything.
        # The error is not quoted, because it advises switching the protection off.
        raise ModelError(
            f"{path} is truncated or damaged, or holds more than tensors ({type(error).__name__})"
        ) from error
    stored = {  # A tied head is the embedding under a second name.
        places[name]: StoredTensor.whole(t.detach().__getitem__, _NAMES.get(t.dtype, str(t.dtype)), t.shape)
        for name, t in tensors.items()
    }
    return {name: stored[place] for name, place in places.items()}


def read_tensors(files: Folder) -> dict[str, StoredTensor]:
    shards = (
        _Safetensors(path).tensors() if path.suffix == ".safetensors" else _pickled(path)
        for path in files.weights()
    )
    return {name: tensor for shard in shards for name, tensor in shard.items()}
