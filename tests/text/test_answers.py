"""Reading an answer's reasoning, its content and its calls, whole or piece by piece."""

import json
import random
from dataclasses import replace
from unittest.mock import Mock

import pytest

from specfast import ModelError
from specfast.text.answers import AnswerFormat, AnswerReader, Thinking
from specfast.text.cursor import Cursor
from specfast.text.events import Arguments, CallBroken, CallEnd, CallStart, Parts, Text, joined
from specfast.text.functions import Types, functions_of
from specfast.text.tool_formats.described import as_described
from specfast.text.tool_formats.generic import GenericFormat
from specfast.text.tool_formats.granite import GraniteFormat
from specfast.text.tool_formats.hermes import HermesFormat
from specfast.text.tool_formats.llama import LlamaFormat
from specfast.text.tool_formats.mistral import MistralFormat, NewMistralFormat
from specfast.text.tool_formats.qwen_xml import XmlFormat
from tests import agents

STRING = {"type": "string"}
FUNCTIONS = functions_of(
    [
        agents.tool("f", a=STRING, b={"type": "array"}),
        agents.tool("g"),
        agents.tool("get", id={"type": "integer"}, parameters={"type": "object"}),
    ]
)
HERMES = HermesFormat()
XML = XmlFormat()
F = "f", {"a": "12", "b": [1, "</tool_call>"]}
G = "g", {}
ARGUMENTS = '{"a": "12", "b": [1, "</tool_call>"]}'
F_JSON = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
G_JSON = '{"name": "g", "arguments": {}}'


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def xml(name, /, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return tagged(f"<function={name}>\n{parameters}</function>")


WRITTEN = {
    HERMES: tagged(F_JSON) + '\n<tool_call>{"name": "g"}</tool_call>',
    XML: xml("f", a=12, b='[1, "</tool_call>"]') + "\n" + xml("g"),
    LlamaFormat(): f"<|python_tag|>{F_JSON}; {G_JSON}".replace("arguments", "parameters"),
    MistralFormat(): f'[TOOL_CALLS] [{F_JSON[:-1]}, "id": "abc"}}, {G_JSON}]',
    NewMistralFormat(): f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}",
    GraniteFormat(): f"<|tool_call|>[{F_JSON}, {G_JSON}]",
}


def read(text, format=HERMES, thinking=Thinking.NEVER, functions=FUNCTIONS, cut_off=False):
    parts = Parts.of(AnswerReader(AnswerFormat(thinking, format, functions)).finish(text, cut_off))
    return parts.reasoning, parts.content, [(call.name, call.arguments) for call in parts.calls]


def name_of(value):
    return type(value).__name__ if hasattr(value, "starts") else str(value)[:60]


@pytest.mark.parametrize("format", WRITTEN, ids=name_of)
def test_each_format_is_read(format):
    start, end = format.reasoning
    thought = f"hm {format.starts[0]}"
    text = f"{start}\n{thought}\n{end}\n\nLet me see.\n{WRITTEN[format]}"
    assert read(text, format, Thinking.MAYBE) == (thought, "Let me see.", [F, G])


