"""Finds a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import json
import os
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from specfast.checkpoint.fields import unsupported
from specfast.errors import ModelError, one_line

_INDEX = ".index.json"
# These are in the order of preference.
_WEIGHTS = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX)]
_ADAPTER = "adapter_config.json"
_POINTER = b"version https://git-lfs"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
]


class ModelFiles:
    """Gives access to the files of one model.

    A hub model is read from the cache if it is all there, without asking the network.
    Otherwise the small files come first, and the weights only when `weights` is called: a model
    that will be refused is not downloaded.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self.folder = Path(os.path.expanduser(self.name))
        self._on_hub = not (self.name and os.path.isdir(self.folder))
        if self._on_hub:
            if self.name.lower().endswith(".gguf"):
                raise unsupported(self.name, "GGUF")
            if os.path.exists(self.folder) or not isinstance(model, str) or not _is_hub_id(self.name):
                raise ModelError(f"{self.name!r} is neither a folder nor a hub id of the form 'owner/name'")
            self._find_on_hub(revision)
        if self._has(_ADAPTER):
            raise self._adapter()
        if not self._has("config.json"):
            raise self._lacks("config.json: name a model in the Hugging Face layout")

    def _has(self, name: str) -> bool:
        path = self.folder / name
        if not self._on_hub and os.path.islink(path) and not os.path.exists(path):
            raise ModelError(f"{path} is a link to a file that is gone: get the model again")
        return os.path.isfile(path)

    def _adapter(self) -> ModelError:
        return unsupported(self.name, "a PEFT adapter that has not been merged into its model")

    def _is_gguf(self) -> bool:
        return "gguf" in self.name.lower() if self._on_hub else any(self.folder.glob("*.gguf"))

    def _lacks(self, what: str) -> ModelError:
        if self._is_gguf():
            return unsupported(self.name, "GGUF")
        return ModelError(f"{self.name} has no {what}")

    def path(self, name: str) -> Path:
        """Returns the path of an existing file, after checking that it is no Git LFS pointer."""
        path = self.folder / name
        with contextlib.suppress(OSError), path.open("rb") as file:  # Its reader reports any other fault.
            if file.read(len(_POINTER)) == _POINTER:
                raise ModelError(
                    f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` there"
                )
        return path

    @property
    def has_tokenizer(self) -> bool:
        return any(map(self._has, _VOCABULARIES))

    def json(self, name: str) -> dict[str, Any]:
        """Returns a JSON file's contents, or an empty dict if the file does not exist."""
        try:
            contents = json.loads(self.path(name).read_bytes()) if self._has(name) else {}
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {name} of {self.name}: {one_line(error)}") from error
        if not isinstance(contents, dict):
            raise ModelError(f"{name} of {self.name} is not a JSON object")
        return contents

    def find(self, name: str) -> Path | None:
        """Returns the path of an optional file, which is downloaded if need be, or None."""
        if self._on_hub:
            self._complete([name])
        return self.local(name)

    def local(self, name: str) -> Path | None:
        """Returns the path of an optional file, or None, without asking the hub."""
        return self.path(name) if self._has(name) else None

    def weights(self) -> list[Path]:
        if self._on_hub and any(map(self.find, _WEIGHTS)):  # This fetches the preferred one.
            self._complete(self._missing_weights())
        if missing := self._missing_weights():
            remedy = "it needs that or a pytorch_model.bin" if missing == _WEIGHTS[:1] else "it is incomplete"
            raise self._lacks(f"{missing[0]}: {remedy}")
        return [self.path(name) for name in self._weight_names()]

    def _weight_names(self) -> list[str]:
        index = next(filter(self._has, _WEIGHTS), _WEIGHTS[0])
        if not index.endswith(_INDEX):
            return [index]
        shards = self.json(index).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise ModelError(f"{index} of {self.name} has no weight_map")
        for name in shards.values():
            # A Windows path splits at either kind of slash, and knows drives.
            if (
                not isinstance(name, str)
                or PureWindowsPath(name).anchor
                or ".." in PureWindowsPath(name).parts
            ):
                raise ModelError(f"{index} of {self.name} names {name!r}, which is outside the checkpoint")
        return sorted(set(shards.values()))

    def _missing_weights(self) -> list[str]:
        return [name for name in self._weight_names() if not self._has(name)]

    def _is_whole(self) -> bool:
        config = self.json("config.json")
        head_or_drafter = "model_type" not in config or "DFlash" in str(config.get("architectures"))
        return not self._missing_weights() and (self.has_tokenizer or head_or_drafter)

    def _find_on_hub(self, revision: str | None) -> None:
        cached = huggingface_hub.try_to_load_from_cache(self.name, "config.json", revision=revision)
        if isinstance(cached, str):
            self.folder = Path(cached).parent
            if self._is_whole():
                self._on_hub = False
                return
        config = self._download("config.json", revision)
        if config is None:
            if self._is_gguf():
                raise unsupported(self.name, "GGUF")
            if self._download(_ADAPTER, revision):
                raise self._adapter()
            raise ModelError(
                f"cannot get {self.name}: the hub has no such model, or it has no config.json; check the"
                " name, and for a private model run `hf auth login`"
            )
        self.folder = config.parent
        self._complete(_SMALL_FILES)
        if not self.has_tokenizer:
            self._complete([*_VOCABULARIES, "merges.txt"])

    def _complete(self, names: list[str]) -> None:
        """Gets those of the files that exist, from the same commit as the config."""
        for name in names:
            if huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.folder.name) is None:
                self._download(name, self.folder.name)

    def _download(self, name: str, revision: str | None) -> Path | None:
        """Downloads one file, or returns None if there is none. Some mirrors cannot list a repository."""
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=revision))
        except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if _status(cause) == 404 and not isinstance(cause, errors.RevisionNotFoundError):
                return None
            raise ModelError(f"cannot get {self.name}: {_why(error, cause, self.name, revision)}") from error


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _why(error: BaseException, cause: BaseException | None, name: str, revision: str | None) -> str:
    if isinstance(cause, errors.GatedRepoError):
        return f"it is gated; accept its terms at https://huggingface.co/{name} and run `hf auth login`"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"it has no revision {revision!r}"
    if _status(cause) in (401, 403):
        return "the hub has no such model, or denies access; check the name, or run `hf auth login`"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            "it is not in the cache, and the hub cannot be reached; check the connection and HF_HUB_OFFLINE"
        )
    return one_line(error)
