"""The format of Qwen3.5 and Qwen3-Coder: XML, whose bare values get their types from the schema."""

from dataclasses import dataclass

from specfast.text.calls import Calls
from specfast.text.cursor import Cursor, Reading, Unreadable, Write
from specfast.text.functions import Function
from specfast.text.lark import Lark
from specfast.text.lenient_json import dumps
from specfast.text.tool_formats.base import Schemas, ToolFormat
from specfast.text.tool_formats.hermes import END, START, HermesFormat, between_tags
from specfast.text.tool_formats.qwen_xml_grammar import call_rule

_FUNCTION = "<function="
_END_FUNCTION = "</function>"
_PARAMETER = "<parameter="
_END_PARAMETER = "</parameter>"
_BEHIND_VALUE = _PARAMETER, _END_FUNCTION, END
_TAGS = _END_PARAMETER, *_BEHIND_VALUE, START, _FUNCTION
_MAX_INDENT = 16


@dataclass(frozen=True)
class XmlFormat(ToolFormat):
    """Nothing in a value is escaped, so it has no `ends`: behind a broken call, all is text."""

    starts: tuple[str, ...] = (START, _FUNCTION)
    markers: tuple[str, ...] = (START, END)

    def read(self, calls: Calls) -> Reading[None]:
        """The tags around the function may be missing, and so may one of the two that end a call."""
        cursor = calls.cursor
        if (yield from cursor.take(START)) and (yield from cursor.peek_behind_space("{")):
            yield from HermesFormat().read_behind_start(calls)  # These models fall back on it at times.
            return
        yield from cursor.expect(_FUNCTION)
        name = yield from _read_name(cursor)
        if not (yield from cursor.peek_behind_space(*_BEHIND_VALUE)):
            raise Unreadable
        calls.enter()
        function = calls.function(name)
        calls.start(function)
        seen: set[str] = set()
        while (tag := (yield from cursor.expect(*_BEHIND_VALUE))) == _PARAMETER:
            yield from _read_parameter(calls, function, seen)
        if tag == _END_FUNCTION:
            yield from cursor.take_behind_space(END)
        if (yield from cursor.peek_behind_space(_PARAMETER, _END_PARAMETER)):
            raise Unreadable
        calls.end()

    def behind_start(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        return between_tags(lark, call_rule(lark, schemas), several)


def _read_name(cursor: Cursor) -> Reading[str]:
    name = yield from cursor.take_run(r"[^<>\n]")
    if not (yield from cursor.take(">")):
        raise Unreadable
    return name.strip("\"' ")


def _read_parameter(calls: Calls, function: Function, seen: set[str]) -> Reading[None]:
    """Streams a value that can only be a string. Any other has its type only once it is whole."""
    key = yield from _read_name(calls.cursor)
    if key in seen:
        raise Unreadable
    seen.add(key)
    calls.key(key)
    types = function.types(key)
    if types.only_string:
        calls.write('"')
        yield from _copy_value(calls.cursor, function, seen, lambda text: calls.write(dumps(text)[1:-1]))
        calls.write('"')
    else:
        pieces: list[str] = []
        yield from _copy_value(calls.cursor, function, seen, pieces.append)
        calls.write(dumps(types.value_of("".join(pieces))))


def _copy_value(cursor: Cursor, function: Function, seen: set[str], write: Write) -> Reading[None]:
    """Writes a value without the line breaks around it, and moves behind its closing tag if it has one.

    A value usually has lines of its own. A tag within one of those lines is then only text.
    """
    has_own_lines = bool((yield from cursor.take("\n")))
    while (yield from cursor.copy_until(("\n", *_TAGS), write)):
        line_break = yield from cursor.take("\n")
        start = cursor.at
        if tag := (yield from cursor.peek(*_TAGS)):
            before = cursor.slice(max(start - _MAX_INDENT, 0), start).rstrip(" \t")
            within_line = has_own_lines and not before.endswith("\n")
            if (yield from _ends_value(cursor, tag, within_line, function, seen)):
                cursor.at = start + len(tag) if tag == _END_PARAMETER else start
                return
            # Unknown text follows what looks like the closing tag, and may be a misspelled parameter.
            if tag == _END_PARAMETER and (
                not has_own_lines or (line_break and (yield from cursor.peek("\n")))
            ):
                raise Unreadable
        cursor.at = start + len(tag)
        write(line_break + tag)
    raise Unreadable


def _ends_value(
    cursor: Cursor, tag: str, within_line: bool, function: Function, seen: set[str]
) -> Reading[bool]:
    """Says whether a tag ends the value or is part of it, and raises Unreadable if it could be either."""
    cursor.at += len(tag)
    if tag == _END_PARAMETER:
        if within_line and not (yield from cursor.peek("\n")):
            return False
        return bool((yield from cursor.peek_behind_space(*_BEHIND_VALUE)))
    if tag == _PARAMETER:
        key = yield from cursor.take_run(r"[^<>\n]")
        is_missing = function.declares(key) and key not in seen
        if is_missing != within_line:  # The next parameter starts, or a line mentions another name.
            return is_missing
    elif within_line:
        return False
    elif tag == _END_FUNCTION:
        yield from cursor.take_behind_space(END)
        if (yield from cursor.only_space_is_left()) and not cursor.cut_off:
            return True
    raise Unreadable
