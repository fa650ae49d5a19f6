"""Takes a function's JSON schema apart, for the grammar of a format whose arguments are no JSON."""

from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

from specfast.text.functions import RootSchema, Schema


class Shape(NamedTuple):
    """One alternative for the object of the arguments."""

    properties: dict[str, Any]
    required: frozenset[str]
    additional: Any  # The schema of any further properties, or None if nothing is said about them.

    @property
    def others(self) -> Any:
        """The schema of further properties. An object that lists some has no others unless it says so."""
        return not self.properties if self.additional is None else self.additional

    @property
    def members(self) -> dict[str, Any]:
        """The schema of each property that is listed or required, and that some value fits."""
        unlisted = dict.fromkeys(sorted(self.required - self.properties.keys()), self.others or True)
        return {key: each for key, each in (self.properties | unlisted).items() if not fits_nothing(each)}

    def merged(self, other: "Shape") -> "Shape":
        both = {
            key: {"allOf": [self.properties[key], other.properties[key]]}
            for key in self.properties.keys() & other.properties.keys()
        }
        additional = other.additional if self.additional is None else self.additional
        return Shape(self.properties | other.properties | both, self.required | other.required, additional)


def shapes_of(schema: Any, root: RootSchema, enclosing: tuple[int, ...] = ()) -> list[Shape]:
    if not isinstance(schema, Mapping) or id(schema) in enclosing:
        return [Shape({}, frozenset(), None)]
    enclosing = (*enclosing, id(schema))
    # A list of alternatives for each thing that the object has to meet.
    demands = [shapes_of(part, root, enclosing) for part in schema.get("allOf", ())]
    if "$ref" in schema:
        demands.append(shapes_of(root.follow(schema["$ref"]), root, enclosing))
    for keyword in ("anyOf", "oneOf"):
        if keyword in schema:
            demands.append([shape for part in schema[keyword] for shape in shapes_of(part, root, enclosing)])
    additional = schema.get("additionalProperties")
    if patterns := schema.get("patternProperties"):
        additional = {"anyOf": [*patterns.values(), additional or False]}
    shapes = [Shape(dict(schema.get("properties", {})), frozenset(schema.get("required", ())), additional)]
    for alternatives in demands:
        shapes = [one.merged(other) for one, other in product(shapes, alternatives)]
    return shapes


def standalone(schema: Any, root: RootSchema) -> Schema:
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


def fits_nothing(schema: Any) -> bool:
    return schema is False or (isinstance(schema, Mapping) and schema.get("enum") == [])
