"""Models with recurrent layers, and sliding layers in a pool of their own."""

import random
from unittest.mock import patch

import pytest

from specfast import CapacityError, Engine, Request, Tree
from specfast.models.families import read_config
from specfast.models.opening import open_model
from tests import tiny
from tests.models.test_decoder import IDS
from tests.tiny import outcome

LONG = {"max_position_embeddings": 3000}
MODELS = {**tiny.RECURRENT, "gemma3": tiny.FAMILIES["gemma3"], "mistral": tiny.FAMILIES["mistral"]}
# With three tokens to choose from, any drafter's tree has the right path, and seldom as its first branch.
FEW = {"logit_bias": dict.fromkeys((5, 6, 7), 30), "temperature": 2, "logprobs": 2, "ignore_eos": True}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("hybrid"), **MODELS[request.param], **LONG)


@patch("specfast.planning.host._ALLOWANCE", 1e9)  # Without the budget, "auto" might not draft.
def assert_trees_are_exact(engine, length=60):
    for seed, rule in enumerate([3, Tree(20), Tree(63), "auto"]):
        settings = {"seed": seed, "max_new_tokens": length, **FEW}
        plain, fast = (
            engine.generate(IDS[seed : seed + 40], speculate=each, **settings) for each in (0, rule)
        )
        assert outcome(fast) == outcome(plain) and fast.stats.accepted


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.usefixtures("no_history", "simulated_clock")
def test_speculation_is_exact(model, draft, quantize, overlapping):
    engine = tiny.core(model, draft=draft, device="cpu", quantize=quantize, max_batch=2)
    assert engine.target.pool.side_pools
    assert_trees_are_exact(engine)
    assert tiny.pages_in_use(engine) == 0


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_batches_preemption_and_shared_prefixes_change_no_bit(model, draft, prefix_cache):
    rng, alone = (
        random.Random(0),
        Engine(model, draft=None, device="cpu", max_context=600, prefix_cache=False),
    )
    engine = tiny.core(
        model, draft=draft, device="cpu", cache_tokens=720, max_batch=3, prefix_cache=prefix_cache
    )
    assert engine.target.pool.side_pools
    texts, cached = [IDS[:length] for length in (3, 50, 210)], 0
    for _ in range(4):
        cases = [{"seed": seed, "max_new_tokens": rng.randrange(1, 70), **FEW} for seed in range(7)]
        prompts = [
            rng.choice(texts)[: rng.choice([40, 400, 400])] + rng.choices(IDS, k=rng.choice([0, 1, 30]))
            for _ in cases
        ]
        stream = engine.stream(prompts[0], **FEW)
        next(stream), next(stream)
        assert engine.score(prompts[1]) == alone.score(prompts[1])
        found = engine.generate(
            [
                Request(prompt, speculate=rng.choice([0, 4, Tree(30)]), **each)
                for prompt, each in zip(prompts, cases, strict=True)
            ]
        )
        stream.close()
        for prompt, settings, result in zip(prompts, cases, found, strict=True):
            assert outcome(result) == outcome(alone.generate(prompt, **settings))
            texts.append(prompt + result.token_ids)
            cached += result.stats.cached_prompt_tokens
    assert (cached > 500) == prefix_cache and tiny.pages_in_use(engine) == 0


def test_a_second_turn_computes_little_more_than_what_is_new(model, draft):
    engine = Engine(model, draft=draft, device="cpu", max_batch=1)
    first = IDS[:100] + engine.generate(IDS[:100], max_new_tokens=70, speculate=Tree(9), **FEW).token_ids
    # A template may keep the answer, or drop it with the end of the prompt.
    for prompt, known in ((first + IDS[:9], len(first)), (IDS[:96] + [3] * 20, 96)):
        assert engine.generate(prompt, max_new_tokens=1).stats.cached_prompt_tokens > known - 24


