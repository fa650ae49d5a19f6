"""Opens whatever a user names as a model: a checkpoint, a GGUF file, or an adapter with its base."""

import os

from specfast.checkpoint.files import ModelFiles
from specfast.checkpoint.folder import AdapterFiles, IsAdapter
from specfast.checkpoint.gguf.files import GgufFiles
from specfast.checkpoint.gguf.search import find_gguf
from specfast.checkpoint.lora import Adapter
from specfast.errors import ModelError
from specfast.models.families import GGUF_ARCHITECTURES

Name = str | os.PathLike[str]


def _whole(model: Name, revision: str | None, adapter: Adapter | None = None) -> ModelFiles:
    shards = find_gguf(model, revision, GGUF_ARCHITECTURES)
    files = GgufFiles(os.fspath(model), shards, GGUF_ARCHITECTURES) if shards else ModelFiles(model, revision)
    files.adapter = adapter
    return files


def open_model(model: Name, revision: str | None = None, adapter: Name | None = None) -> ModelFiles:
    if adapter is not None:
        return _whole(model, revision, Adapter(AdapterFiles(adapter)))
    try:
        return _whole(model, revision)
    except IsAdapter:
        lora = Adapter(AdapterFiles(model, revision))
    remedy = f"name the base as the model, and {lora.files.name} as its adapter (--adapter)"
    if not lora.base:
        raise ModelError(f"{lora.files.name} does not say which model it adapts: {remedy}")
    try:
        return _whole(lora.base, lora.revision, lora)
    except ModelError as error:
        raise ModelError(
            f"the base of {lora.files.name} cannot be opened ({error}); for another, {remedy}"
        ) from error
