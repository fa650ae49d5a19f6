"""`specfast chat`, in this process."""

import io
import json
import sys
from unittest.mock import patch

import pytest

from specfast.cli.chat import _typed_lines
from specfast.cli.terminal import Printer
from specfast.engine.core import EngineCore
from specfast.engine.factory import RequestFactory
from tests import tiny

EACH_SOURCE = pytest.mark.parametrize("chat", ["terminal", "utf-8-sig", "utf-16"], indirect=True)


@pytest.fixture
def keyboard():
    from prompt_toolkit.application import create_app_session
    from prompt_toolkit.input import create_pipe_input
    from prompt_toolkit.output import DummyOutput

    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        yield keys


@pytest.fixture
def chat(request, keyboard, monkeypatch, specfast_command, target):
    """Types or pipes the lines, and returns the conversations that the engine got and stderr."""

    source = getattr(request, "param", "terminal")

    def run(*lines, flags=(), model=target, status=0):
        left, asked, stream = list(lines), [], EngineCore.stream

        def typed(_):
            if not left:
                raise EOFError
            return left.pop(0)

        if source == "terminal":
            monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
            monkeypatch.setattr("prompt_toolkit.PromptSession.prompt", typed)
        else:
            piped = "\r\n".join(lines).encode(source)
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        monkeypatch.setattr(
            EngineCore, "stream", lambda e, prompt, **more: asked.append(prompt) or stream(e, prompt, **more)
        )
        return asked, specfast_command("chat", model, "--max-new-tokens=9", *flags, status=status).err

    return run


@EACH_SOURCE
def test_turns_a_system_prompt_and_reset(chat, engine):
    (first, second, third), err = chat(
        "hello there", "", "/what", "more", "/reset", "anew", flags=["--system=be brief"]
    )
    assert first == [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello there"}]
    answer = {"role": "assistant", "content": engine.generate(first, max_new_tokens=9).text}
    assert second == [*first, answer, {"role": "user", "content": "more"}]
    assert third == [first[0], {"role": "user", "content": "anew"}]
    assert err.count("tokens/s") == 3 and "prompt tokens cached" in err


@EACH_SOURCE
def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(chat, monkeypatch):
    shown = []

    def show(_, chunk):
        shown.append(chunk.text)
        if len(shown) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Printer, "show", show)
    (first, second), err = chat("one", "two", flags=["--speculate=0"])
    assert second[:2] == [*first, {"role": "assistant", "content": "".join(shown[:2])}]
    assert err.count("stopped") == err.count("tokens/s") == 1


def said(messages):
    return [message["content"] for message in messages if message["role"] != "assistant"]


def test_a_line_that_is_too_long_is_left_out_and_costs_no_turn(chat):
    (_, last), err = chat("one", "x" * 400, "three", "/exit", "unread")
    assert "shorten it" in err and "forgetting" not in err
    assert said(last) == ["one", "three"]


def test_the_oldest_turns_go_when_the_context_is_full(chat):
    lines = [f"message {number:02}" for number in range(12)]
    asked, err = chat(*lines, flags=["--system=be brief", "--max-context=300"])
    assert err.count("tokens/s") == 12 and "error" not in err and "filled" not in err
    drops = 0
    for turn, messages in enumerate(asked):
        system, *kept = said(messages)
        assert system == "be brief" and kept == lines[turn + 1 - len(kept) : turn + 1]
        assert len(kept) > 1 or turn == 0
        drops += turn > 0 and len(messages) <= len(asked[turn - 1])
    assert 0 < drops <= 4 and err.count("the context is full: forgetting the oldest") == drops


def test_retry_makes_room_for_an_answer_that_filled_the_context(chat):
    (_, cut, again), err = chat("one", "/set max_new_tokens None", "/set ignore_eos true", "two", "/retry")
    assert (said(cut), said(again)) == (["one", "two"], ["two"])
    assert err.count("has filled the context") == 2 and err.count("/retry makes more room") == 1


def test_retry_replaces_the_last_answer(chat, engine):
    asked, err = chat("/retry", "one", "/retry", "/set max-new-tokens=2", "/retry", "two")
    assert asked[0] == asked[1] == asked[2]
    shorter = {"role": "assistant", "content": engine.generate(asked[0], max_new_tokens=2).text}
    assert asked[3] == [*asked[0], shorter, {"role": "user", "content": "two"}]
    assert "no message to answer again" in err and err.count("the answer is the same") == 1


def test_retry_after_an_error_sends_the_message_that_met_it(chat):
    asked, err = chat("one", f"/set system {'x' * 400}", "two", "/set system 42", "/retry")
    assert "shorten it" in err and said(asked[-1]) == ["42", "one", "two"]


def test_a_setting_is_checked_at_once_and_a_wrong_one_changes_nothing(chat):
    _, err = chat(
        *("/set temperature 0.5", "/set seed 3", "/set speculate tree:4"),
        *("/set temperature warm", "/set repeat_penalty 1.1", "/set top_k", "/set", "one"),
    )
    assert "temperature must be a number" in err and "calls it repetition_penalty" in err
    assert "takes a name and a value" in err and "\ntemperature 0.5\n" in err and err.endswith("seed 3\n")


@EACH_SOURCE
def test_no_command_reaches_the_model(chat):
    commands = "/", "/what now", "/set parameter temperature 0.8", "/reset it", "/exit now", "/Help", "/bye!"
    texts = "/etc/hosts is what?", "// a comment", "/* another */", " /no_think hello"
    asked, err = chat("/help", "/?", *commands, *texts)
    assert said(asked[-1]) == [text.strip() for text in texts]
    assert err.count("error: ") == len(commands) and err.count("lists the settings") == 2


def test_a_model_without_a_template(chat, target, tmp_path):
    (tiny.variant(target, tmp_path / "base") / "chat_template.jinja").unlink()
    assert "no chat template" in chat("one", model=tmp_path / "base", status=1)[1]


def test_a_pasted_block_is_one_message(keyboard):
    keyboard.send_text("dropped\x03see \x1b[200~def f():\r\n\r\n    pass\x1b[201~\rnext\r\x04")
    assert list(_typed_lines()) == ["see def f():\n\n    pass", "next"]


@pytest.mark.parametrize(
    ("do_sample", "flags", "used"), [(True, ["--top-k=7"], (0.6, 7)), (False, [], (0, 0))]
)
def test_sampling_is_the_checkpoints_unless_a_flag_says_otherwise(
    specfast_command, monkeypatch, caplog, target, tmp_path, do_sample, flags, used
):
    model = tiny.variant(target, tmp_path / "model")
    (model / "generation_config.json").write_text(
        json.dumps({"do_sample": do_sample, "temperature": 0.6, "top_k": 20})
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\nb")))
    with patch.object(RequestFactory, "make", autospec=True, side_effect=RequestFactory.make) as make:
        specfast_command("chat", model, "--max-new-tokens=2", *flags, status=0)
    assert [(call.args[2].temperature, call.args[2].top_k) for call in make.call_args_list] == [used] * 2
    assert caplog.text.count("temperature 0.6, top_k 20") == int(do_sample)
