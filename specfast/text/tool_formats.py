"""The ways in which models write tool calls: how to recognise each, to read it, and to enforce it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any

from specfast.text.messages import Message

Call = tuple[str, dict[str, Any]]  # These are a function's name and its arguments.
Functions = Mapping[str, Mapping[str, Any]]  # Each function's name has the JSON schema of its parameters.


class Lark:
    """Collects the rules of a grammar in llguidance's dialect."""

    # Fixed white space cannot run on for ever, and leaves more tokens to be forced.
    JSON_STYLE: Mapping[str, Any] = {
        "whitespace_flexible": False,
        "item_separator": ", ",
        "key_separator": ": ",
        "json_allow_general_unicode_escapes": True,
        "lenient": True,  # It ignores the keywords and formats that it lacks, and reads oneOf as anyOf.
    }

    def __init__(self, token_of: Callable[[str], int | None]) -> None:
        self.rules: list[str] = []
        self._token_of = token_of

    def text(self, *parts: str) -> str:
        """Returns the symbols for these texts. A text that is an added token only matches as that token."""
        tokens = map(self._token_of, parts)
        return " ".join(
            json.dumps(part) if token is None else f"<[{token}]>"
            for part, token in zip(parts, tokens, strict=True)
        )

    def rule(self, body: str, attributes: str = "") -> str:
        self.rules.append(f"rule{len(self.rules)}{attributes}: {body}")
        return f"rule{len(self.rules) - 1}"

    def json(self, schema: Mapping[str, Any]) -> str:
        style = {**self.JSON_STYLE, **schema.get("x-guidance", {})}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": style}))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


