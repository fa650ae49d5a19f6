"""Shows a progress bar on stderr."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def with_progress(
    items: Iterable[Item], total: int | None = None, what: str = "generating", transient: bool = False
) -> Iterable[Item]:
    """Without a total, the items must have a length. A transient bar disappears at the end."""
    return track(items, what, total, console=Console(stderr=True), auto_refresh=False, transient=transient)