@pytest.mark.parametrize("format", WRITTEN, ids=name_of)
def test_a_call_that_is_cut_off_anywhere_is_text_or_has_all_its_arguments(format):
    whole = WRITTEN[format]
    for end in range(len(whole)):
        _, content, calls = read(whole[:end], format, cut_off=True)
        assert calls == [F, G][: len(calls)]
        assert calls or content == whole[:end]


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (tagged('{"name": "f", "parameters": {"a": "x"}}'), {"a": "x"}),
        (tagged('{"arguments": {"a": "x"}, "name": "f"}'), {"a": "x"}),
        (tagged('{"type": "function", "name": "f", "arguments": {"a": "x"}, "id": 3}'), {"a": "x"}),
        (tagged('{"name": "f", "a": "x"}'), {"a": "x"}),
        (tagged(r'{"name": "f", "arguments": "{\"a\": \"x\"}"}'), {"a": "x"}),
        (tagged('{"name": "f", "arguments": null}'), {}),
        (tagged('[{"name": "f", "arguments": {"a": "x"}}]'), {"a": "x"}),
        (tagged('```json\n{"name": "f", "arguments": {"a": "x"}}\n```'), {"a": "x"}),
        (tagged("{'name': 'f', arguments: {'b': [True, None,],},}"), {"b": [True, None]}),
        (tagged('{"name": "f", "arguments": {"a": "x"}'), {"a": "x"}),
        (tagged('{"name": "f", "arguments": {"a": "x"}}}'), {"a": "x"}),
        (tagged('{"name": "f", "arguments": {"a": "one\n\ttwo"}}'), {"a": "one\n\ttwo"}),
        (tagged(r'{"name": "f", "arguments": {"a": "\d+\."}}'), {"a": r"\d+\."}),
        (tagged(r'{"name": "f", "arguments": {"a": "\ud83d\ude00\u00e9\n"}}'), {"a": "😀é\n"}),
        (tagged('{"name": "f", "arguments": {"a": 1.10, "b": "[1]"}}'), {"a": "1.10", "b": [1]}),
        (tagged('{"arguments": {"a": 3.10}, "name": "f"}'), {"a": "3.10"}),
        (tagged('{"name": "f", "a": 3.10, "b": [1]}'), {"a": "3.10", "b": [1]}),
        (tagged(r'{"name": "f", "arguments": "{\"a\": 3.10}"}'), {"a": "3.10"}),
        (tagged('{"name": "f", "arguments": {"b": "12", "c": "12"}}'), {"b": "12", "c": "12"}),
        ('<tool_call>{"name": "f", "arguments": {"a": "x"}}', {"a": "x"}),
        ('{"name": "f", "arguments": {"a": "x"}}\n</tool_call>', {"a": "x"}),
        ('{"name": "f", "arguments": {"a": "x"}}', {"a": "x"}),
        ('```json\n{\n  "name": "f",\n  "arguments": {"a": "x"}\n}\n```', {"a": "x"}),
    ],
    ids=name_of,
)
def test_a_slip_with_one_reading_is_a_call(text, arguments):
    assert read(text) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "unknown", "arguments": {}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"b": NaN}}',
        '{"name": "f", "arguments": {"b": 1e999}}',
        r'{"name": "f", "arguments": {"a": "\ud800"}}',
        r'{"name": "f", "arguments": {"a": "C:\new\dir"}}',
        '{"name": "f", "arguments": {"a": "x", "a": "y"}}',
        '{"name": "f", "arguments": {"a": "say "hi""}}',
        '{"name": "f", "arguments": {"a": "x"}, "b": []}',
        '{"name": "f", "arguments": {"a": "x"}}, "b": []}',
        '{"name": "f", "arguments": {"a": "x"}, "parameters": {"a": "y"}}',
        '{"name": "f", "args": {"a": "x"}}',
        '{"name": "get", "arguments": {}, "id": 3}',
        '{"name": "get", "parameters": {"id": 3}}',
        """{"name": "f", "arguments": {"a": "say "<tool_call>{'name': 'f'}"}}""",
        '{"name": "f", "arguments": {"b": ' + "[" * 5000,
    ],
    ids=name_of,
)
def test_a_malformed_or_ambiguous_call_stays_text_beside_a_good_one(call):
    assert read(tagged(call) + tagged(G_JSON)) == ("", tagged(call), [G])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, f"You would write {G_JSON} for that."),
        (HERMES, f"{G_JSON}\nis how it looks."),
        (HERMES, '{"name": "g"}'),
        (HERMES, "Calls go in <tool_call> tags.\n"),
        (LlamaFormat(), '{"name": "f", "description": "Finds.", "parameters": {"type": "object"}}'),
        (GraniteFormat(), "[1] is a citation."),
        (XML, "It starts with <function=f>, you see."),
    ],
    ids=name_of,
)
def test_talk_about_calls_is_text_and_starts_none(format, text):
    events = AnswerReader(AnswerFormat(Thinking.NEVER, format, FUNCTIONS)).finish(text, cut_off=False)
    assert joined(events) == [Text(text)]


