"""Turns new tokens into text one at a time, so that the text cannot depend on how they were grouped."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_INCOMPLETE = "\ufffd"
_CHARACTER = 4  # the most tokens that one character takes
_CONTEXT = 2 * _CHARACTER  # tokens of the prompt to decode behind


class Detokenizer:
    """Decodes each token behind the ones before it, which keeps leading spaces and split characters."""

    def __init__(self, tokenizer: "Tokenizer | None", prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._size = 0 if tokenizer is None else len(tokenizer)
        self._skipped: set[int] = set()
        if tokenizer is not None and skip_special:
            special = (token for token, added in tokenizer.added_tokens_decoder.items() if added.special)
            self._skipped = {*special, *tokenizer.all_special_ids}
        self._window = list(islice(filter(self._is_shown, reversed(prompt)), _CONTEXT))[::-1]
        while len(self._window) > 1 and self._decode().startswith(_INCOMPLETE):
            del self._window[0]
        self._context = len(self._window)  # tokens of the window that are only there to be decoded behind
        self._behind = self._decode()  # the part of the window's text that is not news
        # A prompt of ids can end within a character, which is news once it is complete. Until then
        # some tokenizers garble the characters before it too, so they are counted without it.
        self._whole = max(len(self._decode(cut).rstrip(_INCOMPLETE)) for cut in range(_CHARACTER))

    def _is_shown(self, token: int) -> bool:
        """False also for the ids with which a vocabulary is padded."""
        return token < self._size and token not in self._skipped

    def _decode(self, cut: int = 0) -> str:
        if self._tokenizer is None:
            return ""
        return str(self._tokenizer.decode(self._window[: -cut or None], clean_up_tokenization_spaces=False))

    def _news(self, text: str) -> str:
        return text[len(self._behind) if text.startswith(self._behind) else self._whole :]

    def add(self, token: int) -> str:
        if not self._is_shown(token):
            return ""
        self._window.append(token)
        text = self._decode()
        settled = text.rstrip(_INCOMPLETE)
        piece = self._news(settled)
        if piece:
            if settled == text:
                del self._window[: self._context]
                self._context, settled = len(self._window), self._decode()
            self._behind, self._whole = settled, len(settled)
        return piece

    def flush(self) -> str:
        """What was held back as the possible start of a character."""
        return self._news(self._decode())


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
