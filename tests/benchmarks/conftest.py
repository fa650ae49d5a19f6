import importlib
from pathlib import Path

import pytest


@pytest.fixture
def benchmarks(monkeypatch):
    """Imports one of them. The folder must not stay on the path, where kernels.py hides a package."""

    def module(name):
        with monkeypatch.context() as patch:
            patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
            return importlib.import_module(name)

    return module