def test_a_system_prompt_is_reused_once_two_prompts_have_parted_behind_it(model):
    engine = Engine(model, draft=None, device="cpu")
    cached = [
        engine.generate(IDS[:70] + [last] * 60, max_new_tokens=1).stats.cached_prompt_tokens
        for last in (5, 6, 7)
    ]
    assert cached[2] == 64


def test_a_long_shared_prompt_does_not_push_out_another_conversation(model):
    recurrent = read_config(open_model(model)).is_recurrent
    engine = Engine(model, draft=None, device="cpu", max_batch=2 if recurrent else 8)
    for prompt in ([9] * 60, IDS * 3 + [5] * 30, IDS * 3 + [6] * 30):
        engine.generate(prompt, max_new_tokens=1)
    assert engine.generate([9] * 70, max_new_tokens=1).stats.cached_prompt_tokens == 48


# Like Qwen3.5's, it shows only the reasoning behind the user's last message.
FORGETFUL = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if 'user' not in messages[loop.index0:] | map(attribute='role') %}"
    "{{ m.reasoning_content }}{% endif %}{{ m.content }}{% endfor %}[next]"
)


@pytest.mark.parametrize(("max_batch", "keeps_others"), [(1, False), (5, True)])
def test_a_recurrent_model_keeps_its_prefix_over_tool_loops(tmp_path, max_batch, keeps_others):
    model = tiny.save_model(tmp_path, **MODELS["qwen3.5"], **LONG)
    engine = Engine(model, draft=None, device="cpu", max_batch=max_batch, cache_tokens=9000)
    alone = Engine(model, draft=None, device="cpu", prefix_cache=False)
    settings = {"chat_template_kwargs": {"chat_template": FORGETFUL}, "max_new_tokens": 36, "seed": 0, **FEW}

    def ask(chat, known):
        """Checks that the first `known` tokens are reused, and returns the length of the prompt."""
        result = engine.generate(chat, **settings)
        assert result.stats.cached_prompt_tokens > known - 24
        if chat[-1]["role"] == "user":
            assert outcome(result) == outcome(alone.generate(chat, **settings))
        return result.stats.prompt_tokens

    other = [{"role": "user", "content": "Another conversation. " * 4}]
    other_length = ask(other, 0)
    chat = [{"role": "system", "content": "Be careful. " * 9}]
    start_of_turn = 0
    for request in ("Fix it, and explain what was wrong.", "Go", "Now test it, and show me the results."):
        chat.append({"role": "user", "content": request})
        start_of_turn = length = ask(chat, start_of_turn)
        for step in range(10):
            chat.append({"role": "assistant", "reasoning_content": "I need more.", "content": "read"})
            chat.append({"role": "tool", "content": f"file {step}"})
            length = ask(chat, length)
        ask(chat, length)  # A client retries the last step.
        if keeps_others:
            ask(other, other_length)


def test_sliding_layers_give_their_pages_back(tmp_path):
    engine = tiny.core(
        tiny.save_model(tmp_path, **MODELS["gemma3"], **LONG), draft=None, device="cpu", max_batch=1
    )
    (windows,), held = engine.target.pool.side_pools, []
    for _ in engine.stream(IDS * 9, max_new_tokens=50, ignore_eos=True):
        held += map(len, windows.held.values())
    assert max(held) == 3 and windows.cache.keys.shape[2] < engine.target.pool.size / 8


def test_the_states_are_sized_before_loading(tmp_path, monkeypatch):
    wide = {"linear_num_value_heads": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = tiny.save_model(tmp_path, **(tiny.RECURRENT["qwen3.5"] | wide))
    monkeypatch.setattr("specfast.utils.machine.free_memory", lambda _: 540 << 20)
    with pytest.raises(CapacityError, match="max_batch"):
        Engine(model, device="cpu")
    assert Engine(model, device="cpu", max_batch=1).generate("a", max_new_tokens=2).token_ids
