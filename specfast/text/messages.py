"""Brings chat messages into the form that chat templates expect, for the library and the server alike."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from specfast.errors import PromptError
from specfast.results import ToolCall

Message = dict[str, Any]

RESULT_ROLES = "tool", "ipython"
REASONING_KEYS = "reasoning_content", "thinking", "reasoning"  # Templates read it under any of these.
_CALL_KEYS = "tool_calls", "function_call"
_BODY_KEYS = {"content", *_CALL_KEYS, *REASONING_KEYS}


def as_data(value: Any) -> Any:
    """Returns a copy that is only data, since a template could call the methods of the caller's objects."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # For a member of an enum, this is its value.
    if isinstance(value, Mapping):
        return {as_data(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: as_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if callable(value):
        raise TypeError("a template takes only data, not a function or a class")
    for method in ("model_dump", "tolist"):  # pydantic's models, and NumPy's arrays and numbers
        if hasattr(value, method):
            return as_data(getattr(value, method)())
    return str(value)


def as_text(value: Any) -> str:
    """Returns a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _part_text(part: object, index: int) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    found = repr(part.get("type")) if isinstance(part, Mapping) else type(part).__name__
    raise PromptError(f"chat message {index}: only text parts with a 'text' are supported, not {found}")


def _content(message: Mapping[str, Any], index: int) -> Any:
    content = message.get("content")
    if content is None or isinstance(content, str | Real):
        return "" if content is None else content
    parts = content if isinstance(content, list | tuple) else None
    # A tool's result may be any JSON value, which some templates write out themselves.
    if message["role"] in RESULT_ROLES and not (
        parts and all(isinstance(part, Mapping) and "type" in part for part in parts)
    ):
        return content
    if parts is None:
        raise PromptError(
            f"chat message {index}: its 'content' is text or a list of text parts,"
            f" not {type(content).__name__}"
        )
    return "\n".join(_part_text(part, index) for part in parts)


def _arguments(given: object) -> Mapping[str, Any]:
    """Returns a call's arguments as the object that templates expect. OpenAI's clients send its JSON text.

    What a model once wrote may be no object, or no JSON at all. That is kept whole, as the only argument.
    """
    value = given
    with suppress(ValueError, RecursionError):
        while isinstance(value, str):  # Some clients encode it twice.
            parsed = json.loads(value.strip() or "null")
            json.dumps(parsed, ensure_ascii=False).encode()  # Half a surrogate pair cannot be tokenized.
            value = parsed
    if value is None:
        return {}
    return value if isinstance(value, Mapping) else {"arguments": given}


def _call(call: object, index: int) -> Message:
    """Returns a call in OpenAI's form. It may also be given as only its function, or as a `ToolCall`."""
    if isinstance(call, ToolCall):
        call = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    if not isinstance(call, Mapping):
        raise PromptError(f"chat message {index}: each of its 'tool_calls' must be a dict or a ToolCall")
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise PromptError(f"chat message {index}: each of its 'tool_calls' needs a function with a 'name'")
    arguments = _arguments(function.get("arguments", function.get("parameters")))
    return {**call, "type": "function", "function": {**function, "arguments": arguments}}


def _calls(message: Mapping[str, Any], index: int) -> list[Message]:
    """OpenAI's first protocol had one `function_call` in place of the list."""
    calls = message.get("tool_calls") or list(filter(None, [message.get("function_call")]))
    if not isinstance(calls, list | tuple):
        raise PromptError(f"chat message {index}: its 'tool_calls' must be a list")
    return [_call(call, index) for call in calls]


def plain_messages(messages: Sequence[Any], template: object = None) -> list[Message]:
    """Returns copies of the messages in which each content is a text, and each call's arguments an object.

    OpenAI's roles "developer" and "function" become "system" and "tool". A template that knows
    "developer" gets it.
    """
    roles = {"function": "tool"}
    if not re.search("['\"]developer['\"]", str(template)):
        roles["developer"] = "system"
    plain = []
    for index, given in enumerate(messages):
        if not (isinstance(given, Mapping) and isinstance(given.get("role"), str) and _BODY_KEYS & {*given}):
            raise PromptError(f"chat message {index} must be a dict with a 'role' and a 'content'")
        # Templates take a message for a call if it has the key, even with an empty list.
        message = {key: value for key, value in given.items() if key not in _CALL_KEYS}
        message["role"] = roles.get(given["role"], given["role"])
        message["content"] = _content(message, index)
        if calls := _calls(given, index):
            message["tool_calls"] = calls
        try:
            plain.append(as_data(message))
        except (TypeError, RecursionError) as error:
            raise PromptError(f"chat message {index}: {error}") from None
    return plain
