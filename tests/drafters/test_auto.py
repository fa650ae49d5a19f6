"""The choice that draft="auto" makes."""

import json
from types import SimpleNamespace

import pytest

from specfast import Engine
from specfast.checkpoint.files import ModelFiles
from specfast.drafters import catalog
from specfast.models.families import read_config
from tests import tiny

SMOL = "HuggingFaceTB/SmolLM2-135M"
VOCABULARIES = {
    49152: 260,
    128256: 279,
    32000: 278,
    151936: 279,
    152064: 279,
    151665: 279,
    50257: 262,
    50272: 5,
    32768: 1040,
    248320: 279,
    262208: 506,
}


class Tokenizer(SimpleNamespace):
    """Ends each turn with the token 2, which is "$" here."""

    def encode(self, text, add_special_tokens):
        return [0, self.the] if text == "of the" else [2] * text.count("$")


def suited(
    folder, family, vocabulary, hidden, width, layers, template=None, end=2, the=None, name="copy", **more
):
    config = {
        "model_type": family,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": width,
    }
    config |= {"num_hidden_layers": layers, "num_attention_heads": hidden // 64, "num_key_value_heads": 1}
    config |= {
        "n_embd": hidden,
        "n_layer": layers,
        "n_head": 1,
        "ffn_dim": width,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config | more))
    template = (
        None
        if template is None
        else template + "{% for message in messages %}{{ message.content }}${% endfor %}"
    )
    the = the or VOCABULARIES[vocabulary]
    tokenizer = Tokenizer(the=the, chat_template=template, eos_token_id=end, named_tokens={})
    return [each.name for each in catalog.candidates(read_config(ModelFiles(folder)), tokenizer, name)]


LLAMA_8B, LONG = ("llama", 128256, 4096, 14336, 32), {"max_position_embeddings": 131072}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
DELTA_NET = {key: value for key, value in tiny.RECURRENT["qwen3.5"].items() if key.startswith("linear_")}
QWEN3_30B, QWEN_27B = ("qwen3_moe", 151936, 2048, 6144, 48), ("qwen3_5", 248320, 5120, 17408, 64)
# The 27B models of Qwen3.5, 3.6 and 3.8 differ only in their templates, each of which adds a variable.
VARIABLES = "enable_thinking", "preserve_thinking", "reasoning_effort"


