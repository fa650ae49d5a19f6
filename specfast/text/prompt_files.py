"""Reads files of prompts: JSONL, JSON, CSV, TSV, or text with a prompt on each line."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from specfast.errors import PromptError
from specfast.settings import Settings
from specfast.text.messages import Message, plain_messages
from specfast.text.reader import display_name, read_text
from specfast.utils.logging import log

Entries = Iterator[tuple[str, Any]]  # Each entry comes with its place in the file.

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*"\s*[,\]]')
_PROMPT_KEYS = "turns", "messages", "prompt"
_SYSTEM_KEYS = "system", "system_prompt"
# An entry with one of these keys would expect another answer than it gets. `choices` is common as plain data.
_SETTINGS = {setting.name for setting in fields(Settings)} - {"choices", "prediction"}
_SETTINGS |= {"max_tokens", "max_completion_tokens", "response_format", "n"}
_ID = re.compile(r"(\w+_)?id")
_TITLE_LINES = 10  # A table's header may follow this many lines of titles.


@dataclass(frozen=True)
class Conversation:
    place: str  # This names the file and the line, for error messages.
    category: str
    history: list[Message]  # These messages come before the first turn.
    turns: list[str]  # Each of the user's turns is answered before the next.
    metadata: dict[str, Any] = field(default_factory=dict)  # The entry's keys that the model does not see.

    def with_system(self, system: str | None) -> "Conversation":
        """Returns it with this system prompt, unless it has one of its own."""
        if not system or any(message["role"] == "system" for message in self.history):
            return self
        return replace(self, history=[{"role": "system", "content": system}, *self.history])

    def prompt(self, answers: list[str], tokenizer: Any) -> list[Message] | str:
        """Returns the prompt of the turn after these answers, as one text if there is no chat template."""
        messages = list(self.history)
        for turn, answer in zip(self.turns, answers, strict=False):
            messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": answer}]
        messages.append({"role": "user", "content": self.turns[len(answers)]})
        if tokenizer is not None and tokenizer.chat_template:
            return messages
        return "\n\n".join(str(message["content"]) for message in messages)


def _json_entries(name: str, text: str) -> Entries:
    """Reads one JSON value, or else one on each line."""

    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise PromptError(
                f"{name}, line {first_line + error.lineno - 1}: not JSON ({error.msg})"
            ) from error
        except (RecursionError, ValueError) as error:
            raise PromptError(f"{name}, line {first_line}: the JSON is too deep or too large") from error

    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    # In JSON lines, the first line is a whole value. In a list or an object that spans lines, it is not.
    if len(lines) > 1 and not lines[0][1].lstrip().startswith("[") and lines[0][1].rstrip()[-1] not in "{[,":
        yield from ((f"{name}, line {number}", parse(line, number)) for number, line in lines)
    elif isinstance(whole := parse(text, 1) if lines else [], list):
        yield from ((f"{name}, entry {number}", entry) for number, entry in enumerate(whole, start=1))
    else:
        yield f"{name}, line {lines[0][0]}", whole


def _header(line: str) -> tuple[str, list[str]] | None:
    """Returns the delimiter and the columns' names, if the line is a header with a column "prompt"."""
    for delimiter in "\t,;":
        cells = line.split(delimiter)
        names = [cell.strip().strip('"').strip().lower() for cell in cells]
        # A sentence that lists the word has spaces both after its commas and between its words.
        sentence = any(cell.startswith(" ") for cell in cells) and any(" " in name for name in names)
        if "prompt" in names and not sentence:
            return delimiter if len(names) > 1 else "\x1f", names  # One column keeps its commas.
    return None


def _table_entries(name: str, text: str, skipped: int, delimiter: str, columns: list[str]) -> Entries:
    """Reads the rows of a table, whose titles and header take `skipped` lines."""
    if columns.count("prompt") > 1:
        raise PromptError(f"{name}, line {skipped}: several columns are named 'prompt'")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    body = io.StringIO("".join(text.split("\n", skipped)[skipped:]))
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in rows:
            place = f"{name}, line {line}"
            line = skipped + rows.line_num + 1
            if any(cell.strip() for cell in row[len(columns) :]):
                raise PromptError(f"{place}: more cells than columns; quote a cell that holds {delimiter!r}")
            if any(cell.strip() for cell in row):
                cells = {column: cell for column, cell in zip(columns, row, strict=False) if cell.strip()}
                yield place, {"prompt": None, **cells, "category": cells.get("category", "").strip()}
    except csv.Error as error:
        raise PromptError(f"{name}, line {line}: not CSV ({error}); double the quotes in a cell") from error


