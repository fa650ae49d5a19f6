import pytest


@pytest.fixture(autouse=True)
def busy_drafter(always_planning, no_history):
    """These tests are about the drafters, which "auto" would otherwise leave idle on tiny models."""
