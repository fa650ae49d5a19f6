"""What the loader does where memory is short."""

import subprocess
import sys

import pytest

from specfast import CapacityError, Engine, ModelError, Request
from specfast.drafters import catalog
from specfast.loader import loader
from specfast.utils import machine
from tests import tiny

RESERVED = loader._HEADROOM + 4 * 267 * (3 * 96 + 2 * 8)  # with the logits and the sampler


def test_memory_is_checked_before_anything_is_allocated(tmp_path, target, monkeypatch):
    monkeypatch.setattr(loader.Loader, "load_target", lambda *_: pytest.fail("allocated"))
    with pytest.raises(CapacityError, match=r"weights .* need [\d,.]+ GB .* is free"):
        Engine(tiny.variant(target, tmp_path / "huge", intermediate_size=10**9, num_hidden_layers=1000))
    with pytest.raises(CapacityError, match="a cache of 1000000000000 tokens needs"):
        Engine(target, cache_tokens=10**12)


def test_the_context_shrinks_where_memory_is_short(tmp_path, target, monkeypatch, caplog):
    monkeypatch.setattr(machine, "free_memory", lambda _: RESERVED + 2_000_000)
    engine = tiny.core(tiny.variant(target, tmp_path / "long", max_position_embeddings=100_000), device="cpu")
    weights = engine.target.decoder.weights.bytes_per_pass
    cache, rope = 2 * tiny.pools(engine)[0].cache.paged[0].keys.nbytes, 4 * 20 * engine.max_context
    assert 1_700_000 < weights + cache + rope <= 2_000_000
    assert f"the context is {engine.max_context} tokens instead of 100000" in caplog.text
    assert Engine(target, cache_tokens=40).max_context == 40


def test_an_automatic_draft_model_gives_way_to_the_cache(target, draft, monkeypatch):
    monkeypatch.setattr(catalog, "candidates", lambda *_: [catalog.Candidate(str(draft), "")])
    monkeypatch.setattr(machine, "free_memory", lambda _: RESERVED + 13_000_000)
    assert len(tiny.pools(tiny.core(target, cache_tokens=9000, device="cpu"))) == 2
    with pytest.warns(UserWarning, match="drafting by lookup.*a cache of 18000 tokens"):
        assert len(tiny.pools(tiny.core(target, cache_tokens=18000, device="cpu"))) == 1
    with pytest.raises(CapacityError, match="draft='lookup'"):
        Engine(target, draft=draft, cache_tokens=18000, device="cpu")


LIMITED = """
import resource, sys, psutil, specfast
engine = specfast.Engine(sys.argv[1], device="cpu", draft=None)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (600 << 20), -1))
try:
    specfast.Engine(sys.argv[1], device="cpu", cache_tokens=5_000_000)
except specfast.CapacityError as error:
    print(error)
print(len(engine.generate("a", max_new_tokens=5, ignore_eos=True).token_ids))
"""


def test_a_limit_on_the_address_space_counts(target):
    done = subprocess.run([sys.executable, "-c", LIMITED, target], capture_output=True, text=True)
    assert done.stdout.startswith("a cache of 5000000 tokens needs") and done.stdout.endswith("\n5\n"), done


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_an_allocation_that_fails_all_the_same(target, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(loader, "pack_model", fail)
    with pytest.raises(CapacityError, match="memory has run out"):
        Engine(target)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_all_slots_share_one_table_of_proposals_without_changing_a_text(target, draft, backend):
    engine = tiny.core(target, draft=draft, device="cpu", backend=backend, max_batch=256, cache_tokens=4000)
    settings = {"temperature": 1, "acceptance": "rejection", "max_new_tokens": 9, "ignore_eos": True}
    requests = [Request([5], seed=seed, speculate=1 + seed % 5, **settings) for seed in range(30)]
    together = [result.token_ids for result in engine.generate(requests)]
    assert together == [engine.generate(request).token_ids for request in requests]
    (room,) = engine.target.sampler.proposals.values()
    assert room.untyped_storage().nbytes() == engine.target.decoder.logits.nbytes


@pytest.mark.parametrize(
    "key", ["num_hidden_layers", "num_attention_heads", "head_dim", "hidden_size", "vocab_size"]
)
@pytest.mark.parametrize("size", [10**9, 10**30])
def test_absurd_sizes_are_refused(tmp_path, target, key, size):
    with pytest.raises((CapacityError, ModelError)):
        Engine(tiny.variant(target, tmp_path / "absurd", **{key: size}))
