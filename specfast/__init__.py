"""Speculative decoding that is exact, fast and needs no tuning.

The names in `__all__` are the public API. The modules inside the package are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from specfast.errors import (
    CapacityError,
    ConstraintError,
    ModelError,
    PromptError,
    SettingError,
    SpecfastError,
)
from specfast.results import Chunk, Logprob, Result, Stats, ToolCall
from specfast.settings import Drafter, Request, Tree

__version__ = "0.2.0"

if TYPE_CHECKING:
    from specfast.drafters.acceptance_head import AcceptanceHead
    from specfast.engine.api import Engine
else:
    _LAZY = {"AcceptanceHead": "specfast.drafters.acceptance_head", "Engine": "specfast.engine.api"}

    def __getattr__(name: str) -> object:
        """Imports the names that need PyTorch on first use, so that `--help` does not wait for it."""
        if name not in _LAZY:
            raise AttributeError(f"module 'specfast' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]


__all__ = [
    "AcceptanceHead",
    "CapacityError",
    "Chunk",
    "ConstraintError",
    "Drafter",
    "Engine",
    "Logprob",
    "ModelError",
    "PromptError",
    "Request",
    "Result",
    "SettingError",
    "SpecfastError",
    "Stats",
    "ToolCall",
    "Tree",
]
