"""As many requests at once as a large GPU takes by default."""

import random

import pytest

from specfast import Request, Tree
from tests import tiny
from tests.drafters import oracle, test_trained
from tests.tiny import outcome, slow

REQUESTS = 128
RULES = [{"speculate": rule} for rule in ("auto", 0, 3, Tree(9))]


@pytest.mark.usefixtures("always_planning", "no_history")
@pytest.mark.parametrize("kind", ["draft model", slow("EAGLE-3"), slow("DFlash2"), slow("MTP")])
def test_each_of_128_requests_gets_the_tokens_that_it_gets_among_8(
    tmp_path, target, draft, kind, monkeypatch
):
    # With a GPU's sizes, all requests share a pass.
    monkeypatch.setattr("specfast.backends.cpu.backend.CpuBackend.buckets", (1024,))
    monkeypatch.setattr("specfast.backends.cpu.backend.CpuBackend.cheap_rows", 64)
    if kind == "MTP":
        target, draft = tiny.save_with_mtp(tmp_path, **tiny.RECURRENT["qwen3.5"])[0], "auto"
    elif kind != "draft model":
        target = oracle.save_target(tmp_path / "small")
        draft = test_trained.save(kind, tmp_path / "drafter", target)[0]
    rng = random.Random(0)
    prompts = [rng.choices(range(24), k=rng.randrange(1, 20)) for _ in range(REQUESTS)]
    settings = {"max_new_tokens": 12, "ignore_eos": True, "temperature": 0.7, "seed": 1, "logprobs": 0}
    expected = tiny.core(target, draft=None, device="cpu").generate(prompts, **settings)

    engine = tiny.core(target, draft=draft, device="cpu", max_batch=REQUESTS, cache_tokens=200 * REQUESTS)
    collector = engine.target.collector
    batches = []
    engine.target.collector = lambda requests, *more: (
        batches.append(len(requests)) or collector(requests, *more)
    )
    requests = [Request(prompt, **RULES[index % len(RULES)]) for index, prompt in enumerate(prompts)]
    results = engine.generate(requests, **settings)
    assert [*map(outcome, results)] == [*map(outcome, expected)]
    assert max(batches) > 100 and any(result.stats.accepted for result in results)
    assert tiny.pages_in_use(engine) == 0
