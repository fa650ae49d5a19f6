r"""Reads JSON as models write it, and writes it out again as `json.dumps` would, piece by piece.

It accepts the slips that have only one reading: a trailing comma, single quotes, a key without quotes,
Python's True, False and None, a raw line break in a string, and a backslash that escapes nothing, as in \d.
It also reads Gemma 4's strings, which have a token for a quote, and no escapes.
"""

import json
import re
from typing import Any

from specfast.text.cursor import Cursor, Reading, Unreadable, Write, complete

RAW_QUOTE = '<|"|>'
QUOTES = '"', "'", RAW_QUOTE
BARE_KEY = r"[\w$@.-]"  # A key without quotes has these characters.

_MAX_DEPTH = 128
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "\\": "\\", "/": "/"}


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def loads(text: str) -> Any:
    """Returns the one value that the text holds, or raises Unreadable."""
    cursor = Cursor(text, ended=True)
    value = complete(read_value(cursor))
    if not complete(cursor.only_space_is_left()):
        raise Unreadable
    return value


def read_value(cursor: Cursor) -> Reading[Any]:
    pieces: list[str] = []
    yield from copy_value(cursor, pieces.append)
    return json.loads("".join(pieces))


def copy_value(cursor: Cursor, write: Write, depth: int = 0) -> Reading[None]:
    if depth > _MAX_DEPTH:
        raise Unreadable
    yield from cursor.skip_space()
    first = yield from cursor.next_character()
    if (yield from cursor.peek(*QUOTES)):
        write('"')
        yield from _copy_string(cursor, lambda text: write(dumps(text)[1:-1]))
        write('"')
    elif first == "{":
        yield from _copy_object(cursor, write, depth + 1)
    elif first == "[":
        yield from _copy_array(cursor, write, depth + 1)
    else:
        word = yield from cursor.take_run(r"[\w.+-]")
        try:
            write(dumps(json.loads(_PYTHON_WORDS.get(word, word))))
        except ValueError:
            raise Unreadable from None


def next_key(cursor: Cursor, seen: set[str]) -> Reading[str | None]:
    """Moves to an object's next value and returns its key, or moves behind the object and returns None.

    `seen` has the object's keys so far, and gets this one.
    """
    separator = yield from (cursor.expect(",", "}") if seen else cursor.expect("{"))
    if separator == "}" or (yield from cursor.take_behind_space("}")):
        return None
    yield from cursor.skip_space()
    if (yield from cursor.peek(*QUOTES)):
        key = yield from read_string(cursor)
    elif not (key := (yield from cursor.take_run(BARE_KEY))):
        raise Unreadable
    if key in seen:
        raise Unreadable
    seen.add(key)
    yield from cursor.expect(":")
    yield from cursor.skip_space()
    return key


def _copy_object(cursor: Cursor, write: Write, depth: int) -> Reading[None]:
    write("{")
    seen: set[str] = set()
    while (key := (yield from next_key(cursor, seen))) is not None:
        write(f"{', ' if len(seen) > 1 else ''}{dumps(key)}: ")
        yield from copy_value(cursor, write, depth)
    write("}")


def _copy_array(cursor: Cursor, write: Write, depth: int) -> Reading[None]:
    write((yield from cursor.take("[")))
    separator = ""
    while not (yield from cursor.take_behind_space("]")):
        write(separator)
        separator = ", "
        yield from copy_value(cursor, write, depth)
        if (yield from cursor.expect(",", "]")) == "]":
            break
    write("]")


def read_string(cursor: Cursor) -> Reading[str]:
    pieces: list[str] = []
    yield from _copy_string(cursor, pieces.append)
    return "".join(pieces)


def _copy_string(cursor: Cursor, write: Write) -> Reading[None]:
    r"""Writes a string's characters. One like "C:\new\dir" is unreadable, since its \n may be no escape."""
    quote = yield from cursor.take(*QUOTES)
    if quote == RAW_QUOTE:
        yield from cursor.copy_until((quote,), write)
        yield from cursor.expect(quote)
        return
    has_escape = False
    has_bare_backslash = False
    while (stop := (yield from cursor.copy_until((quote, "\\"), write))) == "\\":
        cursor.at += 1
        if escaped := (yield from cursor.take('"', "'")):
            write(escaped)
        elif escaped := (yield from cursor.take("u", *_ESCAPES)):
            write(_ESCAPES.get(escaped) or (yield from _read_code_point(cursor)))
            has_escape = True
        else:
            write("\\")
            has_bare_backslash = True
    if not stop or (has_escape and has_bare_backslash):
        raise Unreadable
    cursor.at += 1


def _read_code_point(cursor: Cursor) -> Reading[str]:
    r"""Reads what follows \u. Half a surrogate pair is no text."""
    units = yield from _read_code_unit(cursor)
    if 0xD8 <= units[0] < 0xDC and (yield from cursor.take("\\u")):
        units += yield from _read_code_unit(cursor)
    try:
        return units.decode("utf-16-be")
    except UnicodeDecodeError:
        raise Unreadable from None


def _read_code_unit(cursor: Cursor) -> Reading[bytes]:
    for _ in range(4):
        if not re.fullmatch("[0-9a-fA-F]", (yield from cursor.next_character())):
            raise Unreadable
        cursor.at += 1
    return bytes.fromhex(cursor.slice(cursor.at - 4, cursor.at))
