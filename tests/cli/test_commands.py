import io
import json
import os
import pty
import re
import signal
import subprocess
import sys
from functools import partial
from importlib.metadata import version

import pytest

from tests import tiny

COMMAND = [sys.executable, "-m", "specfast", "generate"]


@pytest.fixture
def run(monkeypatch, specfast_command, target, draft):
    """Runs the command in this process."""

    def run(*arguments, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return specfast_command("generate", target, "--draft", draft, *arguments, status=status)

    return run


def only(engine, characters):
    """Flags that make the model write these characters, in some order."""
    ids = engine.tokenizer.encode(characters, add_special_tokens=False)
    return [f"--logit-bias={token}=50" for token in ids]


def test_text_on_stdout_and_figures_on_stderr(run, engine):
    out, err = run("hi", "--max-new-tokens", "30", *only(engine, "abcd"))
    assert re.fullmatch("[a-d]{30}\n", out)
    assert re.fullmatch(
        r"30 tokens.* [\d.]+ tokens/s, first token in [\d.]+ s, \d+/\d+ drafted tokens accepted\n", err
    )
    for mode in ("0", "5", "heuristic", "tree:9"):
        assert run("hi", "--max-new-tokens", "30", *only(engine, "abcd"), "--speculate", mode).out == out


def test_json_and_every_sampling_flag(run, engine):
    settings = {
        "max_new_tokens": 30, "temperature": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.01, "seed": 4,
        "repetition_penalty": 1.2, "presence_penalty": 0.1, "frequency_penalty": 0.2, "logprobs": 2,
        "speculate": 3, "acceptance": "rejection", "stop": "zz", "stop_token_ids": 9,
    }  # fmt: skip
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    found = json.loads(run("hi", "--json", *flags).out)
    expected = engine.generate([{"role": "user", "content": "hi"}], **settings)
    assert (found["text"], found["token_ids"], found["seed"]) == (expected.text, expected.token_ids, 4)
    assert found["logprobs"][0]["logprob"] == expected.logprobs[0].logprob
    assert found["stats"]["round_lengths"] == expected.stats.round_lengths


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_raw_prompt_from_stdin(run, engine, encoding):
    found = json.loads(run("-", "--raw", "--json", stdin="é\r\n中".encode(encoding)).out)
    assert found["prompt_token_ids"] == engine.tokenizer.encode("é\n中")


def test_control_characters_are_spelt_out(run, engine):
    flags = ["hi", "--temperature=5", "--seed=0", "--max-new-tokens=200", *only(engine, "\x1b\r\x07\x9b\n")]
    flags = [flag.replace("=50", "=500") for flag in flags]
    out = run(*flags).out
    assert all(code in out for code in (r"\x1b", r"\x0d", r"\x07", r"\x9b", "\n"))
    assert out.replace("\n", "").isprintable()
    raw = run(*flags, "--json").out
    assert raw.isascii() and raw[:-1].isprintable() and "\x1b" in json.loads(raw)["text"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "empty"),
        (["-"], "stdin, line 1: not valid Unicode"),
        (["b" * 400], "418 tokens.*320"),
        (["a", "--temperature", "nan"], "temperature"),
        (["a", "--speculate", "tree"], "--speculate"),
        (["a", "--speculate", "64"], "0 to 63"),
        (["a", "--logit-bias", "5"], "ID=BIAS"),
        (["a", "--logprobs", "2"], "--json"),
        (["a", "--quantize", "int3"], "quantize"),
        (["a", "--draft", "/no/such\nfolder"], "neither a folder"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_is_one_line(run, arguments, cause):
    out, err = run(*arguments, stdin=b"a\xff" if arguments == ["-"] else b"", status=1)
    assert not out and re.fullmatch(f"specfast: error: .*{cause}.*\n", err)


def test_help_does_not_import_pytorch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "--speculate" in done.stdout
    assert not re.search(r"\| +(torch|transformers|numpy)$", done.stderr, re.MULTILINE)


@pytest.fixture
def endless(tmp_path, target, engine):
    folder = tiny.variant(target, tmp_path / "long", max_position_embeddings=200_000)
    return [*COMMAND, folder, "hi", "--max-new-tokens=190000", *only(engine, "abcd")]


def test_green_on_a_terminal_and_ctrl_c(endless):
    screen, terminal = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job hands down SIG_IGN
    process = subprocess.Popen(endless, stdout=terminal, stderr=subprocess.PIPE, env=env, preexec_fn=listen)
    try:
        os.close(terminal)
        seen = b""
        while not re.search(rb"\x1b\[32m[a-d]\x1b\[0m", seen):
            seen += os.read(screen, 99)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    finally:
        process.kill()
        os.close(screen)
    assert process.returncode == 130


def test_a_closed_pipe(endless):
    with subprocess.Popen(endless, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert re.fullmatch(b"[a-d]{9}", process.stdout.read(9))
        process.stdout.close()
        assert process.stderr.read().decode().splitlines()[1:] == []  # but the line about the drafter
    assert process.returncode == 1


def test_a_system_prompt(run, engine):
    found = json.loads(run("hi", "--system=be brief", "--json", "--max-new-tokens=1").out)
    assert engine.tokenizer.decode(found["prompt_token_ids"]) == "<s>[system]be brief[user]hi[assistant]"
    assert "--raw" in run("hi", "--system=be brief", "--raw", status=1).err


def test_constraints(run, tmp_path):
    (tmp_path / "schema").write_text(schema := '{"enum": ["é"]}', encoding="utf-16")
    (tmp_path / "grammar").write_text('start: "a"\r\n  | "a"\r\n', encoding="utf-8-sig")
    for given in (schema, tmp_path / "schema"):
        assert run("hi", "--json-schema", given).out == '"é"\n'
    assert run("hi", "--grammar", tmp_path / "grammar").out == run("hi", "--regex=a").out == "a\n"
    assert run("hi", "--choice=yes", "--choice=no").out in ("yes\n", "no\n")
    assert "is not JSON" in run("hi", "--json-schema", tmp_path / "grammar", status=1).err


def test_the_version(specfast_command):
    assert specfast_command("--version", status=0).out == f"specfast {version('specfast')}\n"


@pytest.mark.parametrize("command", ["generate", "chat", "batch", "serve", "bench", "train-head"])
def test_no_help_is_cut_at_80_columns(specfast_command, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    text = specfast_command(command, "--help", status=0).out
    assert "--quantize" in text and "…" not in text and max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(("piped", "prompt"), [(b"a file\r\n", "a file\n\nhi"), (b"\n", "hi"), (None, "hi")])
def test_piped_text_comes_before_the_prompt_and_an_idle_pipe_is_no_hang(
    specfast_command, monkeypatch, target, engine, piped, prompt
):
    monkeypatch.setattr("specfast.cli.commands._PIPE_SECONDS", 0)
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb") as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(os, "getppid", os.getpid)  # So the parent holds the pipe.
        if piped:
            pipe.write(piped)
            pipe.close()
        out, err = specfast_command("generate", target, "hi", "--json", "--max-new-tokens=1", status=0)
    assert engine.tokenizer.decode(json.loads(out)["prompt_token_ids"]) == f"<s>[user]{prompt}[assistant]"
    assert ("nothing has come on stdin" in err) == (piped is None)


def test_an_answer_is_whole_and_raw_text_has_256_tokens(run):
    for flags, tokens in (([], 300), (["--raw"], 256)):
        assert len(json.loads(run("hi", "--json", "--ignore-eos", *flags).out)["token_ids"]) == tokens


def test_a_pipeline_is_waited_for(monkeypatch, specfast_command, target):
    monkeypatch.setattr("specfast.cli.commands._PIPE_SECONDS", 0)
    with subprocess.Popen(
        ["sh", "-c", "read _; echo late"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as slow:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(slow.stdout))
        monkeypatch.setattr(
            "specfast.cli.commands.say", lambda _: slow.stdin.close()
        )  # It says that it waits.
        out, _ = specfast_command("generate", target, "hi", "--raw", "--json", "--max-new-tokens=1", status=0)
    assert len(json.loads(out)["prompt_token_ids"]) == 1 + len("late\n\nhi")


def test_an_invalid_answer_is_shown_whole_before_its_error(run):
    flags = "hi", '--json-schema={"const": 123, "not": {"const": 123}}'
    out, err = run(*flags, status=1)
    assert out == "123\n" and "does not fit its schema" in err
    assert json.loads(run(*flags, "--json", status=1).out)["text"] == "123"


def test_serves_flags_are_the_defaults_of_its_requests(target, specfast_command, monkeypatch):
    run = pytest.importorskip("specfast.server.run")
    served = []
    monkeypatch.setattr(run, "serve", lambda engine, name, socket, defaults, *rest: served.append(defaults))
    flags = "--top-k=5", "--reasoning-budget=9", '--chat-template-kwargs={"enable_thinking": false}'
    specfast_command("serve", target, "--port=0", "--device=cpu", *flags, status=0)
    expected = {"top_k": 5, "reasoning_budget": 9, "chat_template_kwargs": {"enable_thinking": False}}
    assert served == [{**expected, "speculate": "auto", "acceptance": "match"}]
