"""Holds a conversation in the terminal, for `specfast chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from specfast.cli.terminal import Printer, say, summary
from specfast.errors import ModelError, PromptError, SpecfastError
from specfast.text.reader import STDIN, read_lines

if TYPE_CHECKING:
    from specfast.engine.core import EngineCore

_HELP = "/reset forgets the conversation, /exit or Ctrl-D ends it, and Ctrl-C stops an answer"


def chat(engine: "EngineCore", system: str | None, settings: dict[str, Any]) -> None:
    if engine.text_tokenizer is None or not engine.text_tokenizer.chat_template:
        raise ModelError(
            "this model has no chat template: take its instruct version, or use `specfast generate`"
        )
    settings = {**engine.sampling_defaults(), **settings}
    start = [{"role": "system", "content": system}] if system else []
    messages = list(start)
    for line in map(str.strip, _typed_lines() if sys.stdin and sys.stdin.isatty() else read_lines(STDIN)):
        if line in ("/exit", "/quit"):
            return
        if line == "/reset":
            messages = list(start)
            say("the conversation is forgotten")
        elif line.startswith("/") and line[1:].isalpha():
            say(_HELP)
        elif line:
            messages = _turn(engine, messages, line, settings)


def _typed_lines() -> Iterator[str]:
    """Yields each message as it is entered. A pasted block is one message, whatever lines it has."""
    from prompt_toolkit import PromptSession

    session: PromptSession[str] = PromptSession("> ")
    say(_HELP)
    while True:
        try:
            yield session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            continue


def _turn(
    engine: "EngineCore", earlier: list[dict[str, str]], line: str, settings: dict[str, Any]
) -> list[dict[str, str]]:
    """Answers one line, and returns the conversation with as much of the answer as was given."""
    messages = [*earlier, {"role": "user", "content": line}]
    printer = Printer(sys.stdout)
    answer = ""
    try:
        with contextlib.closing(engine.stream(messages, **settings)) as chunks:
            for chunk in chunks:
                answer += chunk.text
                printer.show(chunk)
        assert chunk.result
        note = summary(chunk.result, sampled=settings.get("temperature", 0) > 0)
    except KeyboardInterrupt:
        note = "stopped"
    except SpecfastError as error:
        printer.end_line()
        say(f"error: {error}" + (", or /reset" if isinstance(error, PromptError) and earlier else ""))
        return earlier
    printer.end_line()
    print(note, file=sys.stderr)
    return [*messages, {"role": "assistant", "content": answer}]
