"""Turns new tokens into text one at a time, so that the text cannot depend on how they were grouped."""

import codecs
import re
from collections.abc import Collection, Sequence
from functools import cache, partial
from itertools import islice

from specfast.text.tokenizer import Tokenizer

_BROKEN = "\ufffd"
# Byte-level BPE spells these bytes as the same characters, and the others as U+0100 and onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_LETTERS = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def _token_bytes(tokenizer: Tokenizer | None, token: int, first: bool = False) -> bytes:
    """Returns a token's bytes. As the `first` of a text, it may lose a leading space."""
    if tokenizer is None or not (piece := tokenizer.id_to_token(token)):
        return b""  # The id only pads the vocabulary.
    once = tokenizer.decode([token])
    twice = tokenizer.decode([token, token])
    if _BROKEN in once:
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        if all(letter in BYTE_LETTERS for letter in piece):
            return bytes(BYTE_LETTERS[letter] for letter in piece)
    return (once if first else twice[len(once) :]).encode()


class Vocabulary:
    """Knows the bytes that each token adds to a text. They need not be whole characters."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.special = {} if tokenizer is None else tokenizer.special_tokens
        self.bytes_of = cache(partial(_token_bytes, tokenizer))


class Detokenizer:
    """Decodes a request's tokens behind its prompt, which keeps leading spaces and split characters."""

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special: bool, kept: Collection[str] = ()
    ) -> None:
        """The special tokens with the spellings in `kept` are never skipped."""
        self._vocabulary = vocabulary
        self.skipped = vocabulary.special if skip_special else {}
        if kept:
            self.skipped = {token: text for token, text in self.skipped.items() if text not in kept}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        shown = (vocabulary.bytes_of(token) for token in reversed(prompt) if token not in self.skipped)
        tail = list(islice(filter(None, shown), 3))  # An unfinished character has at most three bytes.
        self._first = not tail
        self._decoder.decode(b"".join(reversed(tail)))
        # A prompt of ids can end within a character, which counts as new text only if it is completed.
        self._within = bool(self._decoder.getstate()[0])

    def add(self, token: int) -> str:
        if token in self.skipped or not (data := self._vocabulary.bytes_of(token)):
            return ""
        if self._first:
            data = self._vocabulary.bytes_of(token, first=True)
            self._first = False
        return self._decode(data, final=False)

    def flush(self) -> str:
        """Ends the text, and returns U+FFFD if that cuts a character short."""
        return self._decode(b"", final=True)

    def _decode(self, data: bytes, final: bool) -> str:
        text = self._decoder.decode(data, final)
        if self._within and text:
            text = text.removeprefix(_BROKEN)
            self._within = False
        return text
