"""Cuts the text of one tokenizer's tokens into another's."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from specfast.text.detokenizer import BYTE_LETTERS, Vocabulary
from specfast.text.tokenizer import Tokenizer

RECUT = 3  # New text can change this many tokens before it. An unfinished character has as many bytes.
_STRAY_BYTES = re.compile("([\udc80-\udcff]{1,3})")
_LETTERS = {byte: letter for letter, byte in BYTE_LETTERS.items()}
_REMEMBERED = 1 << 14


class TokenSet:
    """A model's tokenizer, which here reads and writes pieces from the middle of a text."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self.size = size
        self.vocabulary = Vocabulary(tokenizer)
        preferred_end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.end_tokens = list(dict.fromkeys([*preferred_end, *sorted(end_tokens)]))
        # SentencePiece puts a space before a text. A line break takes that space, and merges with nothing.
        adds_space = b"".join(map(self.vocabulary.bytes_of, self._encode("a"))) != b"a"
        self._anchor = "\n" if adds_space else ""
        self._anchor_tokens = len(self._encode(self._anchor))

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def find(self, piece: str) -> int | None:
        token = self.tokenizer.token_to_id(piece)
        return token if token is not None and token < self.size else None

    def encode(self, data: bytes) -> list[int]:
        """Returns the tokens of these bytes, which may start and end within a character."""
        tokens: list[int] = []
        for index, part in enumerate(_STRAY_BYTES.split(data.decode(errors="surrogateescape"))):
            if index % 2:
                tokens += self._stray(part.encode(errors="surrogateescape"))
            elif part:
                tokens += self._encode(self._anchor + part)[self._anchor_tokens :]
        return [token for token in tokens if token < self.size]

    def _stray(self, data: bytes) -> list[int]:
        """Returns the longest tokens for bytes that make no character. It drops those that have none."""
        for length in range(len(data), 0, -1):
            start = data[:length]
            for piece in (f"<0x{start.hex().upper()}>", "".join(map(_LETTERS.__getitem__, start))):
                if (token := self.find(piece)) is not None and self.vocabulary.bytes_of(token) == start:
                    return [token, *self._stray(data[length:])]
        return self._stray(data[1:]) if data else []


class Retokenizer:
    """A special token becomes the one of the same spelling, or if it ends a text, one that does so too.

    Other special tokens are dropped.
    """

    def __init__(self, source: TokenSet, destination: TokenSet) -> None:
        self.source = source
        self.destination = destination
        spelled = {text: token for token, text in destination.vocabulary.special.items()}
        special = {
            token: spelled[text] for token, text in source.vocabulary.special.items() if text in spelled
        }
        for token in source.end_tokens if destination.end_tokens else ():
            if special.get(token) not in destination.end_tokens:
                special[token] = destination.end_tokens[0]
        self._special = {token: other for token, other in special.items() if other < destination.size}
        self._recut = lru_cache(_REMEMBERED)(self.convert)

    def convert(self, tokens: Sequence[int], behind: Sequence[int] = ()) -> tuple[int, ...]:
        """Cuts the text of `behind`, which has the destination's tokens, followed by that of `tokens`."""
        source = self.source.vocabulary
        destination = self.destination.vocabulary
        pieces = [token if token in destination.special else destination.bytes_of(token) for token in behind]
        pieces += [
            self._special.get(token, b"" if token in source.special else source.bytes_of(token))
            for token in tokens
        ]
        found: list[int] = []
        for kind, run in groupby(pieces, type):
            members: list[Any] = list(run)
            found += self.destination.encode(b"".join(members)) if kind is bytes else members
        return tuple(found)

    def extended(self, path: tuple[int, ...], token: int) -> tuple[int, ...]:
        """Returns the destination's tokens for a path of them, followed by one token of the source's."""
        return path[:-RECUT] + self._recut((token,), path[-RECUT:])

    def first_tokens(self) -> list[int]:
        """Returns for each of the source's tokens the destination's first for its text, or 0 without one."""
        pieces = map(self.source.tokenizer.id_to_token, range(self.source.size))
        known = self.destination.tokenizer.backend.get_vocab()  # Most are spelled alike, and need no cutting.
        return [
            same
            if token not in self._special
            and (same := known.get(piece or "", self.destination.size)) < self.destination.size
            else next(iter(self.convert([token])), 0)
            for token, piece in enumerate(pieces)
        ]
