"""Constrained output: it is valid, and it is that of constrained plain decoding."""

import json
import random
import re
import subprocess
import sys

import pytest

from specfast import Engine, Request, SettingError, Tree
from tests import agents, tiny
from tests.tiny import outcome

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "größe": {"type": "array", "items": {"enum": ["S", "XL", None]}, "maxItems": 3},
    },
    "required": ["name", "age", "größe"],
    "additionalProperties": False,
}


def fits_the_schema(text):
    name, age, sizes = (found := json.loads(text)).values()
    return (
        [*found] == SCHEMA["required"]
        and len(name) <= 6
        and age in range(121)
        and {*sizes} <= {"S", "XL", None}
    )


CASES = {
    "schema": ({"json_schema": SCHEMA}, fits_the_schema),
    "regex": ({"regex": r"[a-c/€]{4,12}-[0-9]{3}"}, re.compile(r"[a-c/€]{4,12}-[0-9]{3}").fullmatch),
    "choices": (
        {"choices": ["yes", 'yes, "really"', "中\n文"]},
        {"yes", 'yes, "really"', "中\n文"}.__contains__,
    ),
    "gbnf": ({"grammar": 'root ::= "answer: " [a-c] [a-c]'}, re.compile("answer: [a-c]{2}").fullmatch),
    "grammar": (
        {"grammar": 'start: "(" W ("," W){1,3} ")"\nW: /[x-z]{2}/'},
        re.compile(r"\([x-z]{2}(,[x-z]{2}){1,3}\)").fullmatch,
    ),
}
RULES = ["auto", 4, Tree(12), Tree(63), "heuristic"]


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.9, "seed": 3, "top_k": 20, "logprobs": 1}], ids=str
)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("always_planning")
def test_the_answer_is_valid_and_that_of_plain_decoding(engine, overlapping, case, sampling):
    settings, is_valid = CASES[case]
    plain = engine.generate("abc", speculate=0, **settings, **sampling)
    assert is_valid(plain.text) and plain.finish_reason == "stop"
    for rule in RULES:
        found = engine.generate("abc", speculate=rule, **settings, **sampling)
        assert outcome(found) == outcome(plain), rule
        assert found.stats.accepted or case == "choices" or rule == "auto"


def test_any_batch_gives_each_request_its_own_answer(engine, overlapping):
    rng, kinds = random.Random(0), [settings for settings, _ in CASES.values()] + [{}, {"min_new_tokens": 9}]
    cases = [
        {**rng.choice(kinds), "seed": seed, "temperature": seed % 2, "max_new_tokens": rng.randrange(9, 70)}
        for seed in range(30)
    ]
    alone = [engine.generate(str(each["seed"]), speculate=0, **each) for each in cases]
    together = engine.generate(
        [Request(str(each["seed"]), speculate=rng.choice([0, *RULES]), **each) for each in cases]
    )
    assert [*map(outcome, together)] == [*map(outcome, alone)]


@pytest.mark.parametrize("drafter", ["lookup", "another tokenizer"])
@pytest.mark.usefixtures("always_planning")
def test_other_drafters(engine, target, tmp_path, drafter):
    draft = drafter if drafter == "lookup" else tiny.save_model(tmp_path, tokenizer=tiny.piece_tokenizer)
    settings, other = (
        {"json_schema": SCHEMA, "temperature": 1, "seed": 1},
        Engine(target, draft=draft, device="cpu"),
    )
    for rule in RULES:
        found = other.generate("abc", speculate=rule, **settings)
        assert outcome(found) == outcome(engine.generate("abc", speculate=0, **settings))
        assert found.stats.accepted > 15


def test_forced_tokens_are_drafts_and_illegal_ones_take_no_row(engine, target):
    class Illegal:
        def propose(self, token_ids):
            return engine.tokenizer.encode("999", add_special_tokens=False)

    text = "the only possible answer"
    stats = Engine(target, draft="lookup", device="cpu").generate("a", choices=[text], speculate=30).stats
    assert stats.round_lengths == [len(text)] and stats.accepted_by == {"grammar": len(text) - 1}
    found = Engine(target, draft=Illegal(), device="cpu").generate("a", regex="[a-z]{20}", speculate=3)
    assert (len(found.text), found.stats.drafted) == (20, 0)


