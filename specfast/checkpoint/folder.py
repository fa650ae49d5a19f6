"""Finds the files of a model or an adapter, in a local folder or on the Hugging Face hub."""

import contextlib
import json
import math
import os
import time
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub

from specfast.checkpoint.hub import download, is_hub_id
from specfast.errors import ModelError, one_line
from specfast.utils.logging import log

_INDEX = ".index.json"
# These are in the order of preference.
_WEIGHTS = tuple(name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX))
SAFETENSORS_INDEX = "model.safetensors" + _INDEX
_ADAPTER = "adapter_config.json"
_POINTER = b"version https://git-lfs"


class IsAdapter(ModelError):
    """What was to be opened as a model is an adapter for one."""


class Folder:
    """Gives access to the files of one model or adapter.

    A hub model's files are downloaded one by one as they are asked for, so a model that is refused
    for its config costs no more than that. The cache also remembers which files the hub does not
    have. So a model that has loaded once loads again without the network.
    """

    CONFIG = "config.json"
    WEIGHTS = _WEIGHTS

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self.folder = Path(os.path.expanduser(self.name))
        self._on_hub = not (self.name and os.path.isdir(self.folder))
        # A file that changes after this may be read half old and half new. The hub's files never change.
        self.opened_at = math.inf if self._on_hub else time.time()
        self.cached = False  # The weights were in the cache, so the model can do without the hub.
        self._hub_error: ModelError | None = None  # After this, the hub is not asked again.
        if self._on_hub:
            if os.path.exists(self.folder) or not isinstance(model, str) or not is_hub_id(self.name):
                raise ModelError(
                    f"{self.name!r} is neither a folder, a GGUF file nor a hub id like 'owner/name'"
                )
            self._find_on_hub(revision)
        self._check_adapter()
        if not self._has(self.CONFIG):
            raise self._lacks(f"{self.CONFIG}: name a model in the Hugging Face layout")

    @property
    def needs_download(self) -> bool:
        return not self.cached and self._on_hub

    def _has(self, name: str) -> bool:
        path = self.folder / name
        if not self._on_hub and os.path.islink(path) and not os.path.exists(path):
            raise ModelError(f"{path} is a link to a file that is gone: get the model again")
        return os.path.isfile(path)

    def _check_adapter(self) -> None:
        """Lets an adapter's config pass if it is all that a merge has left behind."""
        if self.CONFIG == _ADAPTER or not (self.folder / _ADAPTER).is_file():
            return
        if not any(map(self._is_complete, _WEIGHTS)) and not (self._on_hub and any(map(self.find, _WEIGHTS))):
            raise IsAdapter(f"{self.name} is a PEFT adapter, where a whole model is needed")
        for path in self.folder.glob("adapter_model.*"):
            raise ModelError(
                f"{self.name} has both full weights and a PEFT adapter: if the adapter has been merged into"
                f" them, remove {path.name}; if not, name the folder as the adapter of its base model"
            )

    def _lacks(self, what: str) -> ModelError:
        return ModelError(f"{self.name} has no {what}")

    def json(self, name: str) -> dict[str, Any]:
        """Returns a JSON file's contents, or an empty dict if the file does not exist."""
        path = self.find(name)
        try:
            contents = json.loads(path.read_bytes()) if path else {}
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"cannot read {name} of {self.name}: {one_line(error)}") from error
        if not isinstance(contents, dict):
            raise ModelError(f"{name} of {self.name} is not a JSON object")
        return contents

    def find(self, name: str) -> Path | None:
        """Returns the path of an optional file, which is downloaded if need be, or None."""
        if self._on_hub:
            self._fetch(name)
        return self.local(name)

    def local(self, name: str) -> Path | None:
        """Returns the path of an optional file, or None, without asking the hub."""
        return no_pointer(self.folder / name) if self._has(name) else None

    def weights(self) -> list[Path]:
        """Returns the files of the first layout that is complete. Leftovers of another do no harm."""
        layout = next(chain(filter(self._is_complete, self.WEIGHTS), filter(self.find, self.WEIGHTS)), None)
        layout = layout or self._otherwise_named()
        if layout is None:
            raise self._lacks(
                f"{self.WEIGHTS[0]}: it needs that or a {self.WEIGHTS[-1].removesuffix(_INDEX)}"
            )
        if self._is_part_of_index(layout):
            layout += _INDEX
        names = self._weight_names(layout)
        for name in names:
            if not self.find(name):
                raise self._lacks(f"{name}: it is incomplete")
        return [self.folder / name for name in names]

    def _otherwise_named(self) -> str | None:
        """Finds the weights under a name of AutoGPTQ's, which has the quantisation in it."""
        settings = self.json("quantize_config.json") if self.local("quantize_config.json") else {}
        usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        stated = PureWindowsPath(f"{settings.get('model_file_base_name') or usual}.safetensors").name
        if settings and self.find(stated):
            return stated
        found = list(self.folder.glob("gptq_model*.safetensors"))
        return found[0].name if len(found) == 1 else None

    def _is_part_of_index(self, name: str) -> bool:
        """Says whether an index lists further files beside this one, as quantisers do for an MTP layer."""
        with contextlib.suppress(ModelError):  # A damaged index is only a leftover.
            if self.local(name + _INDEX) and name in (names := self._weight_names(name + _INDEX)):
                missing = [other for other in names if not self.find(other)]
                if not missing:
                    return True
                log.warning("%s lacks %s, which its index names: going on without it", self.name, missing[0])
        return False

    def _is_complete(self, layout: str) -> bool:
        def present(name: str) -> bool:
            return os.path.isfile(self.folder / name) and not starts_with(self.folder / name, _POINTER)

        return present(layout) and all(map(present, self._weight_names(layout)))

    def _weight_names(self, index: str) -> list[str]:
        if not index.endswith(_INDEX):
            return [index]
        shards = self.json(index).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise ModelError(f"{index} of {self.name} has no weight_map")
        # A model with experts has a hundred thousand tensors in a few files, so each file is checked once.
        for name in {str(name): name for name in shards.values()}.values():
            # A Windows path splits at either kind of slash, and knows drives.
            if (
                not isinstance(name, str)
                or PureWindowsPath(name).anchor
                or ".." in PureWindowsPath(name).parts
            ):
                raise ModelError(f"{index} of {self.name} names {name!r}, which is outside the checkpoint")
        return sorted(set(shards.values()))

    def _find_on_hub(self, revision: str | None) -> None:
        for name in (self.CONFIG, _ADAPTER):
            cached = huggingface_hub.try_to_load_from_cache(self.name, name, revision=revision)
            if isinstance(cached, str):
                self.folder = Path(cached).parent
                self.cached = any(map(self._is_complete, self.WEIGHTS))
                if self.cached or name != self.CONFIG:
                    return
        config = download(self.name, self.CONFIG, revision) or download(self.name, _ADAPTER, revision)
        if config is None:
            raise ModelError(
                f"cannot get {self.name}: the hub has no such model, or it has no {self.CONFIG}; check the"
                " name, and for a private model run `hf auth login`. A GGUF is named like owner/repo:Q4_K_M"
            )
        self.folder = config.parent
        self._fetch(_ADAPTER)  # Some trainers save the base's config beside an adapter.

    def _fetch(self, name: str) -> None:
        """Gets a file from the config's commit, unless the cache has it or knows it not to exist."""
        commit = self.folder.name
        if huggingface_hub.try_to_load_from_cache(self.name, name, revision=commit) is not None:
            return
        try:
            if not self._hub_error and not download(self.name, name, commit):
                # The hub's client notes this only if the answer names a commit, and a mirror's may not.
                absent = self.folder.parents[1] / ".no_exist" / commit / name
                with contextlib.suppress(OSError):
                    absent.parent.mkdir(parents=True, exist_ok=True)
                    absent.touch()
        except ModelError as error:
            if not self.cached:
                raise
            self._hub_error = error
        if self._hub_error:
            log.warning(
                "going on without %s, which the cache lacks and the hub may have (%s)", name, self._hub_error
            )


class AdapterFiles(Folder):
    CONFIG = _ADAPTER
    WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def is_at_hand(name: str) -> bool:
    """Says whether a model is a folder, or has its weights in the cache. It does not ask the hub."""
    if os.path.isdir(name):
        return True

    def is_cached(file: str) -> bool:
        return isinstance(huggingface_hub.try_to_load_from_cache(name, file), str)

    return is_cached("config.json") and any(map(is_cached, _WEIGHTS))


def no_pointer(path: Path) -> Path:
    if starts_with(path, _POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` there")
    return path


def starts_with(path: Path, magic: bytes) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:  # Its reader reports any other fault.
        return file.read(len(magic)) == magic
    return False
