"""Writes a function's JSON schema as a grammar for Qwen's XML. This runs in the sandbox."""

import json
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

from specfast.text.functions import RootSchema, Schema
from specfast.text.lark import Lark
from specfast.text.tool_formats.base import Schemas

_END_VALUE = json.dumps("\n</parameter>\n")
# A string's lines cannot start with these tags, since the reader would take them for the call's own.
_TAGGED_LINE = r"((.|\n)*\n)?[ \t]*(<parameter=|<function=|<tool_call>|</function>|</tool_call>)"
# The template shows earlier calls to the model with these spellings.
_PYTHON_WORDS = {"boolean": ["True", "False"], "null": ["None"]}


class _Shape(NamedTuple):
    """One alternative for the object of the arguments."""

    properties: dict[str, Any]
    required: frozenset[str]
    additional: Any  # The schema of any further properties, or None if nothing is said about them.

    def merged(self, other: "_Shape") -> "_Shape":
        both = {
            key: {"allOf": [self.properties[key], other.properties[key]]}
            for key in self.properties.keys() & other.properties.keys()
        }
        additional = other.additional if self.additional is None else self.additional
        return _Shape(self.properties | other.properties | both, self.required | other.required, additional)


def _shapes(schema: Any, root: RootSchema, enclosing: tuple[int, ...] = ()) -> list[_Shape]:
    if not isinstance(schema, Mapping) or id(schema) in enclosing:
        return [_Shape({}, frozenset(), None)]
    enclosing = (*enclosing, id(schema))
    # A list of alternatives for each thing that the object has to meet.
    demands = [_shapes(part, root, enclosing) for part in schema.get("allOf", ())]
    if "$ref" in schema:
        demands.append(_shapes(root.follow(schema["$ref"]), root, enclosing))
    for keyword in ("anyOf", "oneOf"):
        if keyword in schema:
            demands.append([shape for part in schema[keyword] for shape in _shapes(part, root, enclosing)])
    additional = schema.get("additionalProperties")
    if patterns := schema.get("patternProperties"):
        additional = {"anyOf": [*patterns.values(), additional or False]}
    shapes = [_Shape(dict(schema.get("properties", {})), frozenset(schema.get("required", ())), additional)]
    for alternatives in demands:
        shapes = [one.merged(other) for one, other in product(shapes, alternatives)]
    return shapes


def _standalone(schema: Any, root: RootSchema) -> Schema:
    """Returns a part of a schema with its own copy of just those parts that it refers to."""
    names: dict[str, str] = {}  # Each $ref has the name of its copy.
    waiting: list[str] = []

    def copied(value: Any) -> Any:
        if isinstance(value, list):
            return [copied(item) for item in value]
        if not isinstance(value, Mapping):
            return value
        copy = {key: copied(item) for key, item in value.items()}
        if isinstance(reference := value.get("$ref"), str):
            if reference not in names:
                names[reference] = str(len(names))
                waiting.append(reference)
            copy["$ref"] = f"#/$defs/{names[reference]}"
        if isinstance(value.get("$id"), str):  # It would change what the new $refs point to.
            del copy["$id"]
        return copy

    whole = copied(schema) if isinstance(schema, Mapping) else {}
    definitions = {}
    while waiting:
        reference = waiting.pop()
        definitions[names[reference]] = copied(root.follow(reference))
    return {**whole, "$defs": definitions}


def _value(lark: Lark, schema: Any, root: RootSchema) -> str:
    """Returns the grammar of a value with its closing tag."""
    types = root.types(schema)
    if types.strings is None or not types.names:
        return lark.rule(f"{lark.text_without(_TAGGED_LINE)} {_END_VALUE}", "[lazy]")
    words = [word for name in sorted(types.names) for word in _PYTHON_WORDS.get(name, ())]
    options = [json.dumps(text, ensure_ascii=False) for text in (*sorted(types.strings), *words)]
    if not types.only_string:
        options.append(lark.json(_standalone(schema, root)))
    return f"({' | '.join(options)}) {_END_VALUE}"


def _fits_nothing(schema: Any) -> bool:
    return schema is False or (isinstance(schema, Mapping) and schema.get("enum") == [])


def _parameters(lark: Lark, shape: _Shape, root: RootSchema) -> str:
    additional = shape.additional
    if additional is None:
        additional = not shape.properties
    unlisted = dict.fromkeys(sorted(shape.required - shape.properties.keys()), additional or True)
    parts = []
    for key, schema in (shape.properties | unlisted).items():
        if not _fits_nothing(schema):
            start = json.dumps(f"<parameter={key}>\n", ensure_ascii=False)
            parameter = f"({start} {_value(lark, schema, root)})"
            parts.append(parameter if key in shape.required else f"{parameter}?")
    if not _fits_nothing(additional):
        parts.append(rf"(/<parameter=[^<>\n]+>\n/ {_value(lark, additional, root)})*")
    return " ".join(parts)


def call_rule(lark: Lark, schemas: Schemas) -> str:
    """Returns the rule for a call of any of the functions."""
    options = []
    for name, schema in schemas.items():
        start = lark.text(f"<function={name}>\n")
        root = RootSchema(schema)
        for shape in _shapes(schema, root):
            options.append(f"{start} {_parameters(lark, shape, root)}")
    return lark.rule(f'({" | ".join(options)}) "</function>"')
