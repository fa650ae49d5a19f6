"""Identifies a model by the contents of its files, wherever they are and whatever they are called."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from specfast.checkpoint.files import ModelFiles
from specfast.models.families import read_config
from specfast.text.tokenizer_files import tokenizer_files

_CHUNK = 1 << 24


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def fingerprint(files: ModelFiles) -> str:
    """Hashes the weights, the configs and the tokenizer, and those of an adapter. It reads them all."""
    read_config(files)  # That fetches the index of the weights, if it matters.
    paths: set[Path | None] = {files.local("generation_config.json")}
    for source in [files, files.adapter.files] if files.adapter else [files]:
        paths.update([source.local(source.CONFIG), *source.weights(), *tokenizer_files(source)])
    with ThreadPoolExecutor(4) as threads:
        digests = sorted(threads.map(_digest, filter(None, paths)))
    return hashlib.sha256("".join(digests).encode()).hexdigest()
