"""Brings chat messages into the form that chat templates expect, for the library and the server alike."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from specfast.errors import PromptError
from specfast.results import ToolCall

Message = dict[str, Any]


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
    if message["role"] in ("tool", "ipython") and not (
        parts and all(isinstance(part, Mapping) and "type" in part for part in parts)
    ):
        return content
    if parts is None:
        raise PromptError(
            f"chat message {index}: its 'content' is text or a list of text parts,"
            f" not {type(content).__name__}"
        )
    return "\n".join(_part_text(part, index) for part in parts)


def _with_parsed_arguments(call: object, index: int) -> Message:
    """OpenAI's clients send a call's arguments as a string, and templates expect an object."""
    if isinstance(call, ToolCall):
        return {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
    if not isinstance(call, Mapping):
        raise PromptError(f"chat message {index}: each of its 'tool_calls' must be a dict or a ToolCall")
    if isinstance(function := call.get("function"), Mapping) and isinstance(function.get("arguments"), str):
        with suppress(ValueError, RecursionError):
            return {**call, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}
    return dict(call)


def plain_messages(messages: Sequence[Any], template: object = None) -> list[Message]:
    """Returns copies of the messages with a text as each one's content.

    OpenAI's role "developer" becomes "system", unless the chat template knows it.
    """
    plain = []
    developer = "developer" if re.search("['\"]developer['\"]", str(template)) else "system"
    for index, message in enumerate(messages):
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and {"content", "tool_calls"} & {*message}
        ):
            raise PromptError(f"chat message {index} must be a dict with a 'role' and a 'content'")
        role = developer if message["role"] == "developer" else message["role"]
        plain.append({**message, "role": role, "content": _content(message, index)})
        if isinstance(calls := message.get("tool_calls"), list | tuple):
            plain[-1]["tool_calls"] = [_with_parsed_arguments(call, index) for call in calls]
    return plain
