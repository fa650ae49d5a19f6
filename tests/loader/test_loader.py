"""What the loader does where memory is short."""

import pytest

from specfast import CapacityError, Engine
from specfast.drafters import auto
from specfast.loader import loader
from specfast.utils import machine
from tests import tiny


def test_memory_is_checked_before_anything_is_allocated(tmp_path, target, monkeypatch):
    monkeypatch.setattr(loader.Loader, "load_target", lambda *_: pytest.fail("allocated"))
    with pytest.raises(CapacityError, match=r"weights .* need [\d,.]+ GB .* is free"):
        Engine(tiny.variant(target, tmp_path / "huge", intermediate_size=10**9, num_hidden_layers=1000))
    with pytest.raises(CapacityError, match="a cache of 1000000000000 tokens needs"):
        Engine(target, cache_tokens=10**12)


def test_the_context_shrinks_where_memory_is_short(tmp_path, target, monkeypatch, caplog):
    monkeypatch.setattr(machine, "free_memory", lambda _: loader._HEADROOM + 2_000_000)
    engine = tiny.core(tiny.variant(target, tmp_path / "long", max_position_embeddings=100_000), device="cpu")
    weights = engine.target.decoder.weights.bytes_per_pass
    assert 1_700_000 < weights + 2 * tiny.pools(engine)[0].cache.keys.nbytes <= 2_000_000
    assert f"the context is {engine.max_context} tokens instead of 100000" in caplog.text
    assert Engine(target, cache_tokens=40).max_context == 40


def test_an_automatic_draft_model_gives_way_to_the_cache(target, draft, monkeypatch):
    monkeypatch.setattr(auto, "sibling", lambda _: str(draft))
    monkeypatch.setattr(machine, "free_memory", lambda _: loader._HEADROOM + 12_000_000)
    assert len(tiny.pools(tiny.core(target, cache_tokens=9000, device="cpu"))) == 2
    with pytest.warns(UserWarning, match="drafting by lookup.*a cache of 18000 tokens"):
        assert len(tiny.pools(tiny.core(target, cache_tokens=18000, device="cpu"))) == 1
    with pytest.raises(CapacityError, match="draft='lookup'"):
        Engine(target, draft=draft, cache_tokens=18000, device="cpu")