def test_a_json_argument_that_fits_its_schema_keeps_its_type():
    tool = agents.tool("f", a={"anyOf": [STRING, {"minimum": 0}]}, b={"type": ["string", "integer"]})
    tool["function"]["parameters"] |= {
        "patternProperties": {"^n": {"type": "integer"}},
        "additionalProperties": True,
    }
    arguments = {"a": 5, "b": "5", "c": "5"}
    text = tagged(json.dumps({"name": "f", "arguments": arguments}))
    assert read(text, functions=functions_of([tool]))[2] == [("f", arguments)]


@pytest.mark.parametrize("other", [{"$ref": "#/$defs/anything"}, {"allOf": [{"minimum": 0}]}], ids=str)
def test_a_number_stays_one_if_a_union_allows_any_type_indirectly(other):
    tool = agents.tool("f", a={"anyOf": [STRING, other]})
    tool["function"]["parameters"]["$defs"] = {"anything": {}}
    text = tagged('{"name": "f", "arguments": {"a": 5}}')
    assert read(text, functions=functions_of([tool]))[2] == [("f", {"a": 5})]


def test_a_definition_that_many_parameters_share_is_read_once(monkeypatch):
    tool = agents.tool("f", **{f"p{number}": {"$ref": "#/$defs/a"} for number in range(50)})
    tool["function"]["parameters"]["$defs"] = {"a": {"anyOf": [{"const": number} for number in range(50)]}}
    function = functions_of([tool])["f"]
    monkeypatch.setattr(Types, "declared_by", counted := Mock(wraps=Types.declared_by))
    assert {function.types(f"p{number}").names for number in range(50)} == {frozenset({"number"})}
    assert counted.call_count == 101


BOTH = xml("f", a="x", b="[1]")


@pytest.mark.parametrize(
    "text",
    [
        BOTH.removeprefix("<tool_call>\n"),
        BOTH.removesuffix("</tool_call>"),
        BOTH.replace("</function>", ""),
        BOTH.replace("x\n</parameter>", "x"),
        BOTH.replace("[1]\n</parameter>", "[1]"),
        BOTH.replace("x\n</parameter>", "x</parameter>"),
        BOTH.replace("\n", ""),
        BOTH.replace("\n", "").replace("x</parameter>", "x"),
        tagged('{"name": "f", "arguments": {"a": "x", "b": [1]}}'),
    ],
)
def test_an_xml_call_may_lack_a_tag(text):
    assert read(text, XML) == ("", "", [("f", {"a": "x", "b": [1]})])


@pytest.mark.parametrize(
    "value",
    [
        "",
        "\n  two\n",
        "It ends at </parameter> here.",
        "<parameter=k>v</parameter></function>".join("ab"),
        "<b>",
        "<list>\n  <parameter>\n  </parameter>\n</list>",
    ],
)
def test_an_xml_string_is_kept_as_written(value):
    assert read(xml("f", a=value), XML)[2] == [("f", {"a": value})]


