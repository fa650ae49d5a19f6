"""Calls the Hugging Face hub's client, and turns its failures into errors that name the cause."""

import contextlib
import io
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, BinaryIO, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_stream_backoff, validate_repo_id  # type: ignore[attr-defined]

from specfast.errors import ModelError, one_line

_PATIENCE = 3  # A hub that has not answered within this many seconds counts as out of reach.

Answer = TypeVar("Answer")


def from_hub(repo: str, revision: str | None, ask: Callable[[], Answer]) -> Answer | None:
    """Returns the hub's answer, or None if it has no such thing."""
    try:
        return ask()
    except ModelError:
        raise
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if _status(cause) == 404 and not isinstance(cause, errors.RevisionNotFoundError):
            return None
        raise ModelError(f"cannot get {repo}: {_why(error, cause, repo, revision)}") from error


def download(repo: str, name: str, revision: str | None) -> Path | None:
    """Downloads one file, or returns None if there is none. Some mirrors cannot list a repository."""
    return from_hub(
        repo, revision, lambda: Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))
    )


class _Body(io.RawIOBase):
    """Presents the chunks of a response as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count


def read_start(
    repo: str, name: str, revision: str | None, read: Callable[[BinaryIO], Answer]
) -> Answer | None:
    """Streams a file to `read`, and hangs up when that returns. Returns None if there is no such file."""

    def ask() -> Answer:
        url = huggingface_hub.hf_hub_url(repo, name, revision=revision)
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", url, headers=build_hf_headers(), timeout=timeout) as response:
            huggingface_hub.hf_raise_for_status(response)
            return read(io.BufferedReader(_Body(response.iter_bytes())))

    return from_hub(repo, revision, ask)


def hub_answers(name: str) -> bool:
    """Asks the hub about a model once, and waits only briefly. A refusal is an answer too."""
    answers: SimpleQueue[bool] = SimpleQueue()

    def ask() -> None:
        try:
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))
            answers.put(True)
        except Exception as error:  # The hub's client raises its own, its HTTP library's and the system's.
            answers.put((_status(error) or 500) < 500)

    threading.Thread(target=ask, daemon=True).start()  # The client's own timeouts do not cover DNS.
    with contextlib.suppress(Empty):
        return answers.get(timeout=_PATIENCE)
    return False


def is_hub_id(name: str) -> bool:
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
