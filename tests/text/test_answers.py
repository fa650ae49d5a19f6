"""Splitting an answer into its reasoning, its content and its calls."""

import random
from itertools import pairwise

import pytest

from specfast.text.answers import AnswerFormat, Thinking
from specfast.text.tool_formats import (
    LlamaFormat,
    MistralFormat,
    NewMistralFormat,
    ToolFormat,
    XmlFormat,
    functions_of,
)
from tests import agents

FUNCTIONS = functions_of([agents.tool("f", a={"type": "string"}, b={"type": "array"}), agents.tool("g")])
F, G = ("f", {"a": "12", "b": [1, "</tool_call>"]}), ("g", {})
ARGUMENTS = '{"a": "12", "b": [1, "</tool_call>"]}'
WRITTEN = {
    ToolFormat: f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
    '<tool_call>{"name": "g"}</tool_call>',
    XmlFormat: "<tool_call>\n<function=f>\n<parameter=a>\n12\n</parameter>\n"
    '<parameter=b>\n[1, "</tool_call>"]\n</parameter>\n'
    "</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    LlamaFormat: f'<|python_tag|>{{"name": "f", "parameters": {ARGUMENTS}}}',
    MistralFormat: f'[TOOL_CALLS] [{{"name": "f", "arguments": {ARGUMENTS}, "id": "abc"}}, '
    '{"name": "g", "arguments": {}}]',
    NewMistralFormat: f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}",
}


@pytest.mark.parametrize("kind", WRITTEN)
def test_each_format_is_read(kind):
    answer, before = (
        AnswerFormat(Thinking.MAYBE, kind(), FUNCTIONS),
        "" if kind.whole_answer else "Let me see.",
    )
    assert answer.split(f"<think>\nhm <tool_call>\n</think>\n\n{before}\n{WRITTEN[kind]}") == (
        "hm <tool_call>",
        before,
        [F, G][: 2 - kind.whole_answer],
    )
    cut = WRITTEN[kind][:45]
    assert answer.split(cut) == (None, cut, [])


def test_llamas_further_calls_stay_text_since_its_template_would_refuse_them():
    answer, further = (
        AnswerFormat(Thinking.NEVER, LlamaFormat(), FUNCTIONS),
        '; {"name": "g", "parameters": {}}',
    )
    assert answer.split(WRITTEN[LlamaFormat] + further) == (None, further, [F])


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "unknown", "arguments": {}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "arguments": {"a": 1e999}}',
        '{"name": "f", "arguments": {"a": "\\ud800"}}',
        "{'name': 'f'}",
        "[" * 5000,
    ],
    ids=lambda call: call[:45],
)
def test_a_malformed_call_stays_text_beside_a_good_one(call):
    text = f"<tool_call>{call}</tool_call>"
    parts = AnswerFormat(tools=ToolFormat(), functions=FUNCTIONS).split(
        text + '<tool_call>{"name": "g"}</tool_call>'
    )
    assert parts == (None, text, [G])


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (Thinking.NEVER, "<think>a</think>b", None, "<think>a</think>b"),
        (Thinking.MAYBE, " b <think>a</think>", None, " b <think>a</think>"),
        (Thinking.MAYBE, "<think>unfinished", "unfinished", ""),
        (Thinking.OPEN, "a\n</think>\n\n  b</think>", "a", "  b</think>"),
    ],
)
def test_reasoning(thinking, text, reasoning, content):
    assert AnswerFormat(thinking).split(text) == (reasoning, content, [])


def test_what_a_stream_has_been_given_is_never_taken_back():
    rng = random.Random(0)
    pieces = ["<think>", "</think>", "<", "</t", " ", "\n", "a", "{", "[", "<tool_call>", "[TOOL_CALLS]"]
    for _ in range(400):
        kind = rng.choice([*WRITTEN])
        answer = AnswerFormat(rng.choice([*Thinking]), rng.choice([None, kind(), kind()]), FUNCTIONS)
        text = "".join(rng.choices([*pieces, WRITTEN[kind]], k=rng.randrange(7)))
        steps = [answer.split(text[:end], finished=False) for end in range(len(text) + 1)] + [
            answer.split(text)
        ]
        for earlier, later in pairwise(steps):
            assert later.content.startswith(earlier.content), text
            assert (later.reasoning or "").startswith(earlier.reasoning or ""), text


def test_templates_get_the_calls_as_they_need_them():
    call = {
        "id": "call_from_openai",
        "function": {"arguments": {"a": "é"}, "name": "f", "parsed_arguments": None},
    }
    message = {"role": "assistant", "content": "Well.", "tool_calls": [call]}
    assert ToolFormat().for_template(message, "m.tool_calls") == message
    written = 'Well.\n<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
    assert ToolFormat().for_template(message, "m.content")["content"] == written
    own_id = MistralFormat().for_template(message, "")["tool_calls"][0]["id"]
    assert len(own_id) == 9 and own_id.isalnum()
    assert MistralFormat().for_template({"tool_call_id": call["id"]}, "") == {"tool_call_id": own_id}