class _Reader:
    """Moves through a text, and raises ValueError where that is not as expected."""

    def __init__(self, text: str, at: int) -> None:
        self.text = text
        self.at = at

    def match(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(r"\s*" + pattern, re.DOTALL).match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self.match(pattern):
            return found
        raise ValueError(f"there is no {pattern}")

    def json(self) -> Any:
        value, self.at = _DECODER.raw_decode(self.text, self.expect("").end())
        return value


def _call(value: Any, key: str = "arguments") -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call has no name")
    arguments = value.get(key, value.get("arguments", {}))
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are no object")
    return value["name"], arguments


class ToolFormat:
    """Is the format of Hermes, Qwen2.5, Qwen3 and SmolLM3, and the base of the others."""

    starts: tuple[str, ...] = ("<tool_call>",)  # A call starts with one of these.
    # These stay in the text even as special tokens.
    markers: tuple[str, ...] = ("<tool_call>", "</tool_call>")
    whole_answer = False  # With True, a call can only be at the start.

    def read(self, text: str, at: int, functions: Functions) -> tuple[list[Call], int]:
        """Returns the calls that start at this index and their end, or raises ValueError."""
        calls = self._read(reader := _Reader(text, at), functions)
        if not calls or any(name not in functions for name, _ in calls):
            raise ValueError("it calls no function that was offered")
        json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()  # Half a surrogate pair is no text.
        return calls, reader.at

    def _read(self, reader: _Reader, functions: Functions) -> list[Call]:
        reader.expect("<tool_call>")
        value = reader.json()
        reader.expect("</tool_call>")
        return [_call(value)]

    def grammar(self, lark: Lark, functions: Functions, several: bool) -> str:
        """Returns the expression for one call, or for several."""
        call = lark.rule(" | ".join(self._one(lark, name, schema) for name, schema in functions.items()))
        return self._join(lark, call, several)

    def _object(self, lark: Lark, name: str, schema: Mapping[str, Any], key: str = "arguments") -> str:
        return " ".join([lark.text(f'{{"name": "{name}", "{key}": '), lark.json(schema), lark.text("}")])

    def _one(self, lark: Lark, name: str, schema: Mapping[str, Any]) -> str:
        return self._object(lark, name, schema)

    def _join(self, lark: Lark, call: str, several: bool) -> str:
        newline = lark.text("\n")
        tagged = lark.rule(
            " ".join([lark.text("<tool_call>"), newline, call, newline, lark.text("</tool_call>")])
        )
        return f"{tagged} ({newline} {tagged})*" if several else tagged

    def for_template(self, message: Message, template: str, trust: Callable[[str], str] = str) -> Message:
        """Writes a message's calls into its content, if the template would leave them out.

        `trust` makes a token of a tag.
        """
        if "tool_calls" in template or not message.get("tool_calls"):
            return message
        functions = (
            call["function"] if isinstance(call.get("function"), Mapping) else call
            for call in message["tool_calls"]
        )
        calls = (
            json.dumps(
                {key: function.get(key) for key in ("name", "arguments")}, ensure_ascii=False, default=str
            )
            for function in functions
        )
        start = trust("<tool_call>")
        end = trust("</tool_call>")
        parts = [message["content"], *(f"{start}\n{call}\n{end}" for call in calls)]
        return {**message, "content": "\n".join(filter(None, parts)), "tool_calls": None}


def _options(schema: Any, root: Mapping[str, Any], depth: int = 4) -> Iterator[Mapping[str, Any]]:
    """Yields the alternatives of a parameter's schema, each with one type or one `const`."""
    if not isinstance(schema, Mapping) or not depth:
        yield {}
    elif "$ref" in schema:
        section, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
        definitions = root.get(section)
        referred = definitions.get(name) if isinstance(definitions, Mapping) else None
        yield from _options(referred, root, depth - 1)
    elif isinstance(branches := schema.get("anyOf", schema.get("oneOf")), list):
        for branch in branches:
            yield from _options(branch, root, depth - 1)
    elif isinstance(values := schema.get("enum", [schema["const"]] if "const" in schema else None), list):
        for value in values:
            yield {"const": value, "type": {str: "string", NoneType: "null"}.get(type(value))}
    elif isinstance(schema.get("type"), list):
        for name in schema["type"]:
            yield {**schema, "type": name}
    else:
        yield schema


class XmlFormat(ToolFormat):
    """Is the format of Qwen3.5 and Qwen3-Coder, whose values are text and get their types from the schema."""

    def _read(self, reader: _Reader, functions: Functions) -> list[Call]:
        name = reader.expect(r"<tool_call>\s*<function=([^>\n]+)>")[1]
        arguments = {}
        properties = (schema := functions.get(name, {})).get("properties")
        while found := reader.match(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"):
            parameter = properties.get(found[1]) if isinstance(properties, Mapping) else None
            arguments[found[1]] = self._typed(
                found[2], [option.get("type") for option in _options(parameter, schema)]
            )
        reader.expect(r"</function>\s*</tool_call>")
        return [(name, arguments)]

    def _typed(self, text: str, types: list[Any]) -> Any:
        try:
            value = _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            return text
        return text if "string" in types and not (value is None and "null" in types) else value

    def _one(self, lark: Lark, name: str, schema: Mapping[str, Any]) -> str:
        parts = [lark.text(f"<function={name}>\n")]
        end = lark.text("\n</parameter>\n")
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        for key, parameter in schema.get("properties", {}).items():
            options = list(_options(parameter, schema))
            if parameter is False or not options:  # No value fits.
                continue
            if not (texts := [option.get("const") for option in options if option.get("type") == "string"]):
                value = f"{lark.json({**shared, **({} if parameter is True else parameter)})} {end}"
            elif None in texts:
                value = lark.rule(rf"/(.|\n)*/ {end}", "[lazy]")
            else:
                if any(option.get("type") == "null" for option in options):
                    texts.append("null")
                value = f"({' | '.join(map(json.dumps, texts))}) {end}"
            start = lark.text(f"<parameter={key}>\n")
            required = key in schema.get("required", ())
            parts.append(f"({start} {value})" if required else f"({start} {value})?")
        return " ".join([*parts, lark.text("</function>")])


class LlamaFormat(ToolFormat):
    starts = ("<|python_tag|>", "{")
    markers = ("<|python_tag|>",)
    whole_answer = True

    def _read(self, reader: _Reader, functions: Functions) -> list[Call]:
        reader.match(r"<\|python_tag\|>")
        return [_call(reader.json(), "parameters")]  # Its template refuses a turn of several calls.

    def _one(self, lark: Lark, name: str, schema: Mapping[str, Any]) -> str:
        return self._object(lark, name, schema, "parameters")

    def _join(self, lark: Lark, call: str, several: bool) -> str:
        return call


class MistralFormat(ToolFormat):
    """Is the format of Mistral 7B and Nemo, which is one JSON list."""

    starts = ("[TOOL_CALLS]",)
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def _read(self, reader: _Reader, functions: Functions) -> list[Call]:
        reader.expect(r"\[TOOL_CALLS\]\s*(?=\[)")
        return [_call(value) for value in reader.json()]

    def _join(self, lark: Lark, call: str, several: bool) -> str:
        calls = f'{call} (", " {call})*' if several else call
        return f'{lark.text("[TOOL_CALLS]")} " "? "[" {calls} "]"'

    def for_template(self, message: Message, template: str, trust: Callable[[str], str] = str) -> Message:
        """Gives the calls and their results ids of nine letters and digits, which the template demands."""

        def renamed(entry: Message, key: str) -> Message:
            if key not in entry or re.fullmatch(r"[0-9A-Za-z]{9}", old := str(entry[key])):
                return entry
            return {**entry, key: hashlib.sha256(old.encode(errors="replace")).hexdigest()[:9]}

        calls = [renamed(call, "id") for call in message.get("tool_calls") or ()]
        return renamed(message, "tool_call_id") | ({"tool_calls": calls} if calls else {})


class NewMistralFormat(MistralFormat):
    """Is the format of Mistral Small 3.2 and later, with a marker before each part of a call."""

    def _read(self, reader: _Reader, functions: Functions) -> list[Call]:
        name = reader.expect(r"\[TOOL_CALLS\]([^\[]+)(\[CALL_ID\]\w*)?\[ARGS\]")[1]
        return [_call({"name": name.strip(), "arguments": reader.json()})]

    def _one(self, lark: Lark, name: str, schema: Mapping[str, Any]) -> str:
        own_id = f"({lark.text('[CALL_ID]')} /[0-9A-Za-z]{{9}}/)?"
        return " ".join([lark.text("[TOOL_CALLS]", name), own_id, lark.text("[ARGS]"), lark.json(schema)])

    def _join(self, lark: Lark, call: str, several: bool) -> str:
        return f"{call}+" if several else call


_BY_SIGNS: Sequence[tuple[tuple[str, ...], ToolFormat]] = [
    (("<tool_call>", "<function="), XmlFormat()),
    (("<tool_call>", "arguments"), ToolFormat()),
    (("[TOOL_CALLS]", "[ARGS]"), NewMistralFormat()),
    (("[TOOL_CALLS]",), MistralFormat()),
    (("ipython", '"parameters"'), LlamaFormat()),
]


def tool_format(template: object) -> ToolFormat | None:
    text = str(template)
    if re.search("<arg_key>|<invoke|<tool_calls>", text):  # These have Hermes's tags around other formats.
        return None
    return next((format for signs, format in _BY_SIGNS if all(sign in text for sign in signs)), None)


def functions_of(tools: Sequence[Mapping[str, Any]]) -> Functions:
    """Returns each tool's schema. Unless that says otherwise, a call has no other arguments than it lists."""
    found = {}
    for function in (tool["function"] for tool in tools):
        schema = function.get("parameters") or {}
        closed = not schema or "properties" in schema
        found[function["name"]] = {
            "type": "object",
            **({"additionalProperties": False} if closed else {}),
            **schema,
        }
    return found
