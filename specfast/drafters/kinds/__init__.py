"""A file for each kind of drafter."""

import pkgutil
from importlib import import_module


def register_all() -> None:
    """Imports every file of this folder, so that each can add its kind to the registry."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
