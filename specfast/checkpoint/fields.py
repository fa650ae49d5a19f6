"""Reads typed values from a config file, with errors that name the key."""

from typing import Any

from specfast.errors import ModelError
from specfast.settings import is_integer


class Fields:
    """Wraps a config. A key that is absent or null takes the default, and without one is an error."""

    def __init__(self, values: dict[str, Any], model: str) -> None:
        self.values = values
        self.model = model

    def with_defaults(self, **defaults: Any) -> "Fields":
        """Returns the config with these values for the keys that it lacks."""
        return Fields({**defaults, **self.values}, self.model)

    def with_values(self, **values: Any) -> "Fields":
        return Fields({**self.values, **values}, self.model)

    def refuse(self, what: str) -> ModelError:
        return ModelError(f"{self.model}: {what}")

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def _checked(self, key: str, value: Any, fine: bool, wanted: str) -> Any:
        if not fine:
            raise self.refuse(f"{key} in its config must be {wanted}, not {value!r}")
        return value

    def size(self, key: str, default: int | None = None, most: int = 2**31 - 1, least: int = 1) -> int:
        value = self.get(key, default)
        fine = is_integer(value) and least <= value <= most
        return int(self._checked(key, value, fine, f"a whole number from {least} to {most}"))

    def number(self, key: str, default: float | None = None, least: float = 1e-300) -> float:
        value = self.get(key, default)
        fine = (is_integer(value) or isinstance(value, float)) and least <= value < 1e38
        return float(self._checked(key, value, fine, "a positive number"))

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        return bool(self._checked(key, value, isinstance(value, bool), "true or false"))

    def token_ids(self, key: str) -> frozenset[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        return frozenset(self._checked(key, ids, all(map(is_integer, ids)), "token ids"))

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        return dict(self._checked(key, value, isinstance(value, dict), "an object"))
