import json
from types import SimpleNamespace

import pytest

from specfast import PromptError
from specfast.text.prompt_files import read_conversations

SYSTEM, USER, ANSWER = ({"role": role, "content": role[0]} for role in ("system", "user", "assistant"))
ENTRIES = [
    {"category": "x", "turns": ["é\u2028🙂", "b"]},
    {"prompt": "c"},
    {"prompt": ["d", "e"]},
    {"turns": None, "messages": [SYSTEM, USER, ANSWER, USER, ANSWER]},
    "f",
]
JSONL = "\n\n".join(json.dumps(entry, ensure_ascii=False) for entry in ENTRIES) + "\n \n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.jsonl", JSONL), ("a.JSON", JSONL), ("a.json", json.dumps(ENTRIES, indent=1))],
    ids=lambda value: value[:7],
)
def test_json_as_people_save_it(tmp_path, encoding, newline, name, text):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    found = read_conversations(tmp_path / name)
    assert [each.turns for each in found] == [["é\u2028🙂", "b"], ["c"], ["d", "e"], ["u"], ["f"]]
    assert (found[0].category, found[3].history) == ("x", [SYSTEM, USER, ANSWER])


def test_text_has_a_prompt_on_each_line(tmp_path):
    (tmp_path / "a").write_bytes("\ufeff{not json\r\n\r\n  two 🙂".encode("utf-16-be"))
    assert [(each.place[-6:], each.turns) for each in read_conversations(tmp_path / "a")] == [
        ("line 1", ["{not json"]),
        ("line 3", ["  two 🙂"]),
    ]


def test_later_turns_see_the_earlier_answers(tmp_path):
    (tmp_path / "a.json").write_text('{"turns": ["u", "u", "never"]}')
    (found,) = read_conversations(tmp_path / "a.json")
    assert found.prompt(["a"], SimpleNamespace(chat_template="any")) == [USER, ANSWER, USER]
    assert found.prompt(["a"], None) == "u\n\na\n\nu"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b"\xff", "not valid Unicode"),
        (b'"\0"', "NUL"),
        (b'"\\ud800"', "surrogate"),
        (b'{"question": "a"}', "'turns', 'messages' or 'prompt'"),
        (b"[1]", "expected an object"),
        (b'{"turns": []}', "not empty"),
        (b'{"turns": ["a", 3]}', "must be a text"),
        (b'{"prompt": " "}', "not empty"),
        (b'{"messages": [{"role": "user"}]}', "'content'"),
        (b'{"messages": []}', "the user's"),
        (b'{"prompt": "a", "max_tokens": 5}', "the setting 'max_tokens'"),
        (b'{"prompt": "a", "tools": []}', "the setting 'tools'"),
        (b'{"prompt": "a", "turns": ["b"]}', "several of"),
        (b'{"prompt": "a", "messages": [{"role": "user", "content": "b"}]}', "several of"),
        (b'{"messages": [{"role": "user", "content": "a"}, {"role": "tool", "content": "b"}]}', "not 'tool'"),
        (b'{"prompt": "a", "system": "b", "system_prompt": "c"}', "one system prompt"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(b'\xef\xbb\xbf"fine"\r\n\r\n' + line)
    with pytest.raises(PromptError, match=f"a.jsonl, line 3: .*{cause}"):
        read_conversations(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("text", "cause"), [("\n", "no prompt"), ('["a",\n"b",\n?]', "line 3"), ('["a", 2]', "entry 2")]
)
def test_a_bad_json_file(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(PromptError, match=cause):
        read_conversations(tmp_path / "a.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", '{"prompt": "a, b"}\n{"prompt": "c\\nd"}'),
        ("a", '[\n"a, b",\n"c\\nd"\n]'),
        ("a.csv", 'id,prompt\n1,"a, b"\n\n2,"c\nd"\n'),
        ("a.csv", 'sep=;\nPrompt ;id\na, b;1\n"c\nd";2\n;\n'),
        ("a.csv", 'prompt\na, b\n"c\nd"'),
        ("a.txt", 'Our prompts\n\nid\tprompt\n1\ta, b\n2\t"c\nd"'),
    ],
)
def test_json_and_tables_are_known_by_their_contents(tmp_path, encoding, name, text):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert [each.turns for each in read_conversations(tmp_path / name)] == [["a, b"], ["c\nd"]]


@pytest.mark.parametrize(
    "line", ["Define input, prompt, and a good answer", "[1] is a footnote", "{a} or {b}?"]
)
def test_prose_is_no_table_and_no_json(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"{line}\nmore")
    assert [each.turns for each in read_conversations(tmp_path / "a.txt")] == [[line], ["more"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,question\n1,a", "no column named 'prompt'"),
        ("id,prompt\n1,a\n2,b, c", "line 3: more cells than columns"),
        ("prompt,prompt\na,b", "several columns"),
        ('id,prompt\n1,"a', "line 2: not CSV"),
        ("```csv\nprompt,id\na,1\n```\n", "line 1: remove the Markdown fences"),
        ("id,prompt\n1,", "line 2: a prompt must be"),
        (None, "cannot read"),
    ],
)
def test_a_bad_table_is_named_once(tmp_path, text, cause):
    if text:
        (tmp_path / "a.csv").write_text(text)
    with pytest.raises(PromptError, match=cause) as caught:
        read_conversations(tmp_path / "a.csv")
    assert str(caught.value).count("a.csv") == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "ID,System,Prompt,Context,Seed\n1,s,u,c,\n"),
        ("a.jsonl", '{"id": "1", "system_prompt": "s", "turns": ["u"], "context": "c", "seed": null}'),
        ("a.jsonl", json.dumps({"id": "1", "prompt": "u", "messages": [SYSTEM, USER], "context": "c"})),
    ],
)
def test_no_key_is_dropped_in_silence(tmp_path, caplog, name, text):
    (tmp_path / name).write_text(text)
    (found,) = read_conversations(tmp_path / name)
    assert (found.history, found.turns, found.metadata) == ([SYSTEM], ["u"], {"id": "1", "context": "c"})
    assert caplog.messages == [f"{tmp_path / name}: the model does not see 'context'"]
