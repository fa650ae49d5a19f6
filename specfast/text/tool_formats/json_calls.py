"""Reads, enforces and writes the call that many formats share: {"name": ..., "arguments": {...}}."""

from collections.abc import Callable

from specfast.text import lenient_json
from specfast.text.calls import Calls
from specfast.text.cursor import Cursor, Reading, Unreadable, complete, discard
from specfast.text.functions import ANY_TYPE, Function
from specfast.text.lark import Lark
from specfast.text.lenient_json import QUOTES, dumps
from specfast.text.messages import Message, as_text
from specfast.text.tool_formats.base import Schemas

FENCES = "```json", "```"

_ARGUMENT_KEYS = "arguments", "parameters"
_IDLE_KEYS = "id", "type"


def read_calls(
    calls: Calls, followers: tuple[str, ...], tagged: bool = True, key: str = "arguments"
) -> Reading[None]:
    """Reads one object, a list of them, or several in a row, perhaps in a code fence.

    Args:
        followers: The format's tags that may come right behind a call.
        tagged: Whether a tag has announced a call. Without one, other JSON must not pass for a call.
        key: What the format calls the arguments.
    """
    cursor = calls.cursor
    start = cursor.at
    fenced = yield from cursor.take_behind_space(*FENCES)
    listed = yield from cursor.take_behind_space("[")
    if not (yield from cursor.peek_behind_space("{")):
        cursor.at = start  # The bracket may be the start of a tag.
        raise Unreadable
    followers = (*followers, "]", "```", "{")
    while True:
        if tagged:
            calls.enter()
        yield from _read_call(calls, followers, tagged, key)
        yield from end_call(calls, followers)
        if not (yield from cursor.peek_behind_space("{")):
            break
    if listed:
        yield from cursor.take_behind_space("]")
    if fenced:
        yield from cursor.take_behind_space("```")


def end_call(calls: Calls, followers: tuple[str, ...]) -> Reading[None]:
    """Ends the call if nothing behind it could be more of its arguments, as it is behind a stray brace."""
    cursor = calls.cursor
    while (yield from cursor.take_behind_space("}")):
        pass
    separator = yield from cursor.take_behind_space(",", ";")
    if not (yield from _is_followed_by(cursor, followers)):
        may_be_argument = separator == "," or (yield from cursor.peek_behind_space(*QUOTES))
        if may_be_argument or not (yield from cursor.peek("\n")):
            raise Unreadable
    calls.end()


def _is_followed_by(cursor: Cursor, followers: tuple[str, ...]) -> Reading[bool]:
    return bool((yield from cursor.peek_behind_space(*followers))) or (yield from cursor.only_space_is_left())


def _read_call(calls: Calls, followers: tuple[str, ...], tagged: bool, own_key: str) -> Reading[None]:
    """Streams the arguments if they follow the name. In any other order they come at the object's end."""
    cursor = calls.cursor
    function = None
    started = False
    seen: set[str] = set()
    others: dict[str, str] = {}  # The values stay as written, since 3.10 may be meant as a string.
    while (key := (yield from lenient_json.next_key(cursor, seen))) is not None:
        if key == "name":
            function = calls.function((yield from lenient_json.read_value(cursor)))
        elif function and not started and key in _argument_keys(function, own_key):
            yield from read_arguments(calls, function, cursor)
            started = True
        elif tagged or key in (*_ARGUMENT_KEYS, *_IDLE_KEYS):
            others[key] = yield from _read_as_written(cursor)
        else:
            raise Unreadable
        # Models often leave out the last brace.
        if started and (yield from _is_followed_by(cursor, followers)):
            if cursor.cut_off and (yield from cursor.only_space_is_left()):
                raise Unreadable
            break
    if function is None:
        raise Unreadable
    if not started:
        arguments = _pop_arguments(others, function, tagged, own_key)
        complete(read_arguments(calls, function, Cursor(arguments, ended=True)))
    if any(key not in _IDLE_KEYS or _is_parameter(key, others[key], function) for key in others):
        raise Unreadable


