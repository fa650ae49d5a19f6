"""Writes a function's JSON schema as a grammar for Gemma 4's values. This runs in the sandbox."""

import re
from collections.abc import Mapping
from typing import Any

from specfast.text.functions import RootSchema, Schema
from specfast.text.lark import Lark
from specfast.text.lenient_json import BARE_KEY, RAW_QUOTE
from specfast.text.tool_formats.shapes import Shape, fits_nothing, shapes_of, standalone

_SCALARS = frozenset({"number", "boolean", "null"})
_ANY = "any_value"
_ANY_KEY = "/[A-Za-z0-9_$@.-]+/"


class ValueGrammar:
    """The values are JSON's, but with no spaces, with bare keys in sorted order, and with raw strings."""

    def __init__(self, lark: Lark, schema: Schema) -> None:
        self._lark = lark
        self._root = RootSchema(schema)
        self._rules: dict[int, tuple[Any, str]] = {}  # Holding a part keeps its id from being reused.

    def value(self, schema: Any) -> str:
        if id(schema) not in self._rules:
            self._rules[id(schema)] = schema, self._any()  # A part that contains itself finds this.
            self._rules[id(schema)] = schema, self._lark.rule(" | ".join(self._options(schema)))
        return self._rules[id(schema)][1]

    def object(self, schema: Any) -> str:
        return self._lark.rule(" | ".join(map(self._members, shapes_of(schema, self._root))))

    def _any(self) -> str:
        member = f'{_ANY_KEY} ":" {_ANY}'
        options = (
            self._string(),
            self._lark.json({"type": sorted(_SCALARS)}),
            f'"[" ({_ANY} ("," {_ANY})*)? "]"',
            f'"{{" ({member} ("," {member})*)? "}}"',
        )
        return self._lark.recursive_rule(_ANY, " | ".join(options))

    def _string(self) -> str:
        return f"{self._lark.text(RAW_QUOTE)} {self._lark.text_through(RAW_QUOTE)}"

    def _quoted(self, text: str) -> str:
        return self._lark.text(*filter(None, [RAW_QUOTE, text, RAW_QUOTE]))

    def _options(self, schema: Any) -> list[str]:
        types = self._root.types(schema)
        if not types.names:
            return [self._any()]
        if branches := self._branches(schema):
            return [self.value(branch) for branch in branches]
        options = (
            [self._string()] if types.strings is None else list(map(self._quoted, sorted(types.strings)))
        )
        if scalars := types.names & _SCALARS:
            whole = dict(standalone(schema, self._root))
            definitions = whole.pop("$defs")
            options.append(
                self._lark.json({"allOf": [whole, {"type": sorted(scalars)}], "$defs": definitions})
            )
        if "array" in types.names:
            options.append(self._array(schema))
        if "object" in types.names:
            options.append(self.object(schema))
        return options or [self._any()]

    def _branches(self, schema: Schema) -> list[Any]:
        """Returns the schemas that this one only chooses among or refers to."""
        if schema.keys() & {"type", "properties", "items", "enum", "const"}:
            return []
        if "$ref" in schema:
            return [self._root.follow(schema["$ref"])]
        only_part = schema["allOf"] if len(schema.get("allOf", ())) == 1 else []
        branches = schema.get("anyOf") or schema.get("oneOf") or only_part
        return [branch for branch in branches if not fits_nothing(branch)]

    def _array(self, schema: Schema) -> str:
        leading = schema.get("prefixItems", schema.get("items"))
        if isinstance(leading, list) and leading:  # It is a tuple.
            return '"[" ' + ' "," '.join(map(self.value, leading)) + ' "]"'
        items = schema.get("items", True)
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if most == 0 or fits_nothing(items):
            return '"[]"'
        item = self.value(items if isinstance(items, Mapping) else True)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _members(self, shape: Shape) -> str:
        """Goes from the last member to the first, so that each optional one costs one rule."""
        rest = '""'  # The members from here on, each behind a comma.
        first = '""'  # The same without the first comma.
        if not fits_nothing(shape.others):
            other = f'{_ANY_KEY} ":" {self.value(shape.others)}'
            rest = self._lark.rule(f'("," {other})*')
            first = self._lark.rule(f"({other} {rest})?")
        members = shape.members
        for key in sorted(members, key=str.lower, reverse=True):
            name = self._lark.text(key) if re.fullmatch(f"{BARE_KEY}+", key) else self._quoted(key)
            present = f'{name} ":" {self.value(members[key])} {rest}'
            is_optional = key not in shape.required
            first = self._lark.rule(f"{present} | {first}" if is_optional else present)
            rest = self._lark.rule(f'"," {present} | {rest}' if is_optional else f'"," {present}')
        return f'"{{" {first} "}}"'
