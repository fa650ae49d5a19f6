import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from specfast import Engine
from tests import tiny


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and PyTorch finds none")


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory, target):
    return tiny.variant(target, tmp_path_factory.mktemp("draft") / "model", tiny.blur)


@pytest.fixture(scope="session")
def _engine(target, draft):
    with Engine(target, draft=draft, device="cpu", prefix_cache=False) as engine:
        yield engine


@pytest.fixture
def engine(_engine):
    """Shared, so each test also shows that the ones before it left the engine whole."""
    yield _engine
    assert tiny.pages_in_use(_engine) == 0
