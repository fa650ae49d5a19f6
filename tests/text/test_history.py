"""Histories as clients send them reach templates that are strict about their form."""

import json
import random
import re

import pytest

from specfast import PromptError
from specfast.text.history import fit_to_template
from specfast.text.prompts import PromptEncoder
from tests import tiny
from tests.text.helpers import ours

CALLS = (
    "{% for c in m.tool_calls or [] %}<{{ c.function.name }} {{ c.function.arguments | tojson }}>{% endfor %}"
)
TURN = "[{{ m.role }}]{{ m.content }}" + CALLS


def template(turn=TURN, refuses="false", start=""):
    refusal = "{% if " + refuses + " %}{{ raise_exception('not like this') }}{% endif %}"
    return start + "{% for m in messages %}" + refusal + turn + "{% endfor %}"


def only_if(condition, turn=TURN):
    return "{% if " + condition + " %}" + turn + "{% endif %}"


# Each has a habit of published templates.
TEMPLATES = {
    "any": template(),
    "one system": template(refuses="m.role == 'system' and not loop.first"),
    "drops late systems": template(only_if("m.role != 'system' or loop.first")),
    "needs a user": template(refuses="'user' not in messages | map(attribute='role')"),
    "two roles in turn": template(
        "[{{ m.role }}]{{ m.content }}", refuses="m.role != ['user', 'assistant'][loop.index0 % 2]"
    ),
    "drops tools": template(only_if("m.role != 'tool'", "[{{ m.role }}]{{ m.content }}")),
    "one call and no text": template(
        "[{{ m.role }}]{{ m.content if 'tool_calls' not in m }}" + CALLS,
        refuses="'tool_calls' in m and m.tool_calls | length != 1",
    ),
    "system in the last turn": template(
        only_if(
            "loop.last and m.role == 'user' and messages[0].role == 'system'", "{{ messages[0].content }}"
        )
        + only_if("m.role != 'system'")
    ),
    "linked results": template(
        refuses="m.role == 'tool' and not (m.tool_call_id and m.name and loop.index0 and"
        " (loop.previtem.tool_calls or loop.previtem.role == 'tool'))"
    ),
    "only text": template(
        "[{{ m.role }}]{{ '' + m.content }}"
        "{% for c in m.tool_calls or [] %}{{ '<' + c.function.arguments + '>' }}{% endfor %}"
    ),
    "no empty answer": template(refuses="m.role == 'assistant' and not m.content and not m.tool_calls"),
}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*arguments, text=None):
    calls = [{"function": {"name": "f", "arguments": each}} for each in arguments]
    return said("assistant", text, tool_calls=calls)


SYSTEM = said("system", "S")
USER = said("user", "U")
ANSWER = said("assistant", "A")
RESULT = said("tool", "R")


@pytest.fixture(scope="module")
def shown():
    tokenizer = tiny.byte_tokenizer()
    encoder = PromptEncoder(ours(tokenizer), 999, 9999)
    return lambda source, chat, **variables: tokenizer.decode(
        encoder.encode(chat, {"chat_template": source, **variables}, room=1)
    )


@pytest.mark.parametrize(
    ("name", "chat", "expected"),
    [
        ("any", [SYSTEM, SYSTEM, ANSWER, USER, USER], "[system]S[system]S[assistant]A[user]U[user]U"),
        ("one system", [SYSTEM, said("developer", "D"), USER, USER], "[system]S\n\nD[user]U[user]U"),
        ("one system", [SYSTEM, USER, ANSWER, SYSTEM], "[system]S[user]U[assistant]A[user]S"),
        ("drops late systems", [USER, SYSTEM, USER], "[user]U[user]S[user]U"),
        ("needs a user", [SYSTEM], "[user]S"),
        ("two roles in turn", [SYSTEM, USER, USER], "[user]S\n\nU\n\nU"),
        ("two roles in turn", [ANSWER, ANSWER, USER], "[user][assistant]A\n\nA[user]U"),
        (
            "drops tools",
            [USER, calling("{}"), RESULT],
            "[user]U[assistant]Tool call: f({})[user]Tool result: R",
        ),
        (
            "one call and no text",
            [USER, calling({"a": 1}, {"a": 2}, text="A"), said("tool", "1"), said("tool", "2")],
            '[user]U[assistant]A[assistant]<f {"a": 1}>[tool]1[assistant]<f {"a": 2}>[tool]2',
        ),
        ("one call and no text", [said("assistant", "A", tool_calls=[])], "[assistant]A"),
        ("system in the last turn", [SYSTEM, USER], "S[user]U"),
        (
            "system in the last turn",
            [SYSTEM, USER, calling(""), RESULT],
            "[user]S\n\nU[assistant]<f {}>[tool]R",
        ),
        ("linked results", [RESULT, calling(""), RESULT], "[user]Tool result: R[assistant]<f {}>[tool]R"),
        (
            "only text",
            [calling({"a": 1}), said("tool", {"b": None})],
            '[assistant]<{"a": 1}>[tool]{"b": null}',
        ),
        ("no empty answer", [USER, said("assistant", ""), USER], "[user]U[assistant] [user]U"),
    ],
)
def test_a_chat_changes_only_as_far_as_its_template_needs(shown, name, chat, expected):
    assert shown(TEMPLATES[name], chat) == expected