def test_a_pydantic_class_and_any_object(engine):
    pydantic = pytest.importorskip("pydantic")

    class Point(pydantic.BaseModel):
        x: bool
        y: bool | None

    assert Point.model_validate_json(engine.generate("a", json_schema=Point).text)
    closing = dict.fromkeys(engine.tokenizer.encode('"}', add_special_tokens=False), 20)
    assert isinstance(
        json.loads(engine.generate("a", json_schema={"type": "object"}, logit_bias=closing).text), dict
    )


@pytest.mark.parametrize("thinks", [True, None])
def test_the_constraint_starts_where_the_reasoning_ends(agent, thinks):
    start, end = map(agent.text_tokenizer.token_to_id, ["<think>", "</think>"])
    settings = {"regex": "[a-f]{5}", "logit_bias": {start: 30, end: 3}, "temperature": 1}
    settings["chat_template_kwargs"] = {"thinks": thinks}
    lengths = set()
    for seed in range(8):
        plain = agent.generate(agents.CHAT, seed=seed, speculate=0, **settings)
        assert re.fullmatch("[a-f]{5}", plain.content) and plain.reasoning is not None
        assert plain.text.endswith(plain.content) and "</think>" in plain.text
        assert outcome(agent.generate(agents.CHAT, seed=seed, speculate=Tree(20), **settings)) == outcome(
            plain
        )
        lengths.add(len(plain.reasoning))
    assert len(lengths) > 3


def test_a_prompt_that_has_closed_the_reasoning_is_constrained_at_once(agent):
    found = agent.generate(
        agents.CHAT, regex="a+b", logit_bias={agent.text_tokenizer.token_to_id("<think>"): 99}
    )
    assert found.text.startswith("a") and found.reasoning is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"regex": "(a"}, "cannot be used"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 'start: text\ntext[stop="x"]: /.*/'}, "cannot be used"),
        ({"json_schema": {"type": "banana"}}, "banana"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be used"),
        ({"json_schema": {"$ref": "https://example.invalid/schema"}}, "cannot be used"),
        ({"json_schema": {"const": {1, 2}}}, "malformed"),
        ({"json_schema": "{}"}, "a dict or a pydantic class"),
        ({"choices": []}, "one or more"),
        ({"choices": ["\ud800"]}, "malformed"),
        ({"choices": [str(n) for n in range(400_000)]}, "may have 2097152"),
        ({"regex": "a", "choices": ["a"]}, "do not go together"),
        ({"min_new_tokens": 300, "max_new_tokens": 299}, "min_new_tokens"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_constraint_is_named(engine, settings, cause):
    with pytest.raises(SettingError, match=cause):
        engine.generate("a", **settings)


@pytest.mark.parametrize("rule", [0, Tree(9)], ids=str)
def test_nothing_ends_an_answer_before_min_new_tokens(engine, rule):
    eager = {"logit_bias": {tiny.EOS: 50}, "speculate": rule}
    assert engine.generate("a", min_new_tokens=7, **eager).token_ids.index(tiny.EOS) == 7
    assert engine.generate("a", regex="x+", min_new_tokens=7, **eager).text == "x" * 7
    assert engine.generate("a", regex="x{2}", min_new_tokens=7, **eager).text == "xx"
    assert engine.generate("a", regex="x{7,20}", min_new_tokens=7, stop="x", speculate=rule).text == "x" * 7


def test_a_prediction_is_a_source_of_drafts(engine, target):
    settings = {"regex": "[a-z]{80}", "temperature": 2, "seed": 0}
    text = engine.generate("a", **settings).text
    edited = text[:40] + "CHANGED" + text[45:]
    found = Engine(target, draft="lookup", device="cpu").generate(
        "a", prediction=edited, speculate=20, **settings
    )
    assert found.text == text and found.stats.accepted_by["prediction"] > 60


@pytest.mark.slow
def test_llguidance_is_only_imported_for_a_grammar(target):
    code = f"import sys, specfast; specfast.Engine({str(target)!r}).generate('a')"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('llguidance' in sys.modules)"], check=True)