@pytest.mark.parametrize(
    ("model", "more", "best"),
    [
        (("llama", 49152, 960, 2560, 32), {}, SMOL),
        (("llama", 49152, 2048, 8192, 24, ""), {}, SMOL + "-Instruct"),
        (("llama", 49152, 576, 1536, 30, ""), {}, None),
        (("smollm3", 128256, 2048, 11008, 36, ""), {}, SMOL + "-Instruct"),
        ((*LLAMA_8B, "start_header_id"), LONG, "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
        ((*LLAMA_8B, "start_header_id"), {}, "meta-llama/Llama-3.2-1B-Instruct"),
        ((*LLAMA_8B, "another template"), LONG, "meta-llama/Llama-3.2-1B-Instruct"),
        (LLAMA_8B, LONG, "meta-llama/Llama-3.2-1B"),
        (LLAMA_8B, {"the": 77}, SMOL),
        (("llama", 128256, 2048, 8192, 16, "start_header_id"), LONG, SMOL + "-Instruct"),
        (("llama", 32000, 8192, 28672, 80, ""), {}, "meta-llama/Llama-2-7b-chat-hf"),
        (("llama", 32000, 5120, 13824, 40), {}, "TinyLlama/TinyLlama-1.1B-Chat-v1.0"),
        (("qwen2", 152064, 3584, 18944, 28, ""), {}, "Qwen/Qwen2.5-0.5B-Instruct"),
        (
            ("qwen2", 152064, 3584, 18944, 28, ""),
            {"name": "unsloth/qwen2.5-coder-7b"},
            "Qwen/Qwen2.5-Coder-0.5B-Instruct",
        ),
        (("qwen2", 151665, 3584, 18944, 28, ""), {"end": 3}, "Qwen/Qwen2.5-0.5B"),
        (("qwen2", 151936, 896, 4864, 24, ""), {}, None),
        (("qwen3", 151936, 4096, 12288, 36, "enable_thinking"), {}, "deepseek-ai/dspark_qwen3_8b_block7"),
        (("qwen3", 151936, 4096, 12288, 36, "enable_thinking"), {"end": 3}, "Qwen/Qwen3-0.6B-Base"),
        (("qwen3", 151936, 2560, 9728, 36, "the template of 2507"), {}, "Qwen/Qwen3-0.6B"),
        (("qwen3", 151936, 2048, 6144, 28, "enable_thinking"), {}, "AngelSlim/Qwen3-1.7B_eagle3"),
        ((*QWEN3_30B, "enable_thinking"), EXPERTS, "JetSpec/jetspec-qwen3-30b-a3b"),
        ((*QWEN3_30B, "<function="), EXPERTS, "z-lab/Qwen3-Coder-30B-A3B-DFlash"),
        ((*QWEN3_30B, "the template of 2507"), EXPERTS, "Qwen/Qwen3-0.6B"),
        ((*QWEN_27B, VARIABLES[0]), DELTA_NET, "z-lab/Qwen3.5-27B-DFlash"),
        ((*QWEN_27B, " ".join(VARIABLES[:2])), DELTA_NET, "z-lab/Qwen3.6-27B-DFlash"),
        ((*QWEN_27B, " ".join(VARIABLES)), DELTA_NET, "incoai/Qwen3.8-27B-DFlash2"),
        ((*QWEN_27B, "another template"), DELTA_NET, "Qwen/Qwen3.5-0.8B"),
        (QWEN_27B, DELTA_NET, "Qwen/Qwen3.5-0.8B-Base"),
        (("gemma3_text", 262208, 3840, 15360, 48, ""), {}, "google/gemma-3-270m-it"),
        (("mistral", 32768, 4096, 14336, 32, ""), {}, SMOL + "-Instruct"),
        (("gpt2", 50257, 768, 3072, 12), {}, "distilbert/distilgpt2"),
        (("gpt2", 50257, 768, 3072, 6), {}, None),
        (("opt", 50272, 4096, 16384, 32), {}, "facebook/opt-125m"),
    ],
)
def test_a_model_gets_the_drafter_for_what_it_is(tmp_path, model, more, best):
    assert next(iter(suited(tmp_path, *model, **more)), None) == best


def test_worse_drafters_follow_the_best(tmp_path):
    assert suited(tmp_path, "qwen3", 151936, 2560, 9728, 36, "enable_thinking")[1:] == [
        "z-lab/Qwen3-4B-DFlash-b16",
        "Qwen/Qwen3-0.6B",
        SMOL + "-Instruct",
    ]


def test_the_first_that_opens_is_taken_and_the_message_says_why(tmp_path, target, draft, monkeypatch, caplog):
    broken = tiny.variant(draft, tmp_path / "broken", model_type="gemma")
    listed = [catalog.Candidate(str(folder), "it is listed") for folder in (broken, draft)]
    monkeypatch.setattr(catalog, "candidates", lambda *_: listed)
    with pytest.warns(UserWarning, match="the best drafter cannot be had.*gemma"):
        assert Engine(target).drafter_name == str(draft)
    assert f"drafting with {draft}, as it is listed; to choose another, set draft (--draft)" in caplog.text


def test_a_gated_drafter_gives_way_to_its_mirror(tmp_path, target, draft, monkeypatch, caplog, recwarn):
    gated = str(tiny.variant(draft, tmp_path / "gated", model_type="gemma"))
    listed = catalog.load()._replace(mirrors={gated: str(draft)}, trained_without_thinking=[gated])
    monkeypatch.setattr(catalog, "load", lambda: listed)
    monkeypatch.setattr(catalog, "candidates", lambda *_: [catalog.Candidate(gated, "it is listed")])
    assert Engine(target).drafter_name == str(draft)
    assert not [each for each in recwarn if "drafter" in str(each.message)]
    assert "trained without thinking" in caplog.text


def test_the_catalog_is_consistent():
    listed = catalog.load()
    models = [models for family in listed.families for models in family.draft_models]
    names = {name for each in models for name in (*each.base, *each.chat)}
    gated = {name for name in names if name.startswith(("meta-llama/", "google/", "mistralai/"))}
    trained = {name for family in listed.families for each in family.trained for name in each.drafters}
    assert listed.format == 1
    assert set(listed.mirrors) == gated
    assert set(listed.trained_without_thinking) <= trained
    # A target that is just as an entry describes it fits no other entry.
    for family in listed.families:
        for own in family.trained:
            config = SimpleNamespace(
                hidden=own.hidden, layers=range(own.layers), context=1 << 20, is_recurrent=bool(own.recurrent)
            )
            assert [each for each in family.trained if each.suits(config, own.template_has)] == [own]


def test_the_names_of_the_other_drafters(target, caplog):
    assert [Engine(target, draft=draft).drafter_name for draft in ("auto", "lookup", None)] == [
        "lookup",
        "lookup",
        None,
    ]
    assert "drafting by lookup, as the model is too small" in caplog.text
