"""Reads a JSON schema, and finds the part of it that a grammar can enforce.

A schema can make any of this arbitrarily slow, so it runs in the sandbox.
"""

import json
from collections import deque
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

import regex
from llguidance import LLMatcher
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT201909

from specfast.errors import SettingError
from specfast.text.lark import Lark

Schema = dict[str, Any]

MAX_DEPTH = 128  # Each subschema and each $ref that is followed is a level.

# These keywords hold a subschema or a list of them.
_APPLICATORS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems"),
    *("contains", "unevaluatedItems", "additionalProperties", "unevaluatedProperties", "propertyNames"),
}
# These hold a subschema for each of some names.
_NAMED_APPLICATORS = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_DEFINITIONS = {"$defs", "definitions"}
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
# llguidance has these keywords, but not for every value. Each is listed with those that it is compiled with.
_PARTLY_SUPPORTED = {
    "pattern": ("format", "minLength", "maxLength"),
    "patternProperties": (),
    **dict.fromkeys(("multipleOf", *_BOUNDS), ("type",)),
}


def _children(schema: Schema) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _APPLICATORS:
            yield from value if isinstance(value, list) else [value]
        elif keyword in _NAMED_APPLICATORS and isinstance(value, dict):
            yield from value.values()


def _subschemas(root: Schema) -> list[Schema]:
    """Returns each schema that the root can lead to, once. A $ref must point into the root."""
    found: dict[int, Schema] = {}
    # The draft of 2019 knows both $defs and the older list of items.
    resolver = Registry[Any]().resolver_with_root(DRAFT201909.create_resource(root))
    waiting: deque[tuple[Any, Any, int]] = deque([(root, resolver, 1)])
    while waiting:  # Breadth first, so that the depth is that of the shortest way.
        schema, resolver, depth = waiting.popleft()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        if depth > MAX_DEPTH:
            raise SettingError(f"the schema is more than {MAX_DEPTH} levels deep, counting each $ref")
        found[id(schema)] = schema
        if isinstance(reference := schema.get("$ref"), str):
            try:
                target = resolver.lookup(reference)
            except Unresolvable as error:
                raise SettingError(
                    f"the schema's $ref {reference[:200]!r} cannot be used: it points to no part of it"
                ) from error
            waiting.append((target.contents, target.resolver, depth + 1))
        for child in _children(schema):
            if isinstance(child, dict):
                waiting.append(
                    (child, resolver.in_subresource(DRAFT201909.create_resource(child)), depth + 1)
                )
    return list(found.values())


def load(text: str) -> tuple[Schema, list[Schema]]:
    """Returns the root and all subschemas. Generators mix the drafts, so each keyword is read by its form."""
    root = json.loads(text)
    subschemas = _subschemas(root)
    for schema in subschemas:
        schema.pop("$schema", None)
        if schema.get("nullable") is True and isinstance(schema.get("type"), str):  # OpenAPI 3.0
            schema["type"] = [schema["type"], "null"]
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):  # draft 4
            if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
                schema[exclusive] = schema.pop(bound)
    return root, subschemas


def _compile_error(schema: Schema) -> str:
    lark = Lark(lambda _: None)
    start = lark.json(schema)
    return LLMatcher.validate_grammar("\n".join([f"start: {start}", *lark.rules]))


def for_grammar(text: str) -> Schema:
    """Returns the schema without what llguidance would refuse. It ignores unknown keywords by itself."""
    root, subschemas = load(text)
    for schema in subschemas:
        if schema.get("not") in ({}, True):  # This is how zod says that no value fits.
            schema["enum"] = []
        # llguidance holds a bound as a float, and would cut the digits of a larger number.
        for bound in _BOUNDS:
            if isinstance(schema.get(bound), int | float) and abs(schema[bound]) > 2**53:
                del schema[bound]
        if isinstance(reference := schema.get("$ref"), str):
            schema["$ref"] = quote(unquote(reference), safe="#/$:~")
    if not _compile_error(root):
        return root
    for schema in subschemas:
        _drop_unsupported(schema)
    if "circular references with sibling keys" in _compile_error(root):
        for schema in subschemas:
            if "$ref" in schema:
                for keyword in schema.keys() - {"$ref", "$id", *_DEFINITIONS}:
                    del schema[keyword]
    return root


def _drop_unsupported(schema: Schema) -> None:
    for keyword, companions in _PARTLY_SUPPORTED.items():
        if keyword not in schema:
            continue
        alone = {name: schema[name] for name in (keyword, *companions) if name in schema}
        if keyword == "patternProperties":
            alone[keyword] = dict.fromkeys(schema[keyword], True)
        if not _compile_error(alone):
            continue
        _check_for_validator(keyword, schema.pop(keyword))
        if keyword == "patternProperties":  # It would now apply to the names that the patterns match.
            schema.pop("additionalProperties", None)


def _check_for_validator(keyword: str, value: Any) -> None:
    """Refuses a value that the validator could not use either."""
    try:
        if keyword == "pattern":
            regex.compile(value)
        elif keyword == "patternProperties":
            regex.compile("|".join(value))
        elif not isinstance(value, int | float) or (keyword == "multipleOf" and value <= 0):
            raise TypeError("it is no number that fits there")
    except (regex.error, TypeError) as error:
        raise SettingError(f"the schema's {keyword} {str(value)[:200]!r} cannot be used: {error}") from error
