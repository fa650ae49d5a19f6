"""The functions that a request offers, and the types that their schemas give to the arguments."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import NoneType
from typing import Any

from specfast.text import lenient_json
from specfast.text.cursor import Unreadable

Schema = Mapping[str, Any]

_COMBINATORS = "allOf", "anyOf", "oneOf"
_TYPE_NAMES = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    NoneType: "null",
    list: "array",
    dict: "object",
}


class References:
    """Follows the $refs of one schema. A malformed schema can make the library raise anything."""

    def __init__(self, root: Schema) -> None:
        self._root = root

    @cached_property
    def _resolver(self) -> Any:
        """Has indexed the anchors once, since it would otherwise search the schema for each."""
        from referencing import Registry
        from referencing.jsonschema import DRAFT201909

        with suppress(Exception):
            resource = DRAFT201909.create_resource(self._root)
            uri = resource.id() or ""
            return Registry[Any]().with_resource(uri, resource).crawl().resolver(uri)
        return None

    def follow(self, reference: object) -> Any:
        """Returns the part of the schema that a $ref points to, or None."""
        with suppress(Exception):
            return self._resolver.lookup(reference).contents
        return None


def _parts(schemas: Sequence[Any], references: References) -> list[Schema]:
    """Returns the schemas and all that they refer to or combine, each once."""
    found: dict[int, Schema] = {}
    waiting = list(schemas)
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, Mapping) or id(schema) in found:
            continue
        found[id(schema)] = schema
        if "$ref" in schema:
            waiting.append(references.follow(schema["$ref"]))
        for keyword in _COMBINATORS:
            if isinstance(schema.get(keyword), list):
                waiting += schema[keyword]
    return list(found.values())


def _names_no_type(schema: Any) -> bool:
    return schema is True or (
        isinstance(schema, Mapping) and not schema.keys() & {"type", "enum", "const", "$ref", *_COMBINATORS}
    )


def _has_open_branch(schema: Schema) -> bool:
    """Says whether one of a union's branches allows any type."""
    branches = schema.get("anyOf", schema.get("oneOf"))
    return "type" not in schema and isinstance(branches, list) and any(map(_names_no_type, branches))


@dataclass(frozen=True)
class Types:
    """What a parameter may be. An integer counts as a "number"."""

    names: frozenset[str]  # It is empty if any type will do.
    strings: frozenset[str] | None  # The strings that it may be, or None for any.

    @classmethod
    def of(cls, schemas: Sequence[Any], references: References) -> "Types":
        names: set[str] = set()
        strings: set[str] = set()
        any_string = False
        for part in _parts(schemas, references):
            if _has_open_branch(part):
                return ANY_TYPE
            values = [part["const"]] if "const" in part else part.get("enum")
            declared = part.get("type")
            if isinstance(values, list):
                names.update(_TYPE_NAMES.get(type(value), "string") for value in values)
                strings.update(value for value in values if isinstance(value, str))
            elif isinstance(declared, str | list):
                listed = [declared] if isinstance(declared, str) else declared
                names.update("number" if name == "integer" else str(name) for name in listed)
                any_string |= "string" in listed
            if part.get("nullable") is True:
                names.add("null")
        return cls(frozenset(names), None if any_string else frozenset(strings))

    @property
    def only_string(self) -> bool:
        return self.names == {"string"}

    def allows(self, value: Any) -> bool:
        return not self.names or _TYPE_NAMES[type(value)] in self.names

    def value_of(self, text: str) -> Any:
        """Returns what a text without quotes stands for. If it may be a string, "12" and "true" are."""
        try:
            value = lenient_json.loads(text)
        except Unreadable:
            return text
        is_scalar = isinstance(value, str | int | float)
        if self.strings is None:
            return text if is_scalar or not self.allows(value) else value
        return text if text in self.strings else value


ANY_TYPE = Types(frozenset(), frozenset())


class Function:
    def __init__(self, tool: Mapping[str, Any]) -> None:
        """Unless its schema says otherwise, a call has no other arguments than that lists."""
        self.name: str = tool["function"]["name"]
        self.strict = tool["function"].get("strict") is True
        schema = tool["function"].get("parameters") or {}
        lists_all = "properties" in schema and not schema.keys() & {"$ref", *_COMBINATORS}
        closed = {"additionalProperties": False} if lists_all or not schema else {}
        self.schema: Schema = {"type": "object", **closed, **schema}
        self._references = References(self.schema)
        self._types: dict[str | None, Types] = {}

    @cached_property
    def _parameters(self) -> dict[str | None, list[Any]]:
        """The schemas of each parameter, in all the root's alternatives. None stands for other names."""
        found: dict[str | None, list[Any]] = {None: []}
        for part in _parts([self.schema], self._references):
            if isinstance(properties := part.get("properties"), Mapping):
                for key, schema in properties.items():
                    found.setdefault(key, []).append(schema)
            if isinstance(patterns := part.get("patternProperties"), Mapping):
                found[None] += patterns.values()
            found[None].append(part.get("additionalProperties"))
        return found

    def declares(self, key: str) -> bool:
        return key in self._parameters

    def types(self, key: str) -> Types:
        name = key if self.declares(key) else None
        if name not in self._types:
            self._types[name] = Types.of(self._parameters[name], self._references)
        return self._types[name]


Functions = Mapping[str, Function]


def functions_of(tools: Sequence[Mapping[str, Any]]) -> Functions:
    return {function.name: function for function in map(Function, tools)}
