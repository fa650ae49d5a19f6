import pytest

from specfast import Engine
from tests import tiny


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory, target):
    return tiny.variant(target, tmp_path_factory.mktemp("draft") / "model", tiny.blur)


@pytest.fixture(scope="session")
def _engine(target, draft):
    with Engine(target, draft=draft, device="cpu") as engine:
        yield engine


@pytest.fixture
def engine(_engine):
    """Shared, so each test also shows that the ones before it left the engine whole."""
    yield _engine
    assert tiny.pages_in_use(_engine) == 0
