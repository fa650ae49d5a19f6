"""Speculative decoding that is exact, fast and needs no tuning.

The names in `__all__` are the public API. The modules inside the package are private.
"""

from typing import TYPE_CHECKING

from specfast.errors import CapacityError, ModelError, PromptError, SettingError, SpecfastError
from specfast.results import Chunk, Logprob, Result, Stats
from specfast.settings import AcceptanceHead, Tree

if TYPE_CHECKING:
    from specfast.engine import Engine
else:

    def __getattr__(name: str) -> object:
        """Engine comes late, because PyTorch takes seconds to import and `--help` should not."""
        if name != "Engine":
            raise AttributeError(f"module 'specfast' has no attribute {name!r}")
        from specfast.engine import Engine

        return Engine


__all__ = [
    "AcceptanceHead",
    "CapacityError",
    "Chunk",
    "Engine",
    "Logprob",
    "ModelError",
    "PromptError",
    "Result",
    "SettingError",
    "SpecfastError",
    "Stats",
    "Tree",
]
