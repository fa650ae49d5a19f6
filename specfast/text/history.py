"""Rewrites a chat that its template would refuse or show only in part.

Templates do not say what they accept. So the chat is rendered on trial, with a number in each text and
each call, and rewritten until all the numbers appear. Each rewrite leaves a message where it is, so
that a chat keeps its cached prefix as it grows.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, takewhile
from typing import Any

from specfast.errors import PromptError
from specfast.text.messages import REASONING_KEYS, RESULT_ROLES, Message, as_text
from specfast.utils.logging import log

Chat = list[Message]
Rewrite = Callable[[Chat], Chat]

_ROLES = "system", "developer", "user", "assistant", *RESULT_ROLES


class _LeftOut(PromptError):
    """The template renders the chat, but not all of it."""


def _is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _is_result(message: Message) -> bool:
    return message["role"] in RESULT_ROLES


def _calls(message: Message) -> list[Message]:
    return message.get("tool_calls") or []


def _paragraphs(values: Iterable[Any]) -> str:
    return "\n\n".join(filter(None, map(as_text, values)))


def _with_function(call: Message, **fields: Any) -> Message:
    return {**call, "function": {**call["function"], **fields}}


def _as_user(message: Message) -> Message:
    text = as_text(message["content"])
    return {"role": "user", "content": f"Tool result: {text}" if _is_result(message) else text}


def _with_results(chat: Chat) -> Iterator[tuple[Message, Chat]]:
    """Yields each message, with the results that follow it if it has calls."""
    start = 0
    while start < len(chat):
        end = start + 1
        while _calls(chat[start]) and end < len(chat) and _is_result(chat[end]):
            end += 1
        yield chat[start], chat[start + 1 : end]
        start = end


def _places_of_calls(calls: list[Message], results: Chat) -> list[int]:
    """Returns the index of each result's call. Where ids are missing or repeated, the order decides."""
    ids = [str(call["id"]) for call in calls]
    by_id = {call_id: place for place, call_id in enumerate(ids)}
    places = []
    for index, result in enumerate(results):
        call_id = str(result.get("tool_call_id"))
        in_order = min(index, len(calls) - 1)
        places.append(in_order if ids[in_order] == call_id else by_id.get(call_id, in_order))
    return places


def _link_results(chat: Chat) -> Chat:
    """Gives each call an id, and each result the id and the name of its call."""
    linked: Chat = []
    for message, results in _with_results(chat):
        if not _calls(message):
            linked.append(message)
            continue
        # Mistral's templates demand nine letters and digits.
        calls = [
            {**call, "id": call.get("id") or f"{len(linked):05}{index:04}"}
            for index, call in enumerate(_calls(message))
        ]
        linked.append({**message, "tool_calls": calls})
        for result, place in zip(results, _places_of_calls(calls, results), strict=True):
            call = calls[place]
            linked.append({**result, "tool_call_id": call["id"], "name": call["function"]["name"]})
    return linked


def _contents_as_text(chat: Chat) -> Chat:
    return [{**message, "content": as_text(message["content"])} for message in chat]


def _join_first_systems(chat: Chat) -> Chat:
    first = [message["content"] for message in takewhile(_is_system, chat)]
    return [{"role": "system", "content": _paragraphs(first)}, *chat[len(first) :]] if first else chat


def _late_systems_as_user(chat: Chat) -> Chat:
    return chat[:1] + [_as_user(message) if _is_system(message) else message for message in chat[1:]]


def _stray_results_as_user(chat: Chat) -> Chat:
    """A client that shortens a history may cut between a call and its result."""
    rewritten = []
    for message, results in _with_results(chat):
        rewritten += [_as_user(message) if _is_result(message) else message, *results]
    return rewritten


def _join_turns(chat: Chat) -> Chat:
    """Joins the texts that one role has written in a row."""
    joined: Chat = []
    for (_, stay_apart), group in groupby(
        chat, lambda message: (message["role"], bool(_calls(message)) or _is_result(message))
    ):
        run = list(group)
        if stay_apart:
            joined += run
        else:
            joined.append({**run[-1], "content": _paragraphs(message["content"] for message in run)})
    return joined


def _text_before_calls(chat: Chat) -> Chat:
    """Gives the text beside an assistant's calls a message of its own."""
    rewritten = []
    for message in chat:
        if _calls(message) and message["content"]:
            rewritten.append({"role": message["role"], "content": message["content"]})
            message = {**message, "content": ""}
        rewritten.append(message)
    return rewritten


def _one_call_a_turn(chat: Chat) -> Chat:
    """Turns parallel calls into a sequence, in which each is followed by its result."""
    rewritten = []
    for message, results in _with_results(_link_results(chat)):
        if not (calls := _calls(message)):
            rewritten.append(message)
            continue
        further = {"role": message["role"], "content": ""}  # Only the first turn has the text.
        turns = [
            [{**(further if place else message), "tool_calls": [call]}] for place, call in enumerate(calls)
        ]
        for result, place in zip(results, _places_of_calls(calls, results), strict=True):
            turns[place].append(result)
        rewritten += chain.from_iterable(turns)
    return rewritten


