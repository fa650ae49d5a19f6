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


@pytest.fixture
def keyboard():
    from prompt_toolkit.application import create_app_session
    from prompt_toolkit.input import create_pipe_input
    from prompt_toolkit.output import DummyOutput

    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        yield keys


@pytest.fixture(params=["terminal", "utf-8-sig", "utf-16"])
def chat(request, keyboard, monkeypatch, specfast_command, target):
    """Types or pipes the lines, and returns the conversations that the engine got and stderr."""

    def run(*lines, flags=(), model=target, status=0):
        left, asked, stream = list(lines), [], EngineCore.stream

        def typed(_):
            if not left:
                raise EOFError
            return left.pop(0)

        if request.param == "terminal":
            monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
            monkeypatch.setattr("prompt_toolkit.PromptSession.prompt", typed)
        else:
            piped = "\r\n".join(lines).encode(request.param)
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        monkeypatch.setattr(
            EngineCore, "stream", lambda e, prompt, **more: asked.append(prompt) or stream(e, prompt, **more)
        )
        return asked, specfast_command("chat", model, "--max-new-tokens=9", *flags, status=status).err

    return run


def test_turns_a_system_prompt_and_reset(chat, engine):
    (first, second, third), err = chat(
        "hello there", "", "/what", "more", "/reset", "anew", flags=["--system=be brief"]
    )
    assert first == [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello there"}]
    answer = {"role": "assistant", "content": engine.generate(first, max_new_tokens=9).text}
    assert second == [*first, answer, {"role": "user", "content": "more"}]
    assert third == [first[0], {"role": "user", "content": "anew"}]
    assert err.count("tokens/s") == 3 and "prompt tokens cached" in err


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


def test_a_line_that_is_too_long_is_left_out(chat):
    (first, _, third), err = chat("one", "x" * 400, "three", "/exit", "unread")
    assert "shorten it, or /reset" in err and [m["content"] for m in third[::2]] == [
        first[0]["content"],
        "three",
    ]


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
