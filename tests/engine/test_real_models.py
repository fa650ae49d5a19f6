"""SmolLM2, GPT-2 and Granite MoE from the hub, against transformers and against plain decoding."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from specfast import Engine, Tree
from specfast.checkpoint.files import ModelFiles
from tests.tiny import outcome

pytestmark = pytest.mark.slow

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = [
    [{"role": "user", "content": "Write a Python function that merges two sorted lists."}],
    [{"role": "user", "content": "Repeat this three times: 你好，世界 🙂🚲"}],  # noqa: RUF001
    "The lighthouse keeper had not seen a ship for " + "many, " * 60 + "many days, when",
]


@pytest.mark.parametrize(("name", "prompts"), [(SMALL, PROMPTS), (MEDIUM, PROMPTS), (GPT2, PROMPTS[2:])])
def test_float32_equals_transformers(name, prompts):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with Engine(name, dtype="float32") as engine:
        for result in engine.generate(prompts, max_new_tokens=48):
            ids = model.generate(torch.tensor([result.prompt_token_ids]), max_new_tokens=48, do_sample=False)[
                0
            ]
            assert result.prompt_token_ids + result.token_ids == ids.tolist()
            assert result.text == engine.tokenizer.decode(result.token_ids, skip_special_tokens=True)
            with torch.no_grad():
                expected = model(ids[None]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
            assert engine.score(ids) == pytest.approx(expected.tolist(), abs=1e-3)


def test_real_experts_equal_transformers_and_keep_speculation_exact():
    prompt = "The river rose, the river fell. The river rose, the river"
    settings = {"max_new_tokens": 12, "logprobs": 1}
    with Engine(EXPERTS, draft="lookup", dtype="float32", device="cpu", max_context=256) as engine:
        plain = engine.generate(prompt, speculate=0, **settings)
        drafted = engine.generate(prompt, speculate=4, **settings)
        ids = plain.prompt_token_ids + plain.token_ids
        scores = engine.score(ids)
    assert outcome(drafted) == outcome(plain) and drafted.stats.accepted
    model = AutoModelForCausalLM.from_pretrained(EXPERTS, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    assert plain.token_ids == expected[-len(plain.token_ids) :].argmax(-1).tolist()
    assert scores == pytest.approx(expected[range(len(expected)), ids[1:]].tolist(), abs=1e-3)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_speculation_is_exact_and_pays(quantize):
    with Engine(MEDIUM, quantize=quantize, device="cpu") as engine:
        for temperature in (0, 0.8):
            settings = {
                "max_new_tokens": 40,
                "temperature": temperature,
                "top_p": 0.9,
                "seed": 1,
                "logprobs": 1,
            }
            plain = engine.generate(PROMPTS[0], speculate=0, **settings)
            for mode in ("auto", 4, Tree(12)):
                result = engine.generate(PROMPTS[0], speculate=mode, **settings)
                assert outcome(result) == outcome(plain)
                if mode != "auto":  # its rounds follow the clock
                    assert result.stats.target_calls < 0.7 * plain.stats.target_calls


def test_the_readmes_example(capsys):
    (example,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL
    )
    exec(example.replace("SmolLM2-1.7B", "SmolLM2-135M"), names := {})
    assert "salt" in capsys.readouterr().out and names["result"].stats.tokens_per_second > 0


def test_distilgpt2_drafts_for_gpt2():
    settings = {"max_new_tokens": 60, "temperature": 0.8, "top_p": 0.9, "seed": 0}
    with Engine(GPT2, device="cpu") as engine:
        plain, fast = (engine.generate("Alan Turing theorized that", speculate=k, **settings) for k in (0, 4))
    assert outcome(fast) == outcome(plain) and fast.stats.accepted > 20


def test_calibration_brings_int4_closer(monkeypatch):
    text = (
        PROMPTS[0][0]["content"] + " The tide was out, and the boats lay on their sides in the mud, waiting."
    )

    def error():
        return (torch.tensor(Engine(MEDIUM, draft=None, quantize="int4").score(text)) - exact).square().mean()

    exact = torch.tensor(Engine(MEDIUM, draft=None).score(text))
    calibrated = error()
    monkeypatch.setattr("specfast.loader.packing._importance", lambda x: None)
    assert calibrated < error()


def test_a_copy_in_a_folder_gets_its_familys_drafter(tmp_path):
    Engine(MEDIUM, draft=None).close()  # This fills the cache.
    for file in ModelFiles(MEDIUM).folder.glob("*.*"):
        (tmp_path / file.name).symlink_to(file.resolve())
    with Engine(tmp_path, device="cpu") as engine:
        assert engine.drafter_name == SMALL
        assert engine.generate(PROMPTS[0], speculate=3, max_new_tokens=30).stats.accepted > 15


@pytest.mark.parametrize(("model", "draft"), [(MEDIUM, GPT2), (GPT2, SMALL)])
def test_real_tokenizers_draft_for_each_other(model, draft):
    accepted = 0
    with Engine(model, draft=draft, quantize="int8", device="cpu", prefix_cache=False) as engine:
        for prompt, temperature in (
            (PROMPTS[2], 0),
            ("你好 🙂🚲 " * 9, 0),
            ("Alan Turing theorized that", 0.7),
        ):
            settings = {"max_new_tokens": 30, "temperature": temperature, "seed": 1}
            plain, *others = (engine.generate(prompt, speculate=mode, **settings) for mode in (0, 3, Tree(9)))
            assert [*map(outcome, others)] == [outcome(plain)] * 2
            accepted += others[1].stats.accepted
    assert accepted > 45
