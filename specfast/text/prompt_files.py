"""Reads files of prompts: JSONL, JSON, or text with a prompt on each line."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specfast.errors import PromptError

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    place: str  # This names the file and the line, for error messages.
    category: str
    history: list[Message]  # These messages come before the first turn.
    turns: list[str]  # Each of the user's turns is answered before the next.

    def prompt(self, answers: list[str], tokenizer: Any) -> list[Message] | str:
        """Returns the prompt of the turn after these answers, as one text if there is no chat template."""
        messages = list(self.history)
        for turn, answer in zip(self.turns, answers, strict=False):
            messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": answer}]
        messages.append({"role": "user", "content": self.turns[len(answers)]})
        if tokenizer is not None and tokenizer.chat_template:
            return messages
        return "\n\n".join(message["content"] for message in messages)


def decode(data: bytes, name: str) -> str:
    """Decodes text, dropping a byte-order mark and turning any line ending into \\n."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return io.StringIO(data.decode(encoding), newline=None).read()
    except UnicodeDecodeError as error:
        before = io.StringIO(error.object[: error.start].decode(encoding, "replace"), newline=None).read()
        line = before.count("\n") + 1
        raise PromptError(f"{name}, line {line}: not valid Unicode; save it as UTF-8") from error


def _entries(path: Path) -> Iterator[tuple[str, Any]]:
    text, suffix = decode(path.read_bytes(), str(path)), path.suffix.lower()
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise PromptError(f"{path}, line {number}: it holds a NUL, so it is not text; save it as UTF-8")
    if suffix == ".json" and text.strip():
        try:
            whole = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":  # That one means JSONL under the wrong name.
                raise PromptError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from error
        else:
            for number, entry in enumerate(whole if isinstance(whole, list) else [whole], start=1):
                yield f"{path}, entry {number}", entry
            return
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                yield (
                    f"{path}, line {number}",
                    json.loads(line) if suffix in (".json", ".jsonl", ".ndjson") else line,
                )
            except json.JSONDecodeError as error:
                raise PromptError(f"{path}, line {number}: not JSON ({error.msg})") from error


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def conversation(place: str, entry: Any) -> Conversation:
    """Reads one entry, which is a text or an object with `turns`, `messages` or a `prompt`."""
    entry = {"prompt": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or not entry.keys() & {"turns", "messages", "prompt"}:
        raise PromptError(f"{place}: expected an object with 'turns', 'messages' or 'prompt'")
    history, turns = [], entry.get("turns") or entry.get("prompt")
    if not entry.get("turns") and (messages := entry.get("messages")) is not None:
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise PromptError(
                f"{place}: 'messages' must be a list, each with a 'role' and a text as 'content'"
            )
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not users:
            raise PromptError(f"{place}: none of the messages is the user's")
        history, turns = messages[: users[-1]], messages[users[-1]]["content"]
    turns = turns if isinstance(turns, list) else [turns]
    if not turns or not all(isinstance(turn, str) and turn.strip() for turn in turns):
        raise PromptError(f"{place}: a prompt must be a text that is not empty")
    found = Conversation(place, str(entry.get("category") or "uncategorised"), history, turns)
    try:
        json.dumps([found.category, history, turns], ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"{place}: it holds half of a surrogate pair") from error
    return found


def read_conversations(path: Path) -> list[Conversation]:
    try:
        found = [conversation(place, entry) for place, entry in _entries(Path(os.path.expanduser(path)))]
    except (OSError, RecursionError, ValueError) as error:
        raise PromptError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if not found:
        raise PromptError(f"{path} holds no prompt")
    return found
