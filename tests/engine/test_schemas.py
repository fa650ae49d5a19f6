"""A constrained answer is valid or an error, at any size, and no constraint harms another request."""

import asyncio
import json
import os
import pickle
import time

import pytest

from specfast import ConstraintError, Request, SettingError, Tree
from specfast.text import sandbox
from specfast.text.constraint import Constraint
from tests import agents, tiny

LINKED = {"type": "object", "properties": {"next": {"$ref": "#", "type": "object"}}}
ANY_NODE = {"anyOf": [*({"$ref": f"#/$defs/{index}"} for index in range(60)), {"type": "null"}]}
UNION = {**ANY_NODE, "$defs": {str(index): {"properties": {"child": ANY_NODE}} for index in range(60)}}
EITHER = {
    "type": "object",
    "properties": {"a": {"const": 1}, "b": {"const": 2}},
    "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
}


@pytest.fixture
def write(agent):
    def run(text, **settings):
        with agents.scripted(agent, text):
            return agent.generate(
                agents.CHAT, speculate=0, max_new_tokens=len(text.encode()) + 21, **settings
            )

    return run


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string"}, "José 🙂", None),
        ({"type": "string", "maxLength": 4}, "Jos🙂", None),
        ({"type": "string", "format": "path"}, "a/b", None),
        ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
        ({"type": "string", "pattern": r"^(?=.*\d)\p{Ll}\w+$"}, "ab1", "abc"),
        ({"type": "string", "pattern": r"^\u{61}+$"}, "aa", None),
        ({"type": "string", "nullable": True, "enum": ["a", None]}, None, None),
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"type": "array", "contains": {"const": 3}}, [1, 3], [1]),
        ({"type": "array", "items": [{"type": "integer"}], "additionalItems": False}, [1], None),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, {"k": 1}, {"key": 1}),
        ({"type": "object", "dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        (
            {
                "patternProperties": {"a": {"type": "integer"}, "b": {"minimum": 2}},
                "additionalProperties": False,
            },
            {"ab": 2},
            {"c": 2},
        ),
        ({"type": "number", "multipleOf": 0.01}, 19.99, None),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 1e308}, 0.5, None),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1}, 2**63, 2**64),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", None),
        ({"if": {"const": 1}, "then": False}, 2, 1),
        ({"$ref": "#/$defs/List[int]", "$defs": {"List[int]": {"type": "array"}}}, [1], None),
        ({"type": "string", "format": "date-time"}, "2024-02-29T10:00:00Z", "2023-02-29T10:00:00Z"),
        ({"type": "string", "pattern": r"^\x01$"}, "\x01", None),
        ({"patternProperties": {r"^\p{L}+$": {"const": 1}}, "additionalProperties": False}, {"a": 1}, None),
        (UNION, {"child": {"child": None}}, None),
        (LINKED, {"next": {"next": {}}}, None),
        (EITHER, {"a": 1}, {"a": 1, "b": 2}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_valid_can_be_written_and_what_is_not_is_an_error(write, schema, valid, invalid):
    assert json.loads(write(json.dumps(valid), json_schema=schema).content) == valid
    if invalid is not None:
        with pytest.raises(ConstraintError, match="does not fit its schema: it fails #/") as caught:
            write(json.dumps(invalid), json_schema=schema)
        assert json.loads(caught.value.text) == invalid


@pytest.mark.parametrize("pattern", ["^.{4}$", r"^[A-Z\u00c0-\u00ff].*$", r"^[^\x00]+$"])
def test_an_escape_under_a_pattern_does_not_become_another_character(write, pattern):
    with pytest.raises(ConstraintError, match="pattern"):
        write(json.dumps("José"), json_schema={"type": "string", "pattern": pattern})


def test_a_calls_arguments_are_checked_too(write):
    tools = [agents.tool("tag", names={"type": "array", "uniqueItems": True})]

    def call(names):
        text = json.dumps({"name": "tag", "arguments": {"names": names}})
        return write(f"<tool_call>\n{text}\n</tool_call>", tools=tools, tool_choice="required")

    assert call(["ö", "b"]).tool_calls[0].arguments == {"names": ["ö", "b"]}
    with pytest.raises(ConstraintError, match=r"the call of tag .*uniqueItems"):
        call(["a", "a"])


def test_a_stop_string_that_breaks_the_json_is_an_error_and_a_limit_is_told(agent):
    schema = {"const": {"a": 1, "b": 2}}
    with pytest.raises(ConstraintError, match="not complete JSON"):
        agent.generate("a", json_schema=schema, stop=",")
    with pytest.raises(ConstraintError, match="no complete call"):
        agent.generate(agents.CHAT, tools=agents.TOOLS, tool_choice="required", stop=",")
    for constraint in ({"choices": ["12,34"]}, {"regex": "12,34"}):
        with pytest.raises(ConstraintError, match="cut the answer short"):
            agent.generate("a", stop=",", **constraint)
    for regex in ("12,", "12(,34)?"):
        assert agent.generate("a", regex=regex, stop=",", logit_bias={tiny.EOS: -50}).text == "12"
    assert agent.generate("a", json_schema=schema, max_new_tokens=3).finish_reason == "length"


@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_invalid_answer_in_a_list_loses_none_of_the_others(engine, asynchronous):
    schemas = [{"const": 1}, {"const": 2, "not": {"const": 2}}, *[{"const": 3}] * 20]
    prompts = [Request("a", json_schema=schema) for schema in schemas]
    with pytest.raises(ConstraintError, match="index 1") as caught:
        asyncio.run(engine.agenerate(prompts)) if asynchronous else engine.generate(prompts)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):  # Ranks send it to each other.
        assert [each.text for each in error.results] == ["1", "2", *["3"] * 20]
        assert isinstance(error.results[1], ConstraintError) and error.text == "2"


