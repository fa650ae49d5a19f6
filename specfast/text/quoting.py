"""Keeps a special token's spelling in a chat message from becoming that token.

The chat is rendered with an alias in place of each such spelling. Then the two change places: the
template's own special tokens get the aliases, and the messages get their text back. A second
tokenizer, which knows the special tokens only by their aliases, reads the result.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from specfast.errors import PromptError
from specfast.text.tokenizer import special_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer


def _replacer(replacements: Mapping[str, str]) -> Callable[[str], str]:
    pattern = re.compile("|".join(map(re.escape, sorted(replacements, key=len, reverse=True))))
    return lambda text: pattern.sub(lambda found: replacements[found[0]], text)


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(change, key): _map_strings(change, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(change, each) for each in value]
    return change(value) if isinstance(value, str) else value


class Quoter:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer, self._spellings = tokenizer, special_tokens(tokenizer)
        # No message can guess an alias, and its digits pass unchanged through a template's filters.
        secret = 10**20 + secrets.randbits(64)
        self._aliases = {token: f"{secret}{token:010}" for token in self._spellings}

    def quote(self, value: Any, ids: Iterable[int]) -> Any | None:
        """Puts aliases into all strings in `value`, for the special tokens among `ids`.

        Returns None if no string spells one of them.
        """
        found = {self._spellings[token]: self._aliases[token] for token in self._spellings.keys() & ids}
        quoted = _map_strings(_replacer(found), value) if found else None
        return None if quoted == _map_strings(str, value) else quoted

    def encode(self, rendered: str) -> list[int]:
        """Tokenizes a chat that was rendered from quoted messages."""
        swaps = {self._spellings[token]: alias for token, alias in self._aliases.items()}
        swaps |= {alias: spelling for spelling, alias in swaps.items()}
        reader, originals = self._reader
        text = _replacer({old: new for old, new in swaps.items() if old in rendered})(rendered)
        return [originals.get(token, token) for token in reader.encode(text, add_special_tokens=False).ids]

    @cached_property
    def _reader(self) -> tuple[Any, dict[int | None, int]]:
        """The second tokenizer, and the special token for each of its aliases' ids."""
        from tokenizers import AddedToken, Tokenizer

        if not self._tokenizer.is_fast:
            raise PromptError(
                "a message spells a special token, which takes a tokenizer.json to keep as text"
            )
        reader = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        reader.encode_special_tokens = True
        reader.no_truncation()
        reader.no_padding()
        added = self._tokenizer.added_tokens_decoder
        flags = "single_word", "lstrip", "rstrip", "normalized"
        reader.add_tokens(
            [
                AddedToken(alias, **{flag: getattr(added.get(token), flag, False) for flag in flags})
                for token, alias in self._aliases.items()
            ]
        )
        return reader, {reader.token_to_id(alias): token for token, alias in self._aliases.items()}
