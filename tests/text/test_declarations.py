"""Tools as they are prepared for a template that knows only some of a schema's keywords."""

import json

import pytest

from specfast.text.tool_formats.declarations import declaration
from tests import agents

STRING = {"type": "string"}
POINT = {"type": "object", "properties": {"x": {"type": "number", "description": "East"}}, "required": ["x"]}


def declared(schema, levels):
    return declaration(agents.tool("f", p=schema), levels)["parameters"]["properties"]["p"]


@pytest.mark.parametrize(
    ("schema", "levels"),
    [
        ({}, 0),
        ({"type": "integer", "minimum": 1, "default": 2}, 0),
        ({"type": "string", "enum": ["a", "b"]}, 0),
        ({"type": "array", "items": STRING}, 0),
        ({"type": "array", "items": POINT}, 2),
    ],
)
def test_what_the_template_shows_stays_as_it_is(schema, levels):
    described = {**schema, "description": "Where"}
    assert declared(described, levels) == described


@pytest.mark.parametrize("optional", [{"type": ["null", "string"]}, {"anyOf": [STRING, {"type": "null"}]}])
def test_an_optional_value_is_nullable(optional):
    assert declared(optional, 0) == {**STRING, "nullable": True, "description": ""}


@pytest.mark.parametrize(
    ("schema", "levels", "types"),
    [
        ({"anyOf": [STRING, POINT]}, 8, ["object", "string"]),
        ({"type": "integer", "enum": [1, 2], "default": 1}, 8, "number"),
        ({"const": "a"}, 8, "string"),
        ({"properties": {"x": STRING}}, 8, None),
        ({"type": "object", "additionalProperties": STRING}, 8, "object"),
        ({"type": "array", "items": {"type": ["string", "number"]}}, 8, "array"),
        ({"type": "array", "items": {"type": "string", "enum": ["a"]}}, 0, "array"),
        ({"type": "array", "items": POINT}, 0, "array"),
        ({**POINT, "required": True}, 8, "object"),
    ],
)
def test_any_other_schema_goes_into_the_description(schema, levels, types):
    parameter = declared({**schema, "description": "Where."}, levels)
    assert parameter["description"] == f"Where. JSON schema: {json.dumps(schema)}"
    assert parameter.get("type") == types


def test_definitions_come_once_and_the_parameters_of_all_alternatives_are_listed():
    point = {"$ref": "#/$defs/point"}
    schema = {"anyOf": [{"properties": {"to": point, "flag": True}}, point], "$defs": {"point": POINT}}
    function = declaration({"function": {"name": "f", "parameters": schema}}, 8)
    assert function["description"] == f"JSON schema: {json.dumps(schema)}"
    parameters = function["parameters"]["properties"]
    assert parameters.keys() == {"to", "flag", "x"} and parameters["to"]["type"] == "object"
