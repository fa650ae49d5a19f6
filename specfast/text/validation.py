"""Validates an answer against its whole schema. A schema can make that slow, so it runs in the sandbox."""

import json
import re
from collections.abc import Iterator
from datetime import date
from fractions import Fraction
from functools import partial
from typing import Any

import jsonschema
import regex
from jsonschema import ValidationError
from referencing import Registry

from specfast.text.schemas import Schema, load

Errors = Iterator[ValidationError]

_ESCAPE = re.compile(r"\\(?:u(00[01][0-9a-fA-F]|007[fF])|.)")  # Its group is set for a control character.
# The grammar enforces more formats than these, whose checks need no further package.
_FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])


@_FORMATS.checks("date-time", raises=ValueError)
def _starts_with_a_date(value: object) -> bool:
    return not isinstance(value, str) or bool(date.fromisoformat(value[:10]))


def _matches(pattern: str, text: str) -> bool:
    r"""Uses the package `regex`, since `re`, which jsonschema uses, lacks the \p{...} of this dialect."""
    pattern = re.sub(r"\\u\{(\w{1,8})\}", lambda found: rf"\U{found[1]:0>8}", pattern)
    return regex.search(pattern, text) is not None


def _pattern(escaped_controls: dict[int, str], validator: Any, pattern: str, value: Any, _: Schema) -> Errors:
    r"""Also fails a text with an escaped control character that the pattern does not need.

    Under a pattern, llguidance allows \u only for those. A model that begins to write \u00e9 is led to one.
    """
    if not validator.is_type(value, "string"):
        return
    replaced = value.translate(escaped_controls)
    if not _matches(pattern, value) or (replaced != value and _matches(pattern, replaced)):
        yield ValidationError("")


def _pattern_properties(validator: Any, patterns: Schema, value: Any, _: Schema) -> Errors:
    for name in value if validator.is_type(value, "object") else ():
        for pattern, subschema in patterns.items():
            if _matches(pattern, name):
                yield from validator.descend(value[name], subschema, schema_path=pattern)


def _additional_properties(validator: Any, subschema: Any, value: Any, schema: Schema) -> Errors:
    for name in value if validator.is_type(value, "object") else ():
        matched = any(_matches(pattern, name) for pattern in schema.get("patternProperties", ()))
        if not matched and name not in schema.get("properties", ()):
            yield from validator.descend(value[name], subschema)


def _multiple_of(validator: Any, divisor: float, value: Any, _: Schema) -> Errors:
    """Divides the numbers as they were written. In floating point, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield ValidationError("")


def violation(text: str, answer: str) -> str | None:
    """Says how an answer fails the schema, without quoting it, or returns None if it is valid."""
    try:
        value = json.loads(answer)
    except (ValueError, RecursionError):
        return "it is not complete JSON"
    root, subschemas = load(text)
    lists_items = any(isinstance(schema.get("items"), list) for schema in subschemas)
    draft = jsonschema.Draft201909Validator if lists_items else jsonschema.Draft202012Validator
    escaped_controls = {int(code, 16): "a" for code in _ESCAPE.findall(answer) if code}
    keywords = {
        "pattern": partial(_pattern, escaped_controls),
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
    }
    extended = jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
    try:
        error = next(extended(root, registry=Registry(), format_checker=_FORMATS).iter_errors(value), None)
    except Exception as failure:  # A malformed keyword that the grammar ignores can raise anything.
        return f"the schema is malformed or endless, so nothing does ({type(failure).__name__})"
    return error and "it fails #/" + "/".join(map(str, error.absolute_schema_path))
