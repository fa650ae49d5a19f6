"""Shows a progress bar on stderr."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], total: int) -> Iterable[Item]:
    return track(items, "generating", total=total, console=Console(stderr=True), auto_refresh=False)
