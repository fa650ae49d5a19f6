"""Gemma 4's and Harmony's channels and calls, as they are read and as a grammar enforces them."""

import io
import json
import random
import sys
from functools import partial

import pytest

from specfast import Tree
from specfast.text.answers import AnswerFormat, AnswerReader, Thinking
from specfast.text.events import Parts
from specfast.text.readable import ReadableAnswer
from specfast.text.tool_formats.gemma import GemmaFormat
from specfast.text.tool_formats.harmony import HarmonyFormat
from tests import agents, tiny
from tests.agents import CHAT, TOOLS
from tests.text.test_answers import FUNCTIONS, read

GEMMA, HARMONY = GemmaFormat(), HarmonyFormat()
Q = '<|"|>'
THOUGHT = {GEMMA: "<|channel>thought\nhm\n<channel|>", HARMONY: "<|channel|>analysis<|message|>hm<|end|>"}
NEXT = "<|start|>assistant"
FINAL = f"{NEXT}<|channel|>final<|message|>"
ROLL = {
    GEMMA: "<|tool_call>call:roll{sides:6}<tool_call|>",
    HARMONY: f'{NEXT}<|channel|>commentary to=functions.roll <|constrain|>json<|message|>{{"sides": 6}}',
}
CALL_ENDS = {GEMMA: "<|tool_response>", HARMONY: "<|call|>"}
F = [("f", {"a": "x"})]
BROKEN = f'{NEXT}<|channel|>commentary to=browser.open<|message|>{{"a": "x"}}'
ANSWERS = [
    (GEMMA, f"{THOUGHT[GEMMA]}Yes.", ("hm", "Yes.", [])),
    (GEMMA, "Yes.<|channel>thought\n<channel|><channel|>", ("", "Yes.", [])),
    (GEMMA, f"<|channel>thought\nhm<|tool_call>call:f{{a:{Q}x{Q}}}<tool_call|>", ("hm", "", F)),
    (
        GEMMA,
        f'So.<|tool_call>call:f{{a:{Q}C:\\new "}},{Q},b:[{{x-y:None}},true]}}<tool_call|>'
        "<|tool_call>call:g{}",
        ("", "So.", [("f", {"a": 'C:\\new "},', "b": [{"x-y": None}, True]}), ("g", {})]),
    ),
    (GEMMA, f"<|tool_call>call:get{{id:{Q}3{Q}}}<tool_call|>", ("", "", [("get", {"id": 3})])),
    (GEMMA, "<|tool_call>call:h{}<tool_call|>", ("", "<|tool_call>call:h{}<tool_call|>", [])),
    (HARMONY, f"{THOUGHT[HARMONY]}{FINAL}Yes to=functions.f.", ("hm", "Yes to=functions.f.", [])),
    (HARMONY, "<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
    (HARMONY, f"<|channel|>commentary to=assistant{THOUGHT[HARMONY]}{FINAL}Yes.", ("hm", "Yes.", [])),
    (HARMONY, ' to=functions.f<|channel|>commentary json<|message|>{"a": "x"}', ("", "", F)),
    (HARMONY, '<|channel|>analysis to=functions.f<|channel|>commentary<|message|>{"a": "x"}', ("", "", F)),
    (
        HARMONY,
        f"{THOUGHT[HARMONY]}{NEXT}<|channel|>commentary<|message|>So.<|end|>"
        f'{NEXT}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{"a": "x"}}',
        ("hm", "So.", F),
    ),
    (HARMONY, THOUGHT[HARMONY] + BROKEN, ("hm", BROKEN, [])),
    (HARMONY, "<|channel|>final Yes.", ("", "<|channel|>final Yes.", [])),
]


@pytest.mark.parametrize(("format", "text", "parts"), ANSWERS, ids=range(len(ANSWERS)))
def test_an_answer_is_read_whole_in_pieces_and_cut_off(format, text, parts):
    assert read(text, format, Thinking.MAYBE) == parts
    reader = AnswerReader(AnswerFormat(Thinking.MAYBE, format, FUNCTIONS))
    events = [event for character in text for event in reader.add(character)] + reader.finish("", False)
    reasoning, content, calls = Parts.of(events)
    assert (reasoning, content, [(call.name, call.arguments) for call in calls]) == parts
    for end in range(len(text)):
        calls = read(text[:end], format, Thinking.MAYBE, cut_off=True)[2]
        assert calls == parts[2][: len(calls)]


@pytest.mark.parametrize(
    ("format", "text", "shown"),
    [
        (GEMMA, f"{THOUGHT[GEMMA]}Yes.", "<think>\nhm\n</think>\n\nYes."),
        (GEMMA, "<|channel>thought\n<channel|>1 <", "1 <"),
        (HARMONY, f"{THOUGHT[HARMONY]}{FINAL}Yes.", "<think>\nhm\n</think>\n\nYes."),
        (HARMONY, f"{THOUGHT[HARMONY]}{NEXT}", "<think>\nhm"),
    ],
)
def test_a_person_sees_the_reasoning_in_the_usual_tags_and_no_header(format, text, shown):
    readable = ReadableAnswer(format)
    assert "".join(map(readable.add, text)) + readable.finish() == shown


def _tokenizer():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([*GEMMA.markers, *HARMONY.markers, *CALL_ENDS.values()], special_tokens=True)
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("channels")
    return tiny.save_model(folder, tokenizer=_tokenizer, vocab_size=272, max_position_embeddings=2000)


@pytest.fixture(scope="module")
def model(folder):
    return tiny.core(folder, draft="lookup", device="cpu")


def asking(format, **settings):
    template = agents.template("".join([*format.markers, *format.reasoning]))
    template = template.replace("{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}")
    return {"chat_template_kwargs": {"chat_template": template}, "max_new_tokens": 1500, **settings}


def answer(model, format, text, **settings):
    with agents.scripted(model, text):
        return model.generate(CHAT, **asking(format, **settings))


@pytest.mark.parametrize("format", [GEMMA, HARMONY], ids=["gemma", "harmony"])
@pytest.mark.parametrize(
    "settings", [{}, {"choices": ["Yes.", "No."]}, {"tools": TOOLS, "regex": "Y.*"}], ids=str
)
def test_the_channels_are_split_though_their_tokens_are_special(model, format, settings):
    text = f"{THOUGHT[format]}{FINAL * (format == HARMONY)}Yes."
    result = answer(model, format, text, **settings)
    assert (result.text, result.reasoning, result.content) == (text, "hm", "Yes.")


@pytest.mark.parametrize("format", [GEMMA, HARMONY], ids=["gemma", "harmony"])
@pytest.mark.parametrize("how", ["free", "strict", "required"])
def test_no_grammar_keeps_the_model_from_its_usual_call(model, format, how):
    tools = [{**tool, "function": {**tool["function"], "strict": how == "strict"}} for tool in TOOLS]
    text = THOUGHT[format] + ROLL[format]
    result = answer(model, format, text, tools=tools, tool_choice="required" if how == "required" else "auto")
    assert (result.text, result.reasoning, result.content) == (text, "hm", "")
    assert [(call.name, call.arguments) for call in result.tool_calls] == [("roll", {"sides": 6})]


@pytest.mark.parametrize("format", [GEMMA, HARMONY], ids=["gemma", "harmony"])
def test_a_calls_end_token_ends_the_answer_though_the_generation_config_lacks_it(model, format):
    text = THOUGHT[format] + ROLL[format]
    result = answer(model, format, f"{text}{CALL_ENDS[format]}It is 4.", tools=TOOLS)
    assert (result.text, len(result.tool_calls), result.finish_reason) == (text, 1, "stop")


@pytest.mark.parametrize("format", [GEMMA, HARMONY], ids=["gemma", "harmony"])
def test_the_terminal_shows_no_header_unless_asked(folder, model, format, specfast_command, monkeypatch):
    text = f"{THOUGHT[format]}{FINAL * (format == HARMONY)}Yes."
    shown = "<think>\nhm\n</think>\n\nYes.\n"
    flags = "--chat-template-kwargs", json.dumps(asking(format)["chat_template_kwargs"]), "--device=cpu"
    run = partial(specfast_command, status=0)
    with agents.scripted(model, text):
        assert run("generate", folder, "go", *flags).out == shown
        raw = run("generate", folder, "go", "--no-skip-special-tokens", *flags)
        assert raw.out == f"{text}\n"
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"go\non\n")))
        assert run("chat", folder, *flags).out == 2 * shown


