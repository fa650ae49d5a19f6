"""`specfast batch`, in this process."""

import fcntl
import json
import shutil
import sys

import pytest

from specfast.cli.batch import Batch
from tests.checkpoint import exports

ENTRIES = ["one", {"turns": ["two", "and then?"]}, "three\u2028é", *map(str, range(20))]


@pytest.fixture
def batch(specfast_command, target, tmp_path):
    def run(*flags, entries=ENTRIES, status=0):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, entries)))
        files = f"--prompts={tmp_path}/in.jsonl", f"--out={tmp_path}/out.jsonl"
        return specfast_command(
            "batch", target, *files, "--max-new-tokens=7", "--seed=1", *flags, status=status
        ).err

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def lines(path):
    return sorted(path.read_text().splitlines())


def test_the_answers_are_the_librarys(batch, out, engine):
    assert "has all 24 answers" in batch("--system=be brief")
    found = {(each["index"], each["turn"]): each for each in map(json.loads, lines(out))}
    chat = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "two"}]
    chat += [{"role": "assistant", "content": found[1, 0]["text"]}, {"role": "user", "content": "and then?"}]
    assert [found[1, turn]["text"] for turn in (0, 1)] == [
        engine.generate(chat[:end], max_new_tokens=7).text for end in (2, 4)
    ]
    assert len(found) == 24 and found[2, 0]["prompt"] == ENTRIES[2]


@pytest.mark.parametrize("lost", [0, 1, 30])
def test_an_interrupted_run_goes_on(batch, out, monkeypatch, lost):
    batch()
    expected, write = lines(out), Batch._write
    out.unlink()

    def interrupted(job, *arguments):
        write(job, *arguments)
        if len(lines(out)) == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Batch, "_write", interrupted)
        batch(status=130)
    out.write_bytes(out.read_bytes()[: -lost or None])
    assert f"has {4 if lost > 1 else 5} of 24" in batch("--speculate=0") and lines(out) == expected
    assert "generating" not in batch() and lines(out) == expected


def test_a_file_that_is_not_this_runs_is_left_as_it_is(batch, out):
    batch(entries=["a", "b"])
    before = out.read_text()
    for flags, entries in ((["--temperature=1"], ["a", "b"]), ([], ["b", "a"]), ([], ["a"])):
        assert "another prompt" in batch(*flags, entries=entries, status=1) and out.read_text() == before
    for text, cause in (
        ("my notes", "not an answer"),
        ('{"format_version": 3}', "has format 3"),
        ("[1]\n", "not an answer"),
    ):
        out.write_text(text)
        assert cause in batch(status=1) and out.read_text() == text


def test_a_prompt_that_fails_is_named_and_the_others_are_answered(batch, out):
    err = batch(entries=["a", "b" * 400, "c"], status=1)
    assert "line 2: the prompt has" in err and "1 of 3 answers are missing" in err and len(lines(out)) == 2
    assert "has all 3" in batch(entries=["a", "b", "c"])


def test_a_second_run_on_the_same_file_is_refused(batch, out):
    with out.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another run is writing" in batch(status=1)


def test_a_model_is_known_by_its_contents(specfast_command, target, draft, tmp_path, out):
    def run(model, *flags, status):
        files = f"--prompts={tmp_path}/in.txt", f"--out={out}"
        return specfast_command("batch", model, *files, "--max-new-tokens=3", *flags, status=status).err

    (tmp_path / "in.txt").write_text("a")
    run(target, status=0)
    moved = shutil.copytree(target, tmp_path / "moved")
    assert "has all 1" in run(moved, status=0)
    assert "another model" in run(moved, f"--adapter={exports.lora(target, tmp_path)[0]}", status=1)
    for name, other in (
        ("model.safetensors", (draft / "model.safetensors").read_bytes()),
        ("chat_template.jinja", b"a"),
    ):
        (moved / name).write_bytes(other)
        assert "another model" in run(moved, status=1)
        shutil.copy(target / name, moved)


def test_answers_that_were_cut_off_are_counted_again_on_resuming(batch):
    for _ in range(2):
        assert "2 of 2 answers were cut off" in batch("--regex=a{9}", entries=["a", "b"])


def test_an_entrys_system_prompt_is_used_and_its_other_keys_are_copied(batch, out, engine, caplog):
    assert "cut off" not in batch(
        "--regex=[a-z]{4}", entries=[{"prompt": "a", "system": "b", "id": 7, "hint": "c"}]
    )
    chat = [{"role": "system", "content": "b"}, {"role": "user", "content": "a"}]
    (line,) = map(json.loads, lines(out))
    assert line["prompt_tokens"] == len(engine.generate(chat, max_new_tokens=1).prompt_token_ids)
    assert line["metadata"] == {"id": 7, "hint": "c"} and "does not see 'hint'" in caplog.text


def test_a_system_without_fcntl_gets_an_error(batch, monkeypatch):
    monkeypatch.setitem(sys.modules, "fcntl", None)
    assert "use WSL" in batch(status=1)


def test_an_invalid_answer_is_kept_with_its_error(batch, out):
    for _ in range(2):
        err = batch('--json-schema={"const": 1, "not": {"const": 1}}', entries=["a"], status=1)
        (line,) = map(json.loads, lines(out))
        assert "1 of 1 answers fail" in err and line["text"] == "1" and "#/not" in line["error"]
