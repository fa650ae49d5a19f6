"""Picks the kind of a drafter by its config.json. Each file in kinds/ can register one."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from specfast.checkpoint.fields import Fields
from specfast.checkpoint.files import ModelFiles
from specfast.drafters.base import Speculator
from specfast.errors import ModelError
from specfast.loader.loader import Loader
from specfast.runtime.target import Target


@dataclass(frozen=True)
class DrafterSpec:
    """A drafter that has been checked and sized. `load` is called once the target is in memory."""

    load: Callable[[Target], Speculator]
    weight_bytes: int = 0  # This includes all else whose size does not depend on the context.
    bytes_per_token: int = 0  # The size of its cache for each token of the target's pool.
    most_tokens: int = sys.maxsize  # The most tokens that its cache holds.
    bytes_per_slot: int = 0  # What each request slot beyond `loader.max_batch` adds. A GPU may get more.


Opener = Callable[[ModelFiles, Loader], DrafterSpec]
Matcher = Callable[[Fields], bool]

_KINDS: list[tuple[int, Matcher, Opener]] = []


def register(matches: Matcher, priority: int = 0) -> Callable[[Opener], Opener]:
    """Decorates the function that opens a kind of drafter, for the configs that `matches` accepts.

    Of several kinds that accept a config, the one with the highest priority gets it.
    """

    def add(opener: Opener) -> Opener:
        _KINDS.append((priority, matches, opener))
        return opener

    return add


def open_drafter(files: ModelFiles, loader: Loader) -> DrafterSpec:
    config = Fields(files.json("config.json"), files.name)
    _, _, opener = max((kind for kind in _KINDS if kind[1](config)), key=lambda kind: kind[0])
    return opener(files, loader)


@register(lambda config: bool(config.get("speculators_model_type")), priority=-3)
def _refuse(files: ModelFiles, loader: Loader) -> DrafterSpec:
    kind = files.json("config.json")["speculators_model_type"]
    raise ModelError(
        f"{files.name}: the speculators_model_type {kind!r} is not supported,"
        " only eagle3, dflash, dflash2 and dspark"
    )
