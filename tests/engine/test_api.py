"""The public API, with good input and bad."""

import inspect
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import LlamaForCausalLM

from specfast import Engine, PromptError, SettingError, Tree
from specfast.settings import EngineArgs
from specfast.text.tokenizer import Tokenizer
from tests import tiny
from tests.tiny import outcome

CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def engine(target, draft):
    with Engine(target, draft=draft, device="cpu", prefix_cache=False) as engine:
        yield engine


@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_greedy_tokens_and_logprobs_equal_transformers(target, draft, penalty):
    engine = Engine(target, draft=draft, dtype="float32")
    result = engine.generate("hello", max_new_tokens=40, repetition_penalty=penalty, logprobs=3)
    expected = LlamaForCausalLM.from_pretrained(target).generate(
        torch.tensor([result.prompt_token_ids]),
        max_new_tokens=40,
        repetition_penalty=penalty,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert result.prompt_token_ids + result.token_ids == expected.sequences[0].tolist()
    for entry, logits in zip(result.logprobs, expected.logits, strict=True):
        raw = logits[0].log_softmax(0)
        assert entry.logprob == pytest.approx(float(raw[entry.token_id]), abs=1e-4)
        assert list(entry.top) == raw.topk(3).indices.tolist()
        assert list(entry.top.values()) == pytest.approx(raw.topk(3).values.tolist(), abs=1e-4)


def test_presence_and_frequency_penalties_leave_the_prompt_out(engine):
    def tokens(**penalty):
        return engine.generate([7, 7, 7], max_new_tokens=4, logit_bias={7: 250, 8: 200}, **penalty).token_ids

    assert tokens() == [7, 7, 7, 7]
    assert tokens(presence_penalty=100) == [7, 8, 7, 7]
    assert tokens(frequency_penalty=100) == [7, 8, 7, 8]
    assert tokens(repetition_penalty=2) == [8, 7, 7, 7]


def test_kinds_of_prompt(engine):
    def ids(prompt, **settings):
        return engine.generate(prompt, max_new_tokens=1, **settings).prompt_token_ids

    decode = engine.tokenizer.decode
    assert decode(ids("hi")) == decode(ids("<s>hi")) == "<s>hi"
    assert decode(ids(CHAT)) == "<s>[user]hi[assistant]"
    assert decode(ids(CHAT, chat_template_kwargs={"speaker": "me"})) == "<s>[user]hi[me]"
    assert ids([5, 6]) == ids((5, 6)) == ids(np.array([5, 6])) == ids(torch.tensor([5, 6])) == [5, 6]
    results = engine.generate(["hi", [5, 6], CHAT], max_new_tokens=1)
    assert [result.prompt_token_ids for result in results] == [ids("hi"), [5, 6], ids(CHAT)]


def test_the_seed_is_reported_and_repeats_the_run(engine):
    first, second = engine.generate(["a", "a"], temperature=2, max_new_tokens=20, ignore_eos=True)
    assert first.token_ids != second.token_ids
    again = engine.generate("a", temperature=2, max_new_tokens=20, ignore_eos=True, seed=first.seed)
    assert outcome(again) == outcome(first) and str(again) == first.text
    assert engine.generate("a", temperature=2, seed=2**64 - 1).seed == 2**64 - 1


def test_chunks_add_up_to_the_result(engine):
    favoured = dict.fromkeys(engine.tokenizer.encode("中🙂", add_special_tokens=False), 9.0)
    whole = 0
    for seed in range(10):
        settings = {
            "temperature": 1,
            "seed": seed,
            "logit_bias": favoured,
            "stop": "never",
            "max_new_tokens": 200,
        }
        chunks = list(engine.stream("a", speculate=3, **settings))
        result, stats = chunks[-1].result, chunks[-1].result.stats
        assert outcome(result) == outcome(engine.generate("a", speculate=0, **settings))
        assert "".join(chunk.text for chunk in chunks) == result.text
        assert [token for chunk in chunks for token in chunk.token_ids] == result.token_ids
        assert all(len(c.pieces) == len(c.from_draft) == len(c.token_ids) for c in chunks)
        assert all(chunk.result is None for chunk in chunks[:-1])
        assert [len(chunk.token_ids) for chunk in chunks] == [1, *stats.round_lengths]
        assert (stats.target_calls, stats.prompt_tokens) == (len(chunks), 2)
        assert 0 < stats.accepted == sum(sum(chunk.from_draft) for chunk in chunks) <= stats.drafted
        assert stats.time_to_first_token > 0 and stats.tokens_per_second > 0
        whole += result.text.count("中") + result.text.count("🙂")
    assert whole > 0


def test_scores_are_the_logprobs_of_generation(engine):
    result = engine.generate("hello", temperature=1, seed=0, logprobs=0, max_new_tokens=100)
    scores = engine.score(result.prompt_token_ids + result.token_ids)
    assert scores[5:] == [entry.logprob for entry in result.logprobs]
    assert engine.score([5]) == [] and len(engine.score([5] * engine.max_context)) == engine.max_context - 1


def test_pytorchs_modes_and_defaults_do_not_matter(target, engine):
    expected = engine.generate("a", repetition_penalty=2).token_ids
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            other = Engine(target, device="cpu")
            other.warmup()
    finally:
        torch.set_default_dtype(torch.float32)
    assert other.generate("a", repetition_penalty=2).token_ids == expected


def test_the_engine_and_the_command_line_have_the_same_defaults():
    public = {name: each.default for name, each in inspect.signature(Engine).parameters.items()}
    assert public == {name: each.default for name, each in inspect.signature(EngineArgs).parameters.items()}


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        (["a", ""], "empty"),
        (None, "not NoneType"),
        (b"a", "not bytes"),
        ([1, 267], "token 1 of the prompt is 267.*0 to 266"),
        ([-1], "is -1"),
        ([1.0], "is 1.0"),
        ([True], "is True"),
        ([5] * 321, "321 tokens.*320"),
        ([5] * 320, "320 tokens and the answer needs one"),
        ("b" * 400, "401 tokens.*320"),
        ("a\ud800", "Unicode"),
        ([{"role": "user"}], "message 0"),
        ([*CHAT, 5], "message 1"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_prompts(engine, prompt, cause):
    with pytest.raises(PromptError, match=cause):
        engine.generate(prompt)


@pytest.mark.parametrize("chat", [False, True])
def test_a_huge_prompt_is_refused_unread(engine, monkeypatch, chat):
    read = []
    encode = Tokenizer.encode
    text = "b" * 100_000_000
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, **more: read.append(len(text)) or encode(self, text, **more)
    )
    with pytest.raises(PromptError, match=r"about (9999\d{4}|10000\d{4}) tokens.*320"):
        engine.stream([{"role": "user", "content": text}] if chat else text)
    assert 0 < sum(read) < 1_000_000


BAD_SETTINGS = {
    "max_new_tokens": [0, 1.5, "all"],
    "temperature": [-1, math.nan, math.inf, "1"],
    "top_k": [-1, 0.5],
    "top_p": [-0.1, 1.1, math.nan],
    "min_p": [2, math.nan],
    "seed": [-1, 2**64, 1.0],
    "repetition_penalty": [0, math.nan],
    "presence_penalty": [math.nan, math.inf],
    "frequency_penalty": [math.nan, -math.inf],
    "logit_bias": [
        {267: 1},
        {-1: 1},
        {"5": 1},
        {5: math.nan},
        {5: math.inf},
        [5],
        dict.fromkeys(range(267), -math.inf),
    ],
    "stop": ["", [5], 5],
    "stop_token_ids": [[267], ["a"], b"ab", np.array(3)],
    "ignore_eos": ["no"],
    "logprobs": [-1, 21, True],
    "chat_template_kwargs": ["a"],
    "speculate": [-1, 64, "fast", 2.0, None, np.array([1, 2])],
    "acceptance": ["greedy"],
    "temprature": [1],
}


@pytest.mark.parametrize("name", BAD_SETTINGS)
def test_bad_settings(engine, name):
    for value in BAD_SETTINGS[name]:
        with pytest.raises(SettingError, match=name):
            engine.stream("a", **{name: value})


def test_settings_that_do_not_go_together(engine, target):
    with pytest.raises(SettingError, match="from 1 to 63"):
        Tree(64)
    with pytest.raises(SettingError, match="chains only"):
        engine.generate("a", speculate=Tree(4), acceptance="rejection")
    with pytest.raises(PromptError, match="one prompt"):
        engine.stream(["a", "b"])
    plain = Engine(target, draft=None)
    assert plain.generate("a a a a").stats.drafted == 0
    with pytest.raises(SettingError, match="needs a drafter"):
        plain.generate("a", speculate=4)


@pytest.mark.parametrize(
    "options",
    [
        {"draft": 5},
        {"quantize": "int2"},
        {"dtype": torch.int8},
        {"device": "gpu"},
        {"device": "cuda:99"},
        {"backend": "fast"},
        {"max_context": 321},
        {"max_context": 0},
        {"cache_tokens": 50, "max_context": 100},
        {"threads": 0},
        {"revision": 1},
    ],
    ids=str,
)
def test_bad_engine_arguments(target, options):
    with pytest.raises(SettingError, match=next(iter(options))):
        Engine(target, **options)


@pytest.mark.parametrize(
    ("speculate", "overlapping"),
    [(0, False), (3, False), (3, True), ("auto", False), ("auto", True)],
    indirect=["overlapping"],
)
@pytest.mark.usefixtures("always_planning")
def test_the_stats_share_out_the_time_and_the_accepted_tokens(engine, overlapping, speculate):
    for result in engine.generate(
        ["ababab" * 4, "b" * 200], speculate=speculate, max_new_tokens=60, ignore_eos=True
    ):
        stats = result.stats
        assert stats.draft_seconds + stats.verify_seconds + stats.host_seconds == pytest.approx(
            59 / stats.tokens_per_second
        )
        assert min(stats.verify_seconds, stats.host_seconds) > 0 and (stats.draft_seconds > 0) == bool(
            speculate
        )
        assert sum(stats.accepted_by.values()) == stats.accepted and {*stats.accepted_by} <= {
            "lookup",
            engine.drafter_name,
        }


@pytest.mark.usefixtures("always_planning")
def test_a_repetition_counts_for_lookup(engine):
    stats = engine.generate([7] * 30, logit_bias={7: 99}, max_new_tokens=60).stats
    assert [*stats.accepted_by] == ["lookup"]
    assert [*engine.generate([7] * 30, logit_bias={7: 99}, speculate=3).stats.accepted_by] == [
        engine.drafter_name
    ]


def test_a_model_without_a_tokenizer_or_a_template(tmp_path, target):
    with pytest.raises(PromptError, match="no tokenizer"):
        Engine(tiny.save_model(tmp_path / "bare", tokenizer=None)).generate("a")
    (tiny.variant(target, tmp_path / "base") / "chat_template.jinja").unlink()
    with pytest.raises(PromptError, match="no chat template"):
        Engine(tmp_path / "base").generate(CHAT)


def test_a_slow_reader_does_not_count_in_the_statistics(engine, monkeypatch):
    now = [0.0]

    def tick():
        now[0] += 1
        return now[0]

    monkeypatch.setattr("specfast.engine.clock.time", SimpleNamespace(perf_counter=tick))
    for chunk in engine.stream("a", speculate=0, max_new_tokens=5, ignore_eos=True):
        now[0] += 100
        result = chunk.result
    assert (result.stats.time_to_first_token, result.stats.tokens_per_second) == (1, 0.5)  # two ticks a round


def test_none_as_a_word_means_no_drafter(target):
    with pytest.raises(SettingError, match="needs a drafter"):
        Engine(target, draft="none").generate("a", speculate=3)


def test_a_failing_prompt_in_a_list_is_named_by_its_index(engine):
    with pytest.raises(PromptError, match=r"index 2\b.*shorten it"):
        engine.generate(["a", "b", "c" * 400, "d"])
    with pytest.raises(PromptError, match=r"^the prompt has"):
        engine.generate("c" * 400)