def _argument_keys(function: Function, own_key: str) -> list[str]:
    return [key for key in _ARGUMENT_KEYS if key == own_key or not function.declares(key)]


def _read_as_written(cursor: Cursor) -> Reading[str]:
    """Moves over a value, and returns its text."""
    start = cursor.at
    yield from lenient_json.copy_value(cursor, discard)
    return cursor.slice(start, cursor.at)


def _is_parameter(key: str, written: str, function: Function) -> bool:
    """A call may say "type": "function" about itself."""
    return function.declares(key) and (key, written[1:-1]) != ("type", "function")


def _pop_arguments(members: dict[str, str], function: Function, tagged: bool, own_key: str) -> str:
    """Takes the arguments out of a call's members. They have a key of their own, or stand beside the name."""
    for key in _argument_keys(function, own_key):
        if key in members:
            return members.pop(key)
    if not tagged or members.keys() & _ARGUMENT_KEYS:
        raise Unreadable
    keys = [key for key, written in members.items() if _is_parameter(key, written, function)]
    return "{" + ", ".join(f"{dumps(key)}: {members.pop(key)}" for key in keys) + "}"


def read_arguments(calls: Calls, function: Function, cursor: Cursor) -> Reading[None]:
    """Starts a call, and reads its arguments: an object, a string that holds one, or null."""
    if (yield from cursor.peek_behind_space("{")):
        calls.start(function)
        yield from _copy_arguments(calls, function, cursor)
        return
    value = yield from lenient_json.read_value(cursor)
    text = "{}" if value in (None, "") else value
    if not isinstance(text, str) or not isinstance(lenient_json.loads(text), dict):
        raise Unreadable
    yield from read_arguments(calls, function, Cursor(text, ended=True))


def _copy_arguments(calls: Calls, function: Function, cursor: Cursor) -> Reading[None]:
    """Adds or removes a value's quotes where only that gives it a type that its schema allows."""
    seen: set[str] = set()
    while (key := (yield from lenient_json.next_key(cursor, seen))) is not None:
        calls.key(key)
        types = function.types(key) if function.declares(key) else ANY_TYPE
        first = yield from cursor.next_character()
        if (yield from cursor.peek(*QUOTES)) and not types.allows(""):
            text = yield from lenient_json.read_string(cursor)
            value = types.value_of(text)
            calls.write(dumps(value if types.allows(value) else text))
        elif (first.isdigit() or first == "-") and types.allows("") and not types.allows(0):
            number = yield from _read_as_written(cursor)
            calls.write(dumps(number))
        else:
            yield from lenient_json.copy_value(cursor, calls.write)


def call_rule(lark: Lark, schemas: Schemas, key: str = "arguments") -> str:
    """Returns the rule for a call of any of the functions."""
    options = []
    for name, schema in schemas.items():
        head = lark.text(f'{{"name": "{name}", "{key}": ')
        options.append(f'{head} {lark.json(schema)} "}}"')
    return lark.rule(" | ".join(options))


def list_of(call: str, several: bool) -> str:
    """Returns the grammar of a JSON list of calls."""
    calls = f'{call} (", " {call})*' if several else call
    return f'" "? "[" {calls} "]"'


def with_calls_in_content(chat: list[Message], write: Callable[[list[str]], str]) -> list[Message]:
    """Moves the calls into the text, for a template that would leave them out. `write` gets their JSON."""
    rewritten = []
    for message in chat:
        if functions := [call["function"] for call in message.get("tool_calls") or ()]:
            calls = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
            written = write([as_text(call) for call in calls])
            content = "\n".join(filter(None, [str(message["content"]), written]))
            message = {**message, "content": content, "tool_calls": None}
        rewritten.append(message)
    return rewritten
