"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Mapping
from typing import Any

ANY_TEXT = r"/(.|\n)*/"

# Fixed white space cannot run on for ever, and leaves more tokens to be forced.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
    "lenient": True,  # It ignores the keywords and formats that it lacks, and reads oneOf as anyOf.
}


class Lark:
    def __init__(self, token_of: Callable[[str], int | None]) -> None:
        self.rules: list[str] = []
        self._token_of = token_of
        self._names: dict[tuple[str, str, str], str] = {}

    def text(self, *parts: str) -> str:
        """Returns the symbols for these texts. A text that is an added token only matches as that token."""
        tokens = map(self._token_of, parts)
        return " ".join(
            json.dumps(part) if token is None else f"<[{token}]>"
            for part, token in zip(parts, tokens, strict=True)
        )

    def is_token(self, text: str) -> bool:
        return self._token_of(text) is not None

    def text_through(self, end: str) -> str:
        """Returns the symbols for any text up to and with the first `end`."""
        if not self.is_token(end):
            return self.rule(f"{ANY_TEXT} {json.dumps(end)}", "[lazy]")
        return f"{ANY_TEXT} {self.text(end)}"

    def text_without(self, pattern: str) -> str:
        """Returns a terminal for any text that does not start with a match of a regular expression."""
        escaped = pattern.replace("/", r"\/")
        return self._define("TEXT", rf"{ANY_TEXT} & ~/({escaped})(.|\n)*/")

    def rule(self, body: str, attributes: str = "") -> str:
        return self._define("rule", body, attributes)

    def recursive_rule(self, name: str, body: str) -> str:
        """Defines a rule once, under a name that its body may use."""
        if (name, "", "") not in self._names:
            self._names[name, "", ""] = name
            self.rules.append(f"{name}: {body}")
        return name

    def json(self, schema: Mapping[str, Any]) -> str:
        style = {**_JSON_STYLE, **schema.get("x-guidance", {})}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": style}))

    def _define(self, prefix: str, body: str, attributes: str = "") -> str:
        """Returns the name of a definition. Equal ones share it."""
        key = prefix, body, attributes
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self.rules)}"
            self.rules.append(f"{self._names[key]}{attributes}: {body}")
        return self._names[key]
