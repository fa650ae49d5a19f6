"""Prepares tools for a chat template that writes their schemas in a notation of its own.

Such a template knows a few keywords. It drops the others without a word, or fails on them. So a parameter
that it cannot show gets its schema as JSON in its description, and the function's has the definitions.
"""

from collections.abc import Mapping
from typing import Any

from specfast.text.functions import RootSchema, Schema
from specfast.text.messages import as_text

_SCALARS = "string", "integer", "number", "boolean", "null"
_UNKNOWN_KEYWORDS = "$ref", "allOf", "anyOf", "oneOf", "const", "prefixItems", "patternProperties"
_ANNOTATIONS = "description", "title"
_NULL = {"type": "null"}


def declaration(tool: Mapping[str, Any], levels: int) -> dict[str, Any]:
    """Returns the tool's function, for a template that shows so many `levels` within a parameter."""
    function = tool["function"]
    schema = function.get("parameters") or {}
    root = RootSchema(schema)
    parameters: dict[str, Schema] = {}
    for alternative in root.alternatives():
        if isinstance(properties := alternative.get("properties"), Mapping):
            for name, part in properties.items():
                parameters.setdefault(name, _parameter(part, root, levels))
    hidden = {
        key: schema[key] for key in (*_hidden_keywords(schema), "$defs", "definitions") if key in schema
    }
    required = schema.get("required")
    shown: dict[str, Any] = {"type": "object", "properties": parameters}
    if _is_list(required):
        shown["required"] = required
    return {**function, "description": _description(function, hidden), "parameters": shown if schema else {}}


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _description(described: Mapping[str, Any], hidden: Schema) -> str:
    text = as_text(described.get("description") or "")
    return f"{text} JSON schema: {as_text(hidden)}".lstrip() if hidden else text


def _hidden_keywords(schema: Schema) -> list[str]:
    others = schema.get("additionalProperties")
    types_others = isinstance(others, Mapping) and others
    return [key for key in _UNKNOWN_KEYWORDS if key in schema] + ["additionalProperties"] * bool(types_others)


def _parameter(schema: Any, root: RootSchema, levels: int) -> Schema:
    if not isinstance(schema, Mapping):
        return {}
    if _is_shown(plain := _as_nullable(schema), levels):
        return {**plain, "description": _description(plain, {})}
    hidden = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    outline: dict[str, Any] = {"description": _description(schema, {} if [*hidden] == ["type"] else hidden)}
    if types := sorted(root.types(schema).names):
        outline["type"] = types[0] if len(types) == 1 else types
    # Without this key, Gemma's template takes an object's other keywords for its properties.
    return {**outline, "properties": {}}


def _as_nullable(schema: Schema) -> Schema:
    """Writes a choice between one type and null as OpenAPI does, which these templates know."""
    branches = schema.get("anyOf", ())
    if _is_list(branches) and len(branches) == 2 and _NULL in branches:
        other = branches[1 - branches.index(_NULL)]
        if isinstance(other, Mapping):
            outer = {key: value for key, value in schema.items() if key != "anyOf"}
            return {**other, **outer, "nullable": True}
    types = schema.get("type", ())
    if _is_list(types) and len(types) == 2 and "null" in types:
        return {**schema, "type": types[1 - types.index("null")], "nullable": True}
    return schema


def _is_shown(schema: Any, levels: int) -> bool:
    """Says whether the template shows all the names, types and choices in a schema."""
    if not isinstance(schema, Mapping) or _hidden_keywords(schema):
        return False
    kind = schema.get("type")
    if "enum" in schema:
        is_strings = _is_list(schema["enum"]) and all(isinstance(each, str) for each in schema["enum"])
        return kind == "string" and is_strings and levels >= 0
    if kind == "array":
        return levels >= 0 and _is_shown(schema.get("items", {}), levels - 1)
    if kind == "object":
        properties = schema.get("properties")
        if levels < 1 or not isinstance(properties, Mapping) or not _is_list(schema.get("required", ())):
            return False
        return all(_is_shown(part, levels - 1) for part in properties.values())
    return kind in _SCALARS or not schema.keys() & {"type", "properties", "items"}
