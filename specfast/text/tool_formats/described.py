"""The format that a checkpoint describes in its `response_template`, for transformers' parser."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from specfast.errors import ModelError, SettingError, one_line
from specfast.text.calls import Calls
from specfast.text.cursor import Cursor, Reading, Unreadable, complete
from specfast.text.lark import Lark
from specfast.text.lenient_json import dumps
from specfast.text.messages import REASONING_KEYS
from specfast.text.tool_formats import json_calls
from specfast.text.tool_formats.base import Schemas, Tags, ToolFormat
from specfast.text.tool_formats.generic import GenericFormat

# This finds the plain characters at the start of a regular expression, behind any optional white space.
_LITERAL_START = re.compile(r"(?:\\s\*|\\n[*?])*((?:(?:\\[^\w]|[^\\.^$*+?{\[()|])(?![*?{]))*)")


@dataclass(frozen=True)
class DescribedFormat(ToolFormat):
    has_grammar: bool = False
    description: str = "{}"  # The `response_template` as JSON, so that the format can be hashed.

    def read(self, calls: Calls) -> Reading[None]:
        """Waits for the answer's end, since the parser would take a call that is cut off for a whole one."""
        from transformers.utils.chat_parsing import parse_response

        text = yield from calls.cursor.take_run(r"[\s\S]")
        calls.hold()
        try:
            message = parse_response(text, json.loads(self.description), prefix="")
            found = message["tool_calls"]
            functions = [
                call.get("function", call) for call in (found if isinstance(found, list) else [found])
            ]
            arguments = [dumps(function.get("arguments")) for function in functions]
        except Exception:  # Its parsers and the template's transforms can raise anything.
            raise Unreadable from None
        if calls.cursor.cut_off or str(message.get("content") or "").strip():
            raise Unreadable
        for function, written in zip(functions, arguments, strict=True):
            offered = calls.function(function.get("name"))
            complete(json_calls.read_arguments(calls, offered, Cursor(written, ended=True)))
            calls.end()

    def behind_start(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        raise SettingError(
            "this model's response_template tells how to read a call, but not how to enforce one"
        )


def _delimiters(field: Mapping[str, Any], side: str) -> tuple[str, ...]:
    """Returns the texts with which a field's "open" or "close" starts."""
    given = field.get(side, [])
    texts = [given] if isinstance(given, str) else list(given)
    if found := _LITERAL_START.match(field.get(f"{side}_pattern", "")):
        texts.append(re.sub(r"\\(.)", r"\1", found[1]))
    return tuple(filter(None, map(str.strip, texts)))


def as_described(known: ToolFormat, description: Any, added_tokens: Collection[str]) -> ToolFormat:
    """Returns the format of a `response_template`. `known` is the one that the chat template suggests.

    If both start a call alike they are one format, and `known` reads it, since it can stream and enforce it.
    """
    if known.headers:  # A description cannot say what such a format knows of its channels.
        return known
    try:
        fields = description["fields"]
        starts = _delimiters(fields.get("tool_calls", {}), "open")
        thinking: Mapping[str, Any] = next((fields[key] for key in REASONING_KEYS if key in fields), {})
        tags = _delimiters(thinking, "open")[:1] + _delimiters(thinking, "close")[:1]
    except (AttributeError, KeyError, TypeError) as error:
        raise ModelError(f"the tokenizer's response_template is malformed: {one_line(error)}") from error
    reasoning = Tags(*tags) if len(tags) == 2 else known.reasoning
    if not starts or (not isinstance(known, GenericFormat) and starts[0].startswith(known.starts)):
        return replace(known, reasoning=reasoning)
    try:  # The first import takes seconds, and must not happen within a round.
        from transformers.utils.chat_parsing import parse_response  # noqa: F401
    except ImportError as error:
        raise ModelError("this model's response_template needs a newer transformers: upgrade it") from error
    spelled = str(fields["tool_calls"]).replace("\\", "")
    markers = tuple(token for token in added_tokens if token in spelled)
    return DescribedFormat(
        reasoning=reasoning, starts=starts, markers=markers, description=json.dumps(description)
    )
