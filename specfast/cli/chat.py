"""Reads the messages and the commands of `specfast chat`."""

import json
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from specfast.cli.chat_session import ChatSession
from specfast.cli.flags import parse_speculate
from specfast.cli.terminal import escape_controls, say
from specfast.errors import ModelError, SettingError, SpecfastError
from specfast.text.reader import STDIN, read_lines
from specfast.utils.foreign_names import SETTINGS, check_keywords

if TYPE_CHECKING:
    from specfast.engine.core import EngineCore

_HELP = """\
/retry            answers the last message again
/set              lists the settings
/set NAME VALUE   changes one, as in /set temperature 0.7 or /set system Be brief.
/reset            forgets all but the system prompt
/exit, Ctrl-D     ends the chat
Ctrl-C            stops an answer
To send a message that starts like a command, put a space before it."""
_COMMANDS = "/help", "/?", "/retry", "/set", "/reset", "/exit", "/quit"
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}
_LIKE_A_COMMAND = re.compile(r"/[^\s/*]*(\s|$)")  # A path such as /etc/hosts is none, nor a comment in C.


def chat(engine: "EngineCore", system: str | None, settings: dict[str, Any]) -> None:
    if engine.text_tokenizer is None or not engine.text_tokenizer.chat_template:
        raise ModelError(
            "this model has no chat template: take its instruct version, or use `specfast generate`"
        )
    session = ChatSession(engine, system, {**engine.sampling_defaults(), **settings})
    for line in _typed_lines() if sys.stdin and sys.stdin.isatty() else read_lines(STDIN):
        text = line.strip()
        if text in ("/exit", "/quit"):
            return
        try:
            if text in _COMMANDS or _LIKE_A_COMMAND.match(line):
                _run_command(session, *text.split(maxsplit=1))
            elif text:
                session.send(text)
        except SpecfastError as error:
            say(f"error: {error}")


def _typed_lines() -> Iterator[str]:
    """Yields each message as it is entered. A pasted block is one message, whatever lines it has."""
    from prompt_toolkit import PromptSession

    editor: PromptSession[str] = PromptSession("> ")
    say("/help lists the commands, Ctrl-C stops an answer, and Ctrl-D ends the chat")
    while True:
        try:
            yield editor.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            continue


def _run_command(session: ChatSession, command: str, argument: str = "") -> None:
    if command not in _COMMANDS:
        raise SettingError(
            f"there is no command {command}: /help lists them. To send this line, put a space before it"
        )
    if command in ("/help", "/?"):
        print(_HELP, file=sys.stderr)
    elif command == "/set" and argument:
        _set(session, argument)
    elif argument:
        raise SettingError(f"{command} takes no argument")
    elif command == "/set":
        for name, value in {"system": session.system, **session.settings}.items():
            print(escape_controls(f"{name} {_shown(value)}"), file=sys.stderr)
    elif command == "/retry":
        session.retry()
    else:
        session.reset()
        say("the conversation is forgotten")


def _set(session: ChatSession, argument: str) -> None:
    found = re.fullmatch(r"-*([\w-]+)[\s=]+(.+)", argument, re.DOTALL)
    if not found or found[1] == "parameter":  # That word is part of Ollama's command.
        raise SettingError("/set takes a name and a value, as in /set temperature 0.7")
    name = found[1].replace("-", "_")
    check_keywords([name], ["system", *SETTINGS])
    value = _value(name, found[2])
    if name == "system":
        session.system = value
    else:
        session.change_setting(name, value)
    say(f"{name} is now {_shown(value)}")


def _value(name: str, text: str) -> Any:
    """Reads a value as JSON, or else as text."""
    if name == "speculate":
        return parse_speculate([text], {})[0]
    try:
        value = json.loads(_FROM_PYTHON.get(text, text))
    except (ValueError, RecursionError):
        return text
    return text if name == "system" and not isinstance(value, str | None) else value


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
