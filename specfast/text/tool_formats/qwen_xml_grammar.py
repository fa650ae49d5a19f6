"""Writes a function's JSON schema as a grammar for Qwen's XML. This runs in the sandbox."""

import json
from typing import Any

from specfast.text.functions import RootSchema
from specfast.text.lark import Lark
from specfast.text.tool_formats.base import Schemas
from specfast.text.tool_formats.shapes import Shape, fits_nothing, shapes_of, standalone

_END_VALUE = json.dumps("\n</parameter>\n")
# A string's lines cannot start with these tags, since the reader would take them for the call's own.
_TAGGED_LINE = r"((.|\n)*\n)?[ \t]*(<parameter=|<function=|<tool_call>|</function>|</tool_call>)"
# The template shows earlier calls to the model with these spellings.
_PYTHON_WORDS = {"boolean": ["True", "False"], "null": ["None"]}


def _value(lark: Lark, schema: Any, root: RootSchema) -> str:
    """Returns the grammar of a value with its closing tag."""
    types = root.types(schema)
    if types.strings is None or not types.names:
        return lark.rule(f"{lark.text_without(_TAGGED_LINE)} {_END_VALUE}", "[lazy]")
    words = [word for name in sorted(types.names) for word in _PYTHON_WORDS.get(name, ())]
    options = [json.dumps(text, ensure_ascii=False) for text in (*sorted(types.strings), *words)]
    if not types.only_string:
        options.append(lark.json(standalone(schema, root)))
    return f"({' | '.join(options)}) {_END_VALUE}"


def _parameters(lark: Lark, shape: Shape, root: RootSchema) -> str:
    parts = []
    for key, schema in shape.members.items():
        start = json.dumps(f"<parameter={key}>\n", ensure_ascii=False)
        parameter = f"({start} {_value(lark, schema, root)})"
        parts.append(parameter if key in shape.required else f"{parameter}?")
    if not fits_nothing(shape.others):
        parts.append(rf"(/<parameter=[^<>\n]+>\n/ {_value(lark, shape.others, root)})*")
    return " ".join(parts)


def call_rule(lark: Lark, schemas: Schemas) -> str:
    """Returns the rule for a call of any of the functions."""
    options = []
    for name, schema in schemas.items():
        start = lark.text(f"<function={name}>\n")
        root = RootSchema(schema)
        for shape in shapes_of(schema, root):
            options.append(f"{start} {_parameters(lark, shape, root)}")
    return lark.rule(f'({" | ".join(options)}) "</function>"')
