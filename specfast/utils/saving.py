"""Saves a file or a folder atomically."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specfast.errors import SettingError


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Gives a name for a file or a folder that is moved to `path` if all goes well.

    Enter it before the work: a place that cannot be written is then known at once.
    """
    path = Path(os.path.realpath(os.path.expanduser(path)))
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise SettingError(f"cannot write {path}: it is no ordinary file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        beside = tempfile.TemporaryDirectory(prefix=".specfast-", dir=path.parent)
    except OSError as error:
        raise SettingError(f"cannot write {path}: {error.strerror}") from error
    with beside as folder:
        yield Path(folder, path.name)
        try:
            os.replace(Path(folder, path.name), path)
        except OSError as error:
            kept = Path(tempfile.mkdtemp(prefix=f"{path.name}.", dir=path.parent), path.name)
            os.replace(Path(folder, path.name), kept)
            raise SettingError(f"cannot write {path} ({error.strerror}), so it is saved as {kept}") from error
