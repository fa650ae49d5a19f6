"""Chats are rendered as transformers renders them."""

from dataclasses import dataclass
from enum import Enum
from pathlib import PurePosixPath

import numpy as np
import pytest
from jinja2.exceptions import SecurityError

from specfast.text.chat_template import render
from tests import agents, tiny

CHAT = [
    {"role": "system", "content": " <b>é</b> ", "name": None},
    {"role": "user", "content": "two\nlines"},
    {"role": "assistant", "content": "so far ", "reasoning_content": "hm"},
]
EACH = "{{% for m in messages %}}{}{{% endfor %}}".format


@pytest.mark.parametrize(
    "variables",
    [{}, {"add_generation_prompt": True}, {"continue_final_message": True}, {"tools": agents.TOOLS}],
    ids=str,
)
@pytest.mark.parametrize(
    "template",
    [
        tiny.TEMPLATE,
        agents.template(),
        EACH("\n  {% if m.content %}\n  {{ m.content | trim }}\n  {% endif %}\n") + "\n",
        EACH("{{ m.content }}|{{ m.role | tojson }}") + "{{ tools | tojson(indent=2) }}{{ documents }}",
        EACH("{{ m.content }}") + "{{ {'é': 1, 'a': 2} | tojson(ensure_ascii=True, sort_keys=True) }}",
        EACH(
            "{% if loop.first %}{% continue %}{% endif %}{% generation %}{{ m.content }}{% endgeneration %}"
        ),
        "{% set n = namespace(count=0) %}"
        + EACH("{% set n.count = n.count + 1 %}{{ n.count }}{{ m.content }}"),
        "{{ strftime_now('%%') }}" + EACH("{{ m.reasoning_content }}{{ m.missing }}{{ m.content }}"),
    ],
    ids=range(8),
)
def test_as_transformers(template, variables):
    expected = tiny.byte_tokenizer().apply_chat_template(
        CHAT, chat_template=template, tokenize=False, **variables
    )
    assert render(template, CHAT, variables) == expected


def test_objects_become_data():
    class Role(str, Enum):
        TOOL = "tool"

    @dataclass
    class Page:
        path: PurePosixPath
        sizes: np.ndarray

    message = {"role": Role.TOOL, "content": Page(PurePosixPath("a/b"), np.arange(2)), "name": None}
    expected = '{"role": "tool", "content": {"path": "a/b", "sizes": [0, 1]}}'
    assert render("{{ messages[0] | tojson }}", [message], {}) == expected
    with pytest.raises(TypeError, match="a function"):
        render("", CHAT, {"tools": [print]})


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__base__ }}", "{{ messages.pop() }}", "{% set n = namespace(__html__=range) %}"],
)
def test_a_template_stays_in_its_sandbox(template):
    with pytest.raises(SecurityError):
        render(template, CHAT, {})


def test_a_message_that_the_template_drops_cannot_be_continued():
    with pytest.raises(ValueError, match="leaves out the last message"):
        render("{{ messages[0].content }}", CHAT, {"continue_final_message": True})
