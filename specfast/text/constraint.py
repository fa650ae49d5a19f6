"""Says which tokens a request may write next, after its text or after any drafted path."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from specfast.text.grammars import grammar_error
from specfast.utils.sequences import common_start

if TYPE_CHECKING:
    from llguidance import LLMatcher

Path = tuple[int, ...]


class Constraint:
    """Joins a grammar and a least length. Nothing here raises but `check`, so a shared round goes on."""

    def __init__(
        self,
        tokens: list[int],
        matcher: "LLMatcher | None",
        least: int,
        end_tokens: Collection[int],
        vocabulary: int,
    ) -> None:
        """`tokens` is the request's own list, so far its prompt. The next `least` cannot be end tokens."""
        self._tokens, self._matcher, self._end_tokens = tokens, matcher, end_tokens
        self._synced, self._least = len(tokens), len(tokens) + least
        self._path: Path = ()  # The matcher has consumed this behind the tokens that are synced.
        ends = np.zeros(-(-vocabulary // 32) * 32, dtype=bool)
        ends[[token for token in end_tokens if 0 <= token < vocabulary]] = True
        self._not_ending = np.packbits(~ends, bitorder="little")

    @property
    def active(self) -> bool:
        return self._matcher is not None or len(self._tokens) < self._least

    def _after(self, path: Path) -> "LLMatcher | None":
        """Moves the matcher behind the request's tokens and a path of allowed ones."""
        if (matcher := self._matcher) is None:
            return None
        whole = (*self._tokens[self._synced :], *path)
        if back := len(self._path) - (same := common_start(self._path, whole)):
            matcher.rollback(back)
        if whole[same:]:
            matcher.consume_tokens(list(whole[same:]))
        self._synced, self._path = len(self._tokens), path
        return matcher

    def allows(self, path: Path, token: int) -> bool:
        """Says whether the token is worth a node. An end token is not, since nothing follows it."""
        matcher = self._after(path)
        return token not in self._end_tokens and (matcher is None or matcher.validate_tokens([token]) == 1)

    def forced(self, path: Path = ()) -> list[int]:
        """Returns the tokens that the grammar leaves no choice about."""
        matcher = self._after(path)
        return matcher.compute_ff_tokens() if matcher and not matcher.is_stopped() else []

    def mask(self, path: Path) -> bytes:
        """Returns a bit for each token. A grammar that is complete ends the answer, however short."""
        if (matcher := self._after(path)) is None:
            allowed = np.full_like(self._not_ending, 255)
        else:
            allowed = np.frombuffer(matcher.compute_bitmask(), np.uint8, len(self._not_ending))
        if len(self._tokens) + len(path) < self._least and (going_on := allowed & self._not_ending).any():
            return going_on.tobytes()
        return allowed.tobytes()

    def check(self) -> None:
        """Raises if the grammar has proved too complex. Its masks then allow only the end."""
        if self._matcher and self._matcher.is_error():
            raise grammar_error(self._matcher)