def _fill_missing_turns(chat: Chat) -> Chat:
    """Adds empty turns, so that the user begins and the roles alternate. Calls and results do not count."""
    filled = []
    expected = "user"
    for message in _join_turns(chat):
        if message["role"] in ("user", "assistant") and not (_calls(message) and expected == "assistant"):
            if message["role"] != expected:
                filled.append({"role": expected, "content": ""})
            expected = "assistant" if message["role"] == "user" or _calls(message) else "user"
        filled.append(message)
    return filled


def _fill_empty_answers(chat: Chat) -> Chat:
    """Some templates refuse an answer that has no text, or no field for its reasoning."""
    filled = []
    for message in chat:
        if message["role"] == "assistant":
            if not message["content"] and not _calls(message):
                message = {**message, "content": " "}
            if not any(message.get(key) for key in REASONING_KEYS):
                message = {**message, "reasoning_content": ""}
        filled.append(message)
    return filled


def _systems_as_user(chat: Chat) -> Chat:
    return _join_turns([_as_user(message) if _is_system(message) else message for message in chat])


def _arguments_as_text(chat: Chat) -> Chat:
    rewritten = []
    for message in chat:
        calls = [
            _with_function(call, arguments=as_text(call["function"]["arguments"])) for call in _calls(message)
        ]
        rewritten.append({**message, "tool_calls": calls} if calls else message)
    return rewritten


def _tools_as_text(chat: Chat) -> Chat:
    """Writes the calls into the assistant's text, and the results into the user's."""
    rewritten = []
    for message in chat:
        if functions := [call["function"] for call in _calls(message)]:
            calls = [f"Tool call: {each['name']}({as_text(each['arguments'])})" for each in functions]
            message = {**message, "content": _paragraphs([message["content"], *calls]), "tool_calls": None}
        rewritten.append(_as_user(message) if _is_result(message) else message)
    return _join_turns(rewritten)


# They are tried and applied in this order. Those that take the chat furthest from its form come last.
_REWRITES: list[Rewrite] = [
    _link_results,
    _contents_as_text,
    _join_first_systems,
    _late_systems_as_user,
    _stray_results_as_user,
    _join_turns,
    _text_before_calls,
    _one_call_a_turn,
    _fill_missing_turns,
    _fill_empty_answers,
    _systems_as_user,
    _arguments_as_text,
    _tools_as_text,
]


def _with_number(value: Any, number: str) -> Any:
    """Returns a value of the same type that contains the number."""
    if isinstance(value, str):
        return value + number
    if isinstance(value, dict):
        texts = {key: item + number for key, item in value.items() if isinstance(item, str)}
        return {**value, **texts, "number": number}
    if isinstance(value, list):
        return [*value, number]
    return int(number)


def _trial(chat: Chat, render: Callable[[Chat], str]) -> PromptError | None:
    """Returns the error if the template refuses the chat, or leaves out a text or a call."""
    prefix = str(10**12 + secrets.randbits(32))  # Digits pass unchanged through a template's filters.
    parts: dict[str, str] = {}  # What each number stands for.

    def number_for(part: str) -> str:
        number = f"{prefix}{len(parts):08}"
        parts[number] = part
        return number

    def numbered_call(call: Message) -> Message:
        """Either place will do, since some templates name a call by its id."""
        number = number_for("a tool call")
        fields = {key: _with_number(call["function"][key], number) for key in ("name", "arguments")}
        return _with_function(call, **fields)

    numbered = [dict(message) for message in chat]
    for message in numbered:
        if str(message["content"]).strip():
            number = number_for(f"a message with the role {message['role']!r}")
            message["content"] = _with_number(message["content"], number)
        if _calls(message):
            message["tool_calls"] = [numbered_call(call) for call in _calls(message)]
    try:
        shown = set(re.findall(prefix + r"\d{8}", render(numbered)))
    except PromptError as error:
        return PromptError(re.sub(prefix + r"\d{8}", "", str(error)))
    lost = [part for number, part in parts.items() if number not in shown]
    return _LeftOut(f"the chat template leaves out {lost[0]}") if lost else None


def _apply(rewrites: Iterable[Rewrite], chat: Chat) -> Chat:
    for rewrite in rewrites:
        chat = rewrite(chat)
    return chat


def fit_to_template(chat: Chat, render: Callable[[Chat], str]) -> Chat:
    """Returns the chat with only those rewrites that `render` needs to show all of it.

    `render` raises a PromptError for a chat that it refuses. So does this, if no rewrite helps.
    """
    error = first_error = _trial(chat, render)
    fitted = chat
    used = []
    for rewrite in _REWRITES:
        if error and (rewritten := rewrite(fitted)) != fitted:
            fitted = rewritten
            used.append(rewrite)
            error = _trial(fitted, render)
    if error:
        # A template may be meant to show only a part, such as the last turns. An unknown role is a mistake.
        if not isinstance(first_error, _LeftOut) or any(message["role"] not in _ROLES for message in chat):
            raise error
        log.warning("%s", first_error)
        return chat

    # The last rewrite was needed, but those before it may not have been.
    for rewrite in reversed(used[:-1]):
        others = [each for each in used if each is not rewrite]
        if not _trial(rewritten := _apply(others, chat), render):
            fitted = rewritten
            used = others
    return fitted
