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
_MAX_DEPTH = 128
_TYPE_NAMES = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    NoneType: "null",
    list: "array",
    dict: "object",
}


@dataclass(frozen=True)
class Types:
    """What a parameter may be. An integer counts as a "number"."""

    names: frozenset[str]  # It is empty if any type will do.
    strings: frozenset[str] | None  # The strings that it may be, or None for any.

    @classmethod
    def declared_by(cls, schema: Schema) -> "Types":
        """Returns what a schema's own `const`, `enum` or `type` allows."""
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            names = frozenset(_TYPE_NAMES.get(type(value), "string") for value in values)
            return cls(names, frozenset(value for value in values if isinstance(value, str)))
        declared = schema.get("type")
        if not isinstance(declared, str | list):
            return ANY_TYPE
        listed = [declared] if isinstance(declared, str) else declared
        names = frozenset("number" if name == "integer" else str(name) for name in listed)
        return cls(names, None if "string" in names else frozenset())

    @classmethod
    def union(cls, options: Sequence["Types"]) -> "Types":
        if not all(option.names for option in options):
            return ANY_TYPE
        names = frozenset(name for option in options for name in option.names)
        if any(option.strings is None for option in options):
            return cls(names, None)
        return cls(names, frozenset(text for option in options for text in option.strings or ()))

    def intersection(self, other: "Types") -> "Types":
        if not self.names or not other.names:
            return self if self.names else other
        names = self.names & other.names
        if self.strings is None:
            return Types(names, other.strings)
        return Types(names, self.strings if other.strings is None else self.strings & other.strings)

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
_NULL = Types(frozenset({"null"}), frozenset())


class RootSchema:
    """Follows the $refs of one schema, and finds the types of its parts. The schema may be malformed."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._types: dict[int, tuple[Schema, Types]] = {}  # Holding a part keeps its id from being reused.

    @cached_property
    def _resolver(self) -> Any:
        """Has indexed the anchors once, since it would otherwise search the schema for each."""
        from referencing import Registry
        from referencing.jsonschema import DRAFT201909

        with suppress(Exception):  # A malformed schema can make the library raise anything.
            resource = DRAFT201909.create_resource(self._schema)
            uri = resource.id() or ""
            return Registry[Any]().with_resource(uri, resource).crawl().resolver(uri)
        return None

    def follow(self, reference: object) -> Any:
        """Returns the part of the schema that a $ref points to, or None."""
        with suppress(Exception):
            return self._resolver.lookup(reference).contents
        return None

    def alternatives(self) -> list[Schema]:
        """Returns the schema and all that it refers to or combines, each once."""
        found: dict[int, Schema] = {}
        waiting: list[Any] = [self._schema]
        while waiting:
            part = waiting.pop()
            if not isinstance(part, Mapping) or id(part) in found:
                continue
            found[id(part)] = part
            if "$ref" in part:
                waiting.append(self.follow(part["$ref"]))
            for keyword in _COMBINATORS:
                waiting += _branches(part, keyword)
        return list(found.values())

    def types(self, part: Any, depth: int = 0) -> Types:
        if not isinstance(part, Mapping) or depth > _MAX_DEPTH:
            return ANY_TYPE
        if id(part) not in self._types:
            self._types[id(part)] = part, ANY_TYPE  # A part that refers to itself finds this.
            self._types[id(part)] = part, self._combined_types(part, depth + 1)
        return self._types[id(part)][1]

    def _combined_types(self, part: Schema, depth: int) -> Types:
        types = Types.declared_by(part)
        if "$ref" in part:
            types = types.intersection(self.types(self.follow(part["$ref"]), depth))
        for branch in _branches(part, "allOf"):
            types = types.intersection(self.types(branch, depth))
        for keyword in ("anyOf", "oneOf"):
            options = [self.types(branch, depth) for branch in _branches(part, keyword)]
            types = types.intersection(Types.union(options))
        return Types.union([types, _NULL]) if part.get("nullable") is True else types


def _branches(schema: Schema, keyword: str) -> list[Any]:
    """Leaves out the schema `false`, which nothing fits."""
    branches = schema.get(keyword)
    return [branch for branch in branches if branch is not False] if isinstance(branches, list) else []


class Function:
    def __init__(self, tool: Mapping[str, Any]) -> None:
        """Unless its schema says otherwise, a call has no other arguments than that lists."""
        self.name: str = tool["function"]["name"]
        self.strict = tool["function"].get("strict") is True
        schema = tool["function"].get("parameters") or {}
        lists_all = "properties" in schema and not schema.keys() & {"$ref", *_COMBINATORS}
        closed = {"additionalProperties": False} if lists_all or not schema else {}
        self.schema: Schema = {"type": "object", **closed, **schema}
        self._root = RootSchema(self.schema)
        self._types: dict[str | None, Types] = {}

    @cached_property
    def _parameters(self) -> dict[str | None, list[Any]]:
        """The schemas of each parameter, in all the root's alternatives. None stands for other names."""
        found: dict[str | None, list[Any]] = {None: []}
        for part in self._root.alternatives():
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
            # An alternative may list a parameter only to describe it.
            options = [self._root.types(schema) for schema in self._parameters[name]]
            self._types[name] = Types.union([option for option in options if option.names])
        return self._types[name]


Functions = Mapping[str, Function]


def functions_of(tools: Sequence[Mapping[str, Any]]) -> Functions:
    return {function.name: function for function in map(Function, tools)}