def random_chat(rng):
    words = (f"w{number}w" for number in range(99))
    makers = [
        lambda: said(rng.choice(["system", "developer", "user", "user", "assistant", "tool"]), next(words)),
        lambda: said("tool", rng.choice([next(words), {"found": next(words)}])),
        lambda: calling(*({"a": next(words)} for _ in range(rng.randint(1, 3)))),
        lambda: calling(f'{{"a": "{next(words)}', text=next(words)),
    ]
    return [make() for make in rng.choices(makers, [5, 2, 1, 1], k=rng.randint(1, 8))]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_text_and_call_of_any_history_is_shown_once(shown, name):
    rng = random.Random(0)
    for _ in range(60):
        chat = random_chat(rng)
        given = json.dumps(chat)
        text = shown(TEMPLATES[name], chat)
        assert sorted(re.findall(r"w\d+w", text)) == sorted(re.findall(r"w\d+w", given)), chat
        assert json.dumps(chat) == given


def test_a_result_stays_with_the_call_that_its_id_names(shown):
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "fg"]
    results = [said("tool", name.upper(), tool_call_id=name) for name in "gf"]
    text = shown(TEMPLATES["one call and no text"], [said("assistant", None, tool_calls=calls), *results])
    assert text == "[assistant]<f {}>[tool]F[assistant]<g {}>[tool]G"


def test_results_follow_their_calls_in_order_if_all_have_one_id(shown):
    calls = [{"id": "same", "function": {"name": name, "arguments": {}}} for name in "fg"]
    results = [said("tool", text, tool_call_id="same") for text in "FG"]
    text = shown(TEMPLATES["one call and no text"], [said("assistant", None, tool_calls=calls), *results])
    assert text == "[assistant]<f {}>[tool]F[assistant]<g {}>[tool]G"


def test_the_work_of_splitting_parallel_calls_grows_no_faster_than_their_number():
    comparisons = []

    class Id(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    def one_call_a_turn(chat):
        if any(len(message.get("tool_calls", ())) > 1 for message in chat):
            raise PromptError("not like this")
        return str(chat)

    ids = [Id(number) for number in range(200)]
    calls = [{"id": each, "function": {"name": "f", "arguments": {}}} for each in ids]
    results = [said("tool", "R", tool_call_id=each) for each in ids]
    assert len(fit_to_template([said("assistant", "", tool_calls=calls), *results], one_call_a_turn)) == 400
    assert len(comparisons) < 2000


def test_a_late_system_message_leaves_the_prefix_as_it_was(shown):
    chat = [SYSTEM, USER, calling({}), RESULT]
    assert shown(TEMPLATES["one system"], [*chat, SYSTEM]).startswith(shown(TEMPLATES["one system"], chat))


def test_a_call_that_its_format_writes_as_text_is_not_written_again(shown):
    hermes = template("{{ m.content }}", start="{# <tool_call> arguments #}")
    assert shown(hermes, [USER, calling({"a": "once"}), RESULT]).count("once") == 1


def test_a_rewritten_chat_can_be_continued(shown):
    text = shown(TEMPLATES["two roles in turn"] + "end", [SYSTEM, USER, ANSWER], continue_final_message=True)
    assert text == "[user]S\n\nU[assistant]A"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *((empty, {}) for empty in (None, "", " ", "null", "{}")),
        ('{"a": 1}', {"a": 1}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        *((odd, {"arguments": odd}) for odd in ('{"a": ', "[1]", [1], 7, "ls -l", '{"a": "\\ud800"}')),
    ],
)
def test_the_arguments_of_an_earlier_call_are_always_an_object(shown, given, expected):
    assert shown(template(CALLS), [calling(given)]) == f"<f {json.dumps(expected)}>"


def test_the_older_and_shorter_forms_of_a_call(shown):
    function = {"name": "f", "arguments": '{"a": 1}'}
    for call in ({"function_call": function}, {"tool_calls": [function]}):
        chat = [{"role": "assistant", **call}, said("function", "R")]
        assert shown(template(), chat) == '[assistant]<f {"a": 1}>[tool]R'


@pytest.mark.parametrize(
    ("source", "chat", "cause"),
    [
        (template(only_if("m.role == 'user'")), [USER, said("usr", "U")], "leaves out .* role 'usr'$"),
        (template("{{ raise_exception('no ' + m.content) }}"), [USER], "refused these messages: no U$"),
        (template(), [USER, said("assistant", "", tool_calls=[{"id": "a"}])], "message 1: .* 'name'"),
        (template(), [said("assistant", "", tool_calls="f()")], "message 0: .* must be a list"),
        (template(), [said("tool", print)], "message 0: .* not a function"),
    ],
)
def test_what_cannot_be_shown_is_an_error(shown, source, chat, cause):
    with pytest.raises(PromptError, match=cause):
        shown(source, chat)


def test_a_template_that_is_written_to_show_only_a_part_gets_a_warning(shown, caplog):
    assert shown("{{ messages[-1].content }}", [USER, ANSWER, USER]) == "U"
    assert "leaves out a message with the role 'user'" in caplog.text
