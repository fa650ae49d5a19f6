"""Finds the GGUF file, or the shards, that a path or a name like `owner/repo:Q4_K_M` stands for."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.folder import AdapterFiles, Folder, is_at_hand, no_pointer, starts_with
from specfast.checkpoint.gguf.architectures import Architecture, find_model_type
from specfast.checkpoint.gguf.header import read_header
from specfast.checkpoint.hub import download, from_hub, hub_answers, is_hub_id, read_start
from specfast.errors import ModelError

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# This is the end of a file's name, from its kind on, as in -UD-Q4_K_XL.gguf.
_KIND = re.compile(r"([-._](UD-)?([IT]?Q\d|B?F16|F32|MXFP4|NVFP4)[^.]*)?\.gguf$", re.IGNORECASE)
_USUAL_KIND = "Q4_K_M"  # As in llama.cpp, a repository's name alone stands for this file.


def _shards(name: str) -> list[str]:
    if not (found := _SHARD.search(name)):
        return [name]
    return [_SHARD.sub(f"-{number:05}-of-{found[2]}", name) for number in range(1, max(int(found[2]), 1) + 1)]


def _models(names: Iterable[str]) -> list[str]:
    """Returns each model's first file, without vision encoders, drafters and importance matrices."""
    files = (
        name
        for name in names
        if name.lower().endswith(".gguf")
        and not re.search(r"mmproj|(^|/)(mtp|eagle3|dflash|dspark)[-/]|(^|[./_-])imatrix\.gguf", name.lower())
    )
    return sorted({_shards(name)[0] for name in files})


def _mtp_of(model: str, names: Iterable[str]) -> str | None:
    """Picks the MTP layer that is named after a model's file, if possible one of its kind or in Q8_0."""
    own = PurePosixPath(_SHARD.sub("", model.lower())).name
    own_stem = _KIND.sub("", own)
    candidates = {}
    for name in sorted(names):
        file = PurePosixPath(name.lower()).name
        stem = _KIND.sub("", file.removeprefix("mtp-"))  # The converter may leave the model's size out of it.
        if (
            file.startswith("mtp-")
            and file.endswith(".gguf")
            and re.match(rf"{re.escape(stem)}(-|$)", own_stem)
        ):
            candidates[name] = len(stem), file == f"mtp-{own}", "q8_0" in file
    return max(candidates, key=candidates.__getitem__, default=None)


def mtp_file(model: Path) -> Path | None:
    """Finds the MTP layer beside a model's file or above the folder of its shards, or in MTP/ there."""
    for folder in model.parents[: 2 if _SHARD.search(model.name) else 1]:
        paths = *folder.glob("*.gguf"), *folder.glob("MTP/*.gguf")
        if name := _mtp_of(model.name, (path.relative_to(folder).as_posix() for path in paths)):
            return folder / name
    return None


def _of_kind(models: list[str], tag: str) -> list[str]:
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    return [tag] if tag in models else [name for name in models if not tag or pattern.search(name)]


def _choose(place: str, models: list[str], tag: str) -> str:
    matching = _of_kind(models, tag)
    if len(matching) == 1:
        return matching[0]
    if not models:
        raise ModelError(f"{place} has no GGUF file: leave ':{tag}' out")
    problem = "several GGUF files" if matching else "no GGUF file"
    if tag:
        problem += f" of the kind {tag}"
    raise ModelError(
        f"{place} has {problem}: add a colon and a kind like Q4_K_M or one"
        f" of the names {', '.join((matching or models)[:30])}"
    )


def _within(folder: Path, pattern: str = "**/*") -> list[str]:
    return _models(path.relative_to(folder).as_posix() for path in folder.glob(pattern))


def _local(first: Path) -> list[Path]:
    paths = [first.with_name(name) for name in _shards(first.name)]
    for path in paths:
        if not path.is_file():
            hint = ": all shards must lie in one folder" if len(paths) > 1 else ""
            raise ModelError(f"there is no file {path}{hint}")
    return [no_pointer(path) for path in paths]


def _cached(repo: str, tag: str, revision: str | None) -> list[Path]:
    """Looks into the cache's layout itself, since the hub's client only finds files by their names."""
    home = Path(constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    with contextlib.suppress(OSError, ModelError):
        reference = home / "refs" / (revision or "main")
        folder = home / "snapshots" / (reference.read_text() if reference.is_file() else revision or "main")
        return _local(folder / _choose(repo, _within(folder), tag))
    return []


def _check_before_download(
    repo: str, shards: list[str], revision: str | None, known: Mapping[str, Architecture]
) -> None:
    """Fetches only the files' headers, which show an architecture or a type that is not supported."""
    for name in shards:
        if isinstance(huggingface_hub.try_to_load_from_cache(repo, name, revision=revision), str):
            continue
        title = f"{repo}:{name}"
        header = read_start(repo, name, revision, partial(read_header, title=title))
        if header and name == shards[0]:
            find_model_type(known, Fields(header.metadata, title))


def _on_hub(repo: str, tag: str, revision: str | None, known: Mapping[str, Architecture]) -> list[Path]:
    info = from_hub(repo, revision, lambda: huggingface_hub.model_info(repo, revision=revision))
    names = [each.rfilename for each in info.siblings or ()] if info else [tag]
    if not tag and (not _models(names) or any(name.endswith((".safetensors", ".bin")) for name in names)):
        return []
    if not info and not _models(names):
        raise ModelError(
            f"cannot get {repo}: the hub has no such model, or does not list its files; name one in full,"
            f" like {repo}:model-{tag}.gguf"
        )
    if not tag and _of_kind(_models(names), _USUAL_KIND):
        tag = _USUAL_KIND
    chosen = _choose(repo, _models(names), tag)
    _check_before_download(repo, _shards(chosen), revision, known)
    # This comes first, since a model that is in the cache is taken to be complete.
    if mtp := _mtp_of(chosen, names):
        download(repo, mtp, revision)
    paths = []
    for name in _shards(chosen):
        if not (path := download(repo, name, revision)):
            raise ModelError(f"cannot get {repo}: the hub has no such model, or it has no {name}")
        paths.append(path)
    return paths


def find_gguf(
    model: str | os.PathLike[str], revision: str | None, known: Mapping[str, Architecture]
) -> list[Path]:
    """Returns the files, downloaded if need be, or none if the name stands for a model of another kind."""
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    (place, _, tag) = name.rpartition(":")
    if name and os.path.isdir(path):
        is_other_kind = any((path / file).is_file() for file in (*Folder.WEIGHTS, AdapterFiles.CONFIG))
        models = [] if is_other_kind else _within(path, "*")
        return _local(path / _choose(name, models, "")) if models else []
    if os.path.isfile(path):
        # Ollama's files have no suffix.
        return _local(path) if path.suffix.lower() == ".gguf" or starts_with(path, b"GGUF") else []
    if place and tag and os.path.isdir(folder := Path(os.path.expanduser(place))):
        return _local(folder / _choose(place, _within(folder), tag))
    if place and tag and is_hub_id(place):
        return _cached(place, tag, revision) or _on_hub(place, tag, revision, known)
    if name.lower().endswith(".gguf"):
        raise ModelError(f"there is no file {name}; one on the hub is named like owner/repo:Q4_K_M")
    if isinstance(model, str) and "gguf" in name.lower() and is_hub_id(name) and not is_at_hand(name):
        if usual := _cached(name, _USUAL_KIND, revision):
            return usual
        # Only the hub knows whether the one file in the cache is the repository's only one.
        cached = _cached(name, "", revision)
        return cached if cached and not hub_answers(name) else _on_hub(name, "", revision, known)
    return []