@pytest.mark.parametrize("settings", [{"choices": ["yes"]}, {"min_new_tokens": 3}], ids=str)
def test_a_bias_that_leaves_a_constraint_no_token_is_named(engine, settings):
    forbidden = [tiny.EOS] if "choices" in settings else set(range(267)) - {tiny.EOS}
    with pytest.raises(SettingError, match="logit_bias forbids every token that the constraint"):
        engine.generate("a", logit_bias=dict.fromkeys(forbidden, float("-inf")), **settings)


def test_constraints_of_the_sizes_that_people_bring(agent):
    names = [f"product {number * 7919 % 100_003}" for number in range(30_000)]
    assert agent.generate("a", choices=names).text in names
    assert json.loads(agent.generate("a", json_schema={"enum": names}).text) in names
    assert agent.generate("a", regex="|".join(names)).text in names
    assert agent.generate("a", grammar="start: " + " | ".join(map(json.dumps, names[:5000]))).text in names
    tools = [
        agents.tool(f"f{number}", x={"type": "boolean", "description": "a" * 999}) for number in range(300)
    ]
    assert agent.generate(
        agents.CHAT, tools=tools, tool_choice="required", parallel_tool_calls=False
    ).tool_calls


def references(count):
    chain = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(count)}
    return {"$ref": "#/$defs/0", "$defs": {**chain, str(count): {"const": 1}}}


def rules(count):
    return "start: r0\n" + "".join(f"r{index}: r{index + 1}\n" for index in range(count)) + f'r{count}: "1"'


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": references(6000)}, "more than 128 levels"),
        ({"grammar": rules(15_000)}, "nested too deeply"),
        ({"grammar": rules(15_000).replace("r", "R").replace("staRt", "start")}, "nested too deeply"),
        ({"grammar": f"start: %json {json.dumps(references(6000))}"}, "nested too deeply"),
        ({"regex": "a?b?" * 60_000}, "too complex"),
        ({"grammar": f"start: <[200]> | /{'a?b?' * 60_000}/"}, "too complex"),
        ({"json_schema": {"type": "string", "pattern": "(a"}}, "pattern '.a' cannot be used"),
    ],
    ids=[
        "references",
        "rules",
        "terminals",
        "references in a grammar",
        "slow",
        "slow with a token",
        "no pattern",
    ],
)
def test_what_would_crash_or_hang_the_compiler_is_refused(engine, monkeypatch, settings, cause):
    monkeypatch.setattr("specfast.text.grammars._COMPILE_SECONDS", 1 if cause == "too complex" else 10)
    with pytest.raises(SettingError, match=cause):
        engine.generate("a", **settings)
    assert engine.generate("a", json_schema=references(120)).text == "1"
    assert engine.generate("a", grammar=rules(400)).text == "1"


def test_a_pattern_that_would_hang_the_validator_is_an_error(engine, monkeypatch):
    monkeypatch.setattr("specfast.text.grammars._CHECK_SECONDS", 1)
    schema = {"const": {"a" * 60 + "!": 1}, "not": {"patternProperties": {"^(a|aa)+\\1$": True}}}
    with pytest.raises(ConstraintError, match=r"cannot be checked.*more than 1 s"):
        engine.generate("a", json_schema=schema)


def test_a_worker_that_has_died_while_idle_is_replaced():
    assert sandbox.run(1, len, "ab") == 2
    for worker in sandbox._idle[os.getpid()]:
        worker._process.kill()
        worker._process.wait()
    assert sandbox.run(1, len, "abc") == 3


def test_a_slow_grammar_gets_no_tree_and_sits_rounds_out(engine, monkeypatch):
    """The clocks are made up: a round takes 10 ms, and each mask 100 ms."""
    slow = {"regex": "[a-z]{12}", "speculate": Tree(20)}
    expected, mask, now = engine.generate("a", **slow), Constraint.mask, [time.monotonic()]

    def slow_mask(constraint, path=()):
        constraint.seconds += 0.1
        now[0] += 0.1
        return mask(constraint, path)

    monkeypatch.setattr(Constraint, "mask", slow_mask)
    monkeypatch.setattr("specfast.engine.throttle.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    outputs = []
    engine.loop.submit(
        engine.factory.make(expected.prompt_token_ids, engine.check_settings(slow)), outputs.append
    )
    for _ in engine.stream("b", max_new_tokens=100, ignore_eos=True, speculate=0):
        now[0] += 0.01
    assert len(outputs) == 3
    engine.loop.run_until(lambda: outputs[-1].result)
    assert outputs[-1].result.text == expected.text
    assert outputs[-1].result.stats.drafted == 0 < expected.stats.drafted
