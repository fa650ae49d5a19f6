"""Turns new tokens into text one at a time, so that the text cannot depend on how they were grouped."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_INCOMPLETE = "\ufffd"
_CHARACTER = 4  # One character takes at most this many tokens.


class Detokenizer:
    """Decodes each token behind the ones before it, which keeps leading spaces and split characters."""

    def __init__(self, tokenizer: "Tokenizer | None", prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._size = 0 if tokenizer is None else len(tokenizer)
        self._skipped: set[int] = set()
        if tokenizer is not None and skip_special:
            special = (token for token, added in tokenizer.added_tokens_decoder.items() if added.special)
            self._skipped = {*special, *tokenizer.all_special_ids}
        tail = list(islice(filter(self._is_shown, reversed(prompt)), 2 * _CHARACTER))[::-1]
        starts = range(max(1, len(tail) - _CHARACTER))  # One of these is the start of a character.
        self._set_context(min((tail[i:] for i in starts), key=lambda c: self._decode(c).count(_INCOMPLETE)))
        # A prompt of ids can end within a character, which counts as new text once it is complete.
        shorter = (self._decode(self._context[: -cut or None]) for cut in range(_CHARACTER))
        self._whole = max((text.rstrip(_INCOMPLETE) for text in shorter), key=len)

    def _set_context(self, tokens: list[int]) -> None:
        self._context = tokens
        self._behind = self._whole = self._decode(tokens)
        self._pending: list[int] = []  # These tokens have come since the context.
        self._given = 0  # This many characters of their text have been returned.

    def _is_shown(self, token: int) -> bool:
        """Returns False for skipped special tokens, and for the ids that pad a vocabulary."""
        return token < self._size and token not in self._skipped

    def _decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def add(self, token: int) -> str:
        if not self._is_shown(token):
            return ""
        self._pending.append(token)
        new = self.held()
        piece = new.rstrip(_INCOMPLETE)
        self._given += len(piece)
        if piece and piece == new:
            self._set_context(self._pending)
        return piece

    def held(self) -> str:
        """Returns the text that is being held back, since it may be the start of a character."""
        text = self._decode(self._context + self._pending)
        for known in (self._behind, self._whole):
            if text.startswith(known):
                return text[len(known) + self._given :]
        # With byte fallback, one stray byte garbles its whole run of bytes, the context's too.
        return self._decode(self._pending)[self._given :]


class StopStrings:
    """Passes text on, except from a stop string onwards and while it may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def add(self, piece: str, last: bool) -> str:
        text = self._held + piece
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self.found = True
            return text[: min(starts)]
        if last:
            return text
        safe = next(
            (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]