@pytest.mark.parametrize("format", [GEMMA, HARMONY], ids=["gemma", "harmony"])
def test_a_required_call_fits_a_nested_schema_with_any_draft(model, format):
    small = {"type": "integer", "minimum": 1, "maximum": 3}
    point = {
        "type": "object",
        "properties": {"x": small, "y z": {"const": "é"}},
        "additionalProperties": False,
    }
    tool = agents.tool(
        "draw",
        points={"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 3},
        Colour={"anyOf": [{"enum": ["red", ""]}, {"type": "null"}, {"$ref": "#/$defs/point"}]},
        pair={"type": "array", "prefixItems": [small, {"type": "boolean"}], "items": False, "minItems": 2},
    )
    schema = tool["function"]["parameters"]
    schema |= {"$defs": {"point": point}, "required": ["points"]}
    seen = set()
    for seed in range(16):
        settings = asking(format, tools=[tool], tool_choice="required", parallel_tool_calls=False)
        settings |= {"temperature": 20, "seed": seed, "reasoning_budget": 0}
        plain, drafted = (model.generate(CHAT, speculate=mode, **settings) for mode in (0, Tree(9)))
        assert tiny.outcome(drafted) == tiny.outcome(plain)
        (call,) = plain.tool_calls
        pytest.importorskip("jsonschema").validate(call.arguments, schema)
        seen |= {*call.arguments}
    assert seen == {"points", "Colour", "pair"}


def test_gemmas_grammar_takes_any_value_as_its_template_writes_it(model):
    def written(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{written(item)}" for key, item in sorted(value.items())) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(written, value)) + "]"
        return f"{Q}{value}{Q}" if isinstance(value, str) else json.dumps(value)

    def value(depth):
        kinds = [1.5, None, True, 'a "b"\n\\n', ""]
        if depth:
            kinds += 2 * [[value(depth - 1), value(0)], {"k": value(depth - 1), "a-b": value(0)}, [], {}]
        return generator.choice(kinds)

    generator = random.Random(0)
    tool = agents.tool("f", any={}, text={"type": "string"})
    for _ in range(8):
        arguments = {"any": value(2), "text": "x,y:}"}
        text = f"<|tool_call>call:f{written(arguments)}<tool_call|>"
        result = answer(model, GEMMA, text, tools=[tool], tool_choice="required")
        assert (result.text, result.tool_calls[0].arguments) == (text, arguments)


def test_earlier_answers_reach_the_template_in_its_form(model):
    call = {"id": "1", "function": {"name": "roll", "arguments": {}}}
    chat = [
        *CHAT,
        {"role": "assistant", "content": f"{THOUGHT[HARMONY]}{FINAL}Yes."},
        *CHAT,
        {"role": "assistant", "content": "So.", "reasoning": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "4"},
    ]
    prompt = model.generate(chat, **asking(HARMONY, max_new_tokens=1)).prompt_token_ids
    assert "[assistant]|Yes.[user]|go[assistant]hm\n\nSo.|(1 roll" in model.text_tokenizer.decode(prompt)


def prompt_of(model, format, chat, source, **settings):
    """Renders a chat by a template that has the format's signs."""
    variables = settings.pop("chat_template_kwargs", {})
    template = f"{source}{{# {''.join([*format.markers, *format.reasoning])} #}}"
    variables = {"chat_template": template, **variables}
    result = model.generate(chat, chat_template_kwargs=variables, max_new_tokens=1, **settings)
    return model.text_tokenizer.decode(result.prompt_token_ids)


MESSAGES = (
    "{% for m in messages %}[{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}]{% endfor %}"
)


def test_an_earlier_turn_of_gemma_has_its_texts_behind_its_last_result(model):
    def calling(text):
        call = {"role": "assistant", "content": text, "tool_calls": [{"name": "f", "arguments": {}}]}
        return [call, {"role": "tool", "content": "4"}]

    chat = [*CHAT, *calling("A"), *calling("B"), {"role": "assistant", "content": "C"}, *CHAT]
    assert prompt_of(model, GEMMA, chat, MESSAGES) == "[go][f][4][f][4][A\n\nB\n\nC][go]"
    assert prompt_of(model, GEMMA, [*CHAT, *calling("A"), *CHAT], MESSAGES) == "[go][Af][4][go]"


def test_gemmas_template_cannot_take_a_parameter_for_a_keyword(model):
    source = (
        "{% for name, part in tools[0].function.parameters.properties | dictsort if name != 'type' %}"
        "{{ name }}({% for inner in part['items'].properties if inner != 'description' %}{{ inner }}"
        "{% endfor %}){% endfor %}"
    )
    items = {"type": "object", "properties": {"description": {"type": "string"}}}
    tool = agents.tool("f", type={"type": "array", "items": items})
    assert prompt_of(model, GEMMA, CHAT, source + MESSAGES, tools=[tool]) == "type(description)[go]"


def test_harmonys_template_gets_a_text_for_each_description_and_each_choices_default(model):
    source = "{% set f = tools[0].function %}{{ f.description + f.parameters.properties.unit.default }}"
    tool = agents.tool("f", unit={"type": "string", "enum": ["C", "F"], "default": None})
    tool["function"]["description"] = None
    assert prompt_of(model, HARMONY, CHAT, source + MESSAGES, tools=[tool]) == "null[go]"


@pytest.mark.parametrize(
    ("variables", "effort"),
    [
        ({}, "medium"),
        ({"enable_thinking": False}, "low"),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "xhigh"}, "high"),
        ({"reasoning_effort": "high", "enable_thinking": False}, "high"),
    ],
)
def test_gpt_oss_gets_an_effort_that_it_knows(model, variables, effort):
    source = "{{ reasoning_effort }}" + MESSAGES
    assert prompt_of(model, HARMONY, CHAT, source, chat_template_kwargs=variables) == f"{effort}[go]"


def test_a_grammar_takes_an_html_token_for_text(tmp_path):
    """Gemma 3 has such tags both in its vocabulary and as added tokens."""
    tiny.save_model(tmp_path)
    definition = json.loads((tmp_path / "tokenizer.json").read_text())
    token = definition["model"]["vocab"]["<table>"] = len(definition["model"]["vocab"])
    definition["added_tokens"].append(
        {**definition["added_tokens"][0], "id": token, "content": "<table>", "special": False}
    )
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    engine = tiny.core(tmp_path, draft=None, device="cpu")
    assert engine.generate("a", regex=".{7}", logit_bias={token: 100}).token_ids == [token, tiny.EOS]