@pytest.mark.parametrize(
    "text",
    [
        xml("f", a="one").replace("one\n</parameter>", "one") + "\n" + xml("f", a="two"),
        xml("f", a=f"For example:\n{xml('g')}\n{xml('g')}"),
        xml("unknown", a=xml("g")),
        BOTH.replace("x\n</parameter>\n", "x "),
        BOTH.replace("=b>", "=a>"),
        BOTH.replace("=b>", ' name="b">'),
        BOTH.replace("=b>", ' name="b">').replace("\n", ""),
        BOTH.replace("<parameter=b>", "And now:\n<parameter=b>"),
        BOTH.replace("<parameter=b>", "</function>\n<parameter=b>"),
    ],
)
def test_xml_that_could_be_read_in_two_ways_stays_text(text):
    assert read(text, XML) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"enum": ["all"]}, {"type": "integer"}]}, "5", 5),
        ({"anyOf": [{"enum": ["5"]}, {"type": "integer"}]}, "5", "5"),
        ({"type": ["string", "array"]}, "['x']", ["x"]),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "[1]", "[1]"),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"allOf": [{"description": "a"}, STRING]}, "12", "12"),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "integer"}]}, "12", 12),
        ({"type": ["string", "integer"], "anyOf": [{"const": "all"}, {"type": "integer"}]}, "12", 12),
        ({"allOf": [STRING], "nullable": True}, "null", None),
        ({"$ref": "#/properties/b"}, "true", "true"),
        ({"$ref": "#word", "$defs": {"w": {"$anchor": "word", **STRING}}}, "12", "12"),
        ({"$ref": "#/properties/a"}, "true", True),
        ({"$ref": "#/nowhere", "anyOf": 3, "type": [[]]}, "x", "x"),
        ({"type": "boolean"}, "False", False),
    ],
    ids=name_of,
)
def test_an_xml_value_gets_the_type_of_its_schema(schema, text, value):
    functions = functions_of([agents.tool("f", a=schema, b=STRING)])
    assert read(xml("f", a=text), XML, functions=functions)[2] == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (Thinking.NEVER, "<think>a</think>b", "", "<think>a</think>b"),
        (Thinking.MAYBE, " b <think>a</think> ", "", " b <think>a</think> "),
        (Thinking.MAYBE, "<think>unfinished", "unfinished", ""),
        (Thinking.OPEN, "a\n</think>\n\n  b</think>", "a", "  b</think>"),
        (Thinking.OPEN, '<tool_call>{"name": "f", "a": "</think>b', '<tool_call>{"name": "f", "a": "', "b"),
    ],
)
def test_reasoning(thinking, text, reasoning, content):
    assert read(text, thinking=thinking) == (reasoning, content, [])


def test_granites_tags_around_its_response_are_dropped():
    text = "<think>a</think><response>b</response>"
    assert read(text, GraniteFormat(), Thinking.MAYBE, functions={}) == ("a", "b", [])


def test_a_call_within_reasoning_is_made_only_if_the_answer_ends_with_it():
    calls = f"{tagged(F_JSON)}\n{tagged(G_JSON)}"
    for ending in ("", "\n</think>\n"):
        assert read(f"So. {calls}{ending}", thinking=Thinking.OPEN) == ("So.", "", [F, G])
    assert read(f"So. {calls}", thinking=Thinking.OPEN, cut_off=True) == (f"So. {calls}", "", [])
    assert read(f"{calls} No.", thinking=Thinking.OPEN) == (f"{calls} No.", "", [])
    assert read(f"{calls}</think>{tagged(G_JSON)}", thinking=Thinking.OPEN) == (calls, "", [G])


def test_a_single_call_drops_the_others():
    answer = AnswerFormat(Thinking.NEVER, HERMES, FUNCTIONS, several_calls=False)
    events = AnswerReader(answer).finish(WRITTEN[HERMES], cut_off=False)
    assert [event.name for event in events if isinstance(event, CallStart)] == ["f"]


@pytest.mark.parametrize("format", WRITTEN, ids=name_of)
def test_a_string_streams_as_it_is_written(format):
    reader = AnswerReader(AnswerFormat(Thinking.NEVER, format, FUNCTIONS))
    start, arguments = joined(reader.add(WRITTEN[format].partition("12")[0] + "1"))
    assert (start.name, arguments) == ("f", Arguments('{"a": "1'))


def without_ids(events):
    return [
        event.name
        if isinstance(event, CallStart)
        else replace(event.call, id="")
        if isinstance(event, CallEnd)
        else event
        for event in joined(events)
    ]