def _entries(path: Path) -> Entries:
    """Tells the file's kind by its name, or else by how it starts."""
    name = display_name(path)
    text = read_text(path)
    suffixes = {each.lower() for each in path.suffixes}
    if suffixes & {".json", ".jsonl", ".ndjson"} or _JSON_START.match(text):
        return _json_entries(name, text)
    lines = text.split("\n")
    table = suffixes & {".csv", ".tsv"}
    start = next((i for i, line in enumerate(lines) if line.strip() and not line.startswith("sep=")), 0)
    for index, line in enumerate(lines[start : start + 1 + _TITLE_LINES], start):
        if (header := _header(line)) and (table or index == start or len(header[1]) > 1):
            if lines[start].startswith("```"):  # The closing fence would pass for a prompt.
                raise PromptError(f"{name}, line {start + 1}: remove the Markdown fences around the table")
            return _table_entries(name, text, index + 1, *header)
    if table and text.strip():
        raise PromptError(f"{name} has no column named 'prompt': add that header, or name the file .txt")
    return ((f"{name}, line {number}", line) for number, line in enumerate(lines, start=1) if line.strip())


def _split_chat(place: str, given: object) -> tuple[list[Message], Any, list[Message]]:
    """Returns the messages before the user's last one, its text, and the recorded answer behind it."""
    if not isinstance(given, list):
        raise PromptError(f"{place}: 'messages' must be a list")
    try:
        messages = plain_messages(given)
    except PromptError as error:
        raise PromptError(f"{place}: {error}") from error
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        raise PromptError(f"{place}: none of the messages is the user's")
    if (role := messages[-1]["role"]) not in ("user", "assistant"):
        raise PromptError(f"{place}: the last message must be the user's or the assistant's, not {role!r}")
    return messages[: users[-1]], messages[users[-1]]["content"], messages[users[-1] + 1 :]


def _as_list(turns: Any) -> list[Any]:
    return turns if isinstance(turns, list) else [turns]


def conversation(place: str, entry: Any) -> Conversation:
    """Reads one entry, which is a text or an object with `turns`, `messages` or a `prompt`."""
    entry = {"prompt": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or not entry.keys() & _PROMPT_KEYS:
        raise PromptError(f"{place}: expected an object with 'turns', 'messages' or 'prompt'")
    entry = {key: value for key, value in entry.items() if value is not None}
    if settings := sorted(entry.keys() & _SETTINGS):
        raise PromptError(
            f"{place}: an entry cannot have the setting {settings[0]!r}: give it as a flag, or rename the key"
        )
    metadata = {key: entry[key] for key in entry if key not in (*_PROMPT_KEYS, *_SYSTEM_KEYS, "category")}

    history: list[Message] = []
    turns = _as_list(entry.get("turns") or entry.get("prompt"))
    if not entry.get("turns") and "messages" in entry:
        history, last, answer = _split_chat(place, entry["messages"])
        turns = [last]
        if answer:
            metadata["messages after the user's last"] = answer
    if not turns or not all(isinstance(turn, str) and turn.strip() for turn in turns):
        raise PromptError(f"{place}: a prompt must be a text that is not empty")
    # Data sets often repeat the chat's first message as `prompt`.
    asked = [message["content"] for message in history] + turns
    repeated = not entry.get("prompt") or all(turn in asked for turn in _as_list(entry["prompt"]))
    if not repeated or (entry.get("turns") and entry.get("messages")):
        raise PromptError(f"{place}: it has several of 'turns', 'messages' and 'prompt': keep one")

    for system in filter(None, map(entry.get, _SYSTEM_KEYS)):
        in_history = [message["content"] for message in history if message["role"] == "system"]
        if not isinstance(system, str) or in_history not in ([], [system]):
            raise PromptError(f"{place}: it must have one system prompt, which is a text")
        if not in_history:
            history = [{"role": "system", "content": system}, *history]

    found = Conversation(place, str(entry.get("category") or "uncategorised"), history, turns, metadata)
    try:
        json.dumps([found.category, history, turns], ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"{place}: it holds half of a surrogate pair") from error
    return found


def read_conversations(path: Path) -> list[Conversation]:
    if not (found := [conversation(place, entry) for place, entry in _entries(path)]):
        raise PromptError(f"{display_name(path)} holds no prompt")
    unseen = dict.fromkeys(key for each in found for key in each.metadata if not _ID.fullmatch(key))
    if unseen:
        log.warning(
            "%s: the model does not see %s", display_name(path), ", ".join(map(ascii, list(unseen)[:10]))
        )
    return found
