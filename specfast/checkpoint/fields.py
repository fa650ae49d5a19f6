"""Reads typed values from a config file, with errors that name the key."""

from collections.abc import Callable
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

    def listed(self, key: str) -> list[Any]:
        """Returns a list, for which a config may also have a single value."""
        value = self.get(key, [])
        return value if isinstance(value, list) else [value]

    def _checked(self, key: str, default: Any, wanted: str, is_fine: Callable[[Any], bool]) -> Any:
        if not is_fine(value := self.get(key, default)):
            raise self.refuse(f"{key} in its config must be {wanted}, not {value!r}")
        return value

    def size(self, key: str, default: int | None = None, most: int = 2**31 - 1, least: int = 1) -> int:
        wanted = f"a whole number from {least} to {most}"
        return int(self._checked(key, default, wanted, lambda n: is_integer(n) and least <= n <= most))

    def number(self, key: str, default: float | None = None, least: float = 1e-300) -> float:
        def is_fine(value: Any) -> bool:
            return (is_integer(value) or isinstance(value, float)) and least <= value < 1e38

        return float(self._checked(key, default, "a positive number", is_fine))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._checked(key, default, "true or false", lambda value: isinstance(value, bool)))

    def token_ids(self, key: str) -> frozenset[int]:
        if not all(map(is_integer, ids := self.listed(key))):
            raise self.refuse(f"{key} in its config must be token ids, not {ids!r}")
        return frozenset(ids)

    def section(self, key: str) -> dict[str, Any]:
        return dict(self._checked(key, {}, "an object", lambda value: isinstance(value, dict)))