def test_the_events_do_not_depend_on_how_the_text_is_cut():
    rng = random.Random(0)
    scraps = [
        "<",
        "</t",
        " ",
        "\n",
        "a",
        "{",
        "}",
        "[",
        '"',
        "\\",
        ",",
        "```",
        "<response>",
        "</parameter>",
        G_JSON,
    ]
    kinds = set()
    for _ in range(1500):
        format = rng.choice([*WRITTEN])
        answer = AnswerFormat(
            rng.choice([*Thinking]), format, rng.choice([{}, FUNCTIONS, FUNCTIONS, FUNCTIONS])
        )
        parts = [*scraps, *format.reasoning, *format.starts, *[WRITTEN[format]] * 8]
        text = "".join(rng.choices(parts, k=rng.randrange(6)))
        for _ in range(rng.randrange(3)):  # These are slips: a few characters go, or a scrap comes.
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *scraps]) + text[at + rng.randrange(4) :]
        cut_off = rng.random() < 0.3
        whole = AnswerReader(answer).finish(text, cut_off)

        reader = AnswerReader(answer)
        streamed = []
        longest = rng.choice([1, 4, 30])
        at = 0
        while (end := at + rng.randint(1, longest)) < len(text):
            streamed += reader.add(text[at:end])
            at = end
        streamed += reader.finish(text[at:], cut_off)
        assert without_ids(streamed) == without_ids(whole), text

        events = joined(streamed)
        for index, event in enumerate(events):
            kinds.add(type(event).__name__)
            if isinstance(event, CallStart):
                arguments, end = events[index + 1 : index + 3]
                if isinstance(end, CallEnd):
                    assert arguments.text == json.dumps(end.call.arguments, ensure_ascii=False), text
                else:  # No client can run a call whose arguments are no JSON.
                    assert end == CallBroken()
                    with pytest.raises(ValueError):
                        json.loads(arguments.text)
        if not Parts.of(events).calls and answer.thinking == Thinking.NEVER:
            assert Parts.of(events).content == text
    assert len(kinds) == 6


@pytest.mark.parametrize("thinking", [Thinking.NEVER, Thinking.OPEN])
@pytest.mark.parametrize("format", [HERMES, XML], ids=name_of)
@pytest.mark.parametrize(
    "unit", ['<tool_call>{"name": "f", "a": "', "<function=f><parameter=a>\n", '{"name"', " ", tagged(G_JSON)]
)
def test_the_work_grows_no_faster_than_the_text(monkeypatch, thinking, format, unit):
    def characters_fetched(repeats):
        fetched = []
        fetch = Cursor.slice
        with monkeypatch.context() as patch:
            patch.setattr(Cursor, "slice", lambda *given: fetched.append(text := fetch(*given)) or text)
            reader = AnswerReader(AnswerFormat(thinking, format, FUNCTIONS))
            for _ in range(repeats):
                reader.add(unit)
            reader.finish("x", cut_off=False)
        return sum(map(len, fetched))

    assert characters_fetched(400) < 5 * characters_fetched(100)


DESCRIPTION = {
    "start_anchor": "<|turn>model\n",
    "fields": {
        "thinking": {"open": "<|thought>\n", "close": "<thought|>"},
        "tool_calls": {
            "open_pattern": r"\s*<\|call>(?P<name>\w+)",
            "close": "<call|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<turn|>"},
    },
}


def test_a_response_template_gives_the_format():
    pytest.importorskip("transformers.utils.chat_parsing")
    format = as_described(GenericFormat(), DESCRIPTION, ["<|call>", "<call|>", "<s>"])
    assert format.markers == ("<|call>", "<call|>")
    calls = f"<|call>f{ARGUMENTS}<call|><|call>g{{}}<call|>"
    assert read(f"<|thought>\nhm<thought|>So.{calls}", format, Thinking.MAYBE) == ("hm", "So.", [F, G])
    for text in (calls[:20], calls.replace(">g", ">unknown")):
        assert read(text, format) == ("", text, [])
    assert read(calls, format, cut_off=True) == ("", calls, [])


def test_a_response_template_of_a_known_format_gives_only_the_tags_of_reasoning():
    fields = {**DESCRIPTION["fields"], "tool_calls": {"open_pattern": r"\s*<tool_call>\s*<function="}}
    assert as_described(XML, {"fields": fields}, []) == XmlFormat(reasoning=("<|thought>", "<thought|>"))
    with pytest.raises(ModelError, match="response_template is malformed"):
        as_described(XML, {"fields": []}, [])
