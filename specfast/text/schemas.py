"""Splits the work on a JSON schema: the grammar guides as far as it can, and a validator checks the rest.

A schema can make any of this arbitrarily slow, so it runs in the sandbox.
"""

import json
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any
from urllib.parse import quote, unquote

import jsonschema
import regex
from jsonschema import ValidationError
from llguidance import LLMatcher
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT201909

from specfast.errors import SettingError
from specfast.text.tool_formats import Lark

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
# The grammar enforces more formats than these, whose checks need no further package.
_FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
_ESCAPE = re.compile(r"\\(?:u(00[01][0-9a-fA-F]|007[fF])|.)")  # Its group is set for a control character.


def _children(schema: Schema) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _APPLICATORS:
            yield from value if isinstance(value, list) else [value]
        elif keyword in _NAMED_APPLICATORS and isinstance(value, dict):
            yield from value.values()


def _subschemas(root: Schema) -> list[Schema]:
    """Returns each schema that the root can lead to, once. A $ref must point into the root."""
    found: dict[int, Schema] = {}

    def visit(schema: Any, resolver: Any, depth: int) -> None:
        if not isinstance(schema, dict) or id(schema) in found:
            return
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
            visit(target.contents, target.resolver, depth + 1)
        for child in _children(schema):
            if isinstance(child, dict):
                visit(child, resolver.in_subresource(DRAFT201909.create_resource(child)), depth + 1)

    # The draft of 2019 knows both $defs and the older list of items.
    visit(root, Registry[Any]().resolver_with_root(DRAFT201909.create_resource(root)), depth=1)
    return list(found.values())


def _load(text: str) -> tuple[Schema, list[Schema]]:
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
    root, subschemas = _load(text)
    for schema in subschemas:
        if schema.get("not") in ({}, True):  # This is how zod says that no value fits.
            schema["enum"] = []
        for (
            bound
        ) in _BOUNDS:  # llguidance holds a bound as a float, and would cut the digits of such numbers.
            if isinstance(schema.get(bound), int | float) and abs(schema[bound]) > 2**53:
                del schema[bound]
        if isinstance(reference := schema.get("$ref"), str):
            schema["$ref"] = quote(unquote(reference), safe="#/$:~")
    if _compile_error(root):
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
            re.compile("|".join(value))
        elif not isinstance(value, int | float) or (keyword == "multipleOf" and value <= 0):
            raise TypeError("it is no number that fits there")
    except (regex.error, re.error, TypeError) as error:
        raise SettingError(f"the schema's {keyword} {str(value)[:200]!r} cannot be used: {error}") from error


def _multiple_of(validator: Any, divisor: float, value: Any, _: Schema) -> Iterator[ValidationError]:
    """Divides the numbers as they were written. In floating point, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield ValidationError("")


def violation(text: str, answer: str) -> str | None:
    """Says how an answer fails the schema, without quoting it, or returns None if it is valid."""
    try:
        value = json.loads(answer)
    except ValueError:
        return "it is not complete JSON"
    escaped_controls = {chr(int(code, 16)) for code in _ESCAPE.findall(answer) if code}

    def pattern(validator: Any, wanted: str, value: Any, _: Schema) -> Iterator[ValidationError]:
        """Uses the package `regex`, since `re` lacks the \\p{...} of JSON Schema's dialect."""
        if not validator.is_type(value, "string"):
            return
        # Under a pattern, llguidance allows \u only for control characters. A model that begins to write
        # \u00e9 is then led to one of those, which is not what it meant.
        misled = escaped_controls.intersection(value) and not re.search(r"\\[ux]", wanted)
        wanted = re.sub(r"\\u\{(\w{1,8})\}", lambda found: rf"\U{found[1]:0>8}", wanted)
        if misled or not regex.search(wanted, value):
            yield ValidationError("")

    root, subschemas = _load(text)
    lists_items = any(isinstance(schema.get("items"), list) for schema in subschemas)
    draft = jsonschema.Draft201909Validator if lists_items else jsonschema.Draft202012Validator
    keywords = {
        "pattern": pattern,
        "multipleOf": _multiple_of,
        "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
    }
    extended = jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
    validator = extended(root, registry=Registry(), format_checker=_FORMATS)
    if (error := next(validator.iter_errors(value), None)) is None:
        return None
    return "it fails #/" + "/".join(map(str, error.absolute_schema_path))


def first_violation(checks: list[tuple[str, str, str]]) -> str | None:
    """Takes a description, a schema and an answer for each check."""
    for what, schema, answer in checks:
        try:
            found = violation(schema, answer)
        except Exception as error:  # A malformed keyword that the grammar ignores can raise anything.
            return (
                f"{what} cannot be checked, as its schema is malformed or too deep ({type(error).__name__})"
            )
        if found:
            return f"{what} does not fit its schema: {found}"
    return None
