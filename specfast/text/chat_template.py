"""Renders a chat template in a sandbox, with the dialect of Jinja that transformers has made the standard."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from specfast.text.messages import REASONING_KEYS, as_data


class _Generation(Extension):
    """Takes the tag that marks the assistant's text for training. Here it has no effect."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as a set.)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _Namespace(Namespace):
    """Takes no name like __html__, which Python would call without asking the sandbox."""

    def __init__(self, /, *arguments: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        Namespace.__setitem__(self, name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["namespace"] = _Namespace
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(source)


def _prepared(message: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves null fields out, since templates ask whether a key is there."""
    prepared = {key: as_data(value) for key, value in message.items() if value is not None}
    if given := [prepared[key] for key in REASONING_KEYS if key in prepared]:
        prepared = {"thinking": given[0], **prepared, "reasoning_content": given[0]}
    return prepared


def render(source: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    """With the variable `continue_final_message`, the text ends within the last message."""
    context = {"tools": None, "documents": None, "add_generation_prompt": False, **as_data(variables)}
    context["messages"] = chat = [_prepared(message) for message in messages]
    if not context.pop("continue_final_message", False):
        return _compile(source).render(context)
    if context["add_generation_prompt"]:
        raise ValueError("continue_final_message and add_generation_prompt do not go together")

    # The space behind the sentinel shows whether the template trims a message.
    sentinel = secrets.token_hex(8)
    chat[-1]["content"] += f"{sentinel} "
    text, found, rest = _compile(source).render(context).rpartition(sentinel)
    if not found:
        raise ValueError("it leaves out the last message, so that cannot be continued")
    return text if rest.startswith(" ") else text.rstrip()
