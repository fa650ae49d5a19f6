"""Says which tokens a request may write next, after its text or after any drafted path."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from specfast.text.grammar_spec import grammar_error
from specfast.text.reasoning_budget import ReasoningBudget
from specfast.utils.sequences import common_start

if TYPE_CHECKING:
    from llguidance import LLMatcher

Path = tuple[int, ...]

# The budget of one request's grammar in a round. A usual mask takes a hundredth of it.
_ROUND_SECONDS = 0.025


class Constraint:
    """Joins a grammar, a least length and a budget for reasoning.

    Nothing here raises but `check`, so a shared round goes on.
    """

    def __init__(
        self,
        tokens: list[int],
        matcher: "LLMatcher | None",
        least: int,
        end_tokens: Collection[int],
        vocabulary: int,
        reasoning: ReasoningBudget | None = None,
    ) -> None:
        """`tokens` is the request's own list, so far its prompt. The next `least` cannot be end tokens."""
        self._tokens = tokens
        self._matcher = matcher
        self._reasoning = reasoning
        self._end_tokens = end_tokens
        self._synced = len(tokens)
        self._least = len(tokens) + least
        self._vocabulary = vocabulary
        self._path: Path = ()  # The matcher has consumed this behind the tokens that are synced.
        ends = np.zeros(-(-vocabulary // 32) * 32, dtype=bool)
        ends[[token for token in end_tokens if 0 <= token < vocabulary]] = True
        self._not_ending = np.packbits(~ends, bitorder="little")
        self.seconds = 0.0  # The grammar's processor time in the request's latest round.

    @property
    def active(self) -> bool:
        if self._matcher is not None or len(self._tokens) < self._least:
            return True
        return self._reasoning is not None and self._reasoning.active

    @property
    def over_budget(self) -> bool:
        return self.seconds > _ROUND_SECONDS

    @contextmanager
    def _behind(self, path: Path) -> Iterator["LLMatcher | None"]:
        """Moves the matcher behind the request's tokens and a path of allowed ones, and times its use."""
        started = time.thread_time()
        if matcher := self._matcher:
            whole = (*self._tokens[self._synced :], *path)
            if back := len(self._path) - (same := common_start(self._path, whole)):
                matcher.rollback(back)
            if whole[same:]:
                matcher.consume_tokens(list(whole[same:]))
            self._synced = len(self._tokens)
            self._path = path
        yield matcher
        self.seconds += time.thread_time() - started

    def _closing_token(self, path: Path) -> int | None:
        """Returns the next token of those that end the reasoning, if it must end and the grammar lets it."""
        closing = self._reasoning.forced(path) if self._reasoning else []
        if not closing:
            return None
        with self._behind(path) as matcher:
            return closing[0] if matcher is None or matcher.validate_tokens(closing) == len(closing) else None

    def allows(self, path: Path, token: int) -> bool:
        """Says whether the token is worth a node. An end token is not, since nothing follows it."""
        if (closing := self._closing_token(path)) is not None:
            return token == closing
        with self._behind(path) as matcher:
            return token not in self._end_tokens and (
                matcher is None or matcher.validate_tokens([token]) == 1
            )

    def forced(self, path: Path = ()) -> list[int]:
        """Returns the tokens that the grammar leaves no choice about."""
        if (closing := self._closing_token(path)) is not None:
            return [closing]
        with self._behind(path) as matcher:
            return matcher.compute_ff_tokens() if matcher and not matcher.is_stopped() else []

    def mask(self, path: Path = ()) -> bytes:
        """Returns a bit for each token. A grammar that is complete ends the answer, however short."""
        if (closing := self._closing_token(path)) is not None:
            return (1 << closing).to_bytes(len(self._not_ending), "little")
        with self._behind(path) as matcher:
            if matcher is None:
                allowed = np.full_like(self._not_ending, 255)
            else:
                allowed = np.frombuffer(matcher.compute_bitmask(), np.uint8, len(self._not_ending))
        if len(self._tokens) + len(path) < self._least and (going_on := allowed & self._not_ending).any():
            return going_on.tobytes()
        return allowed.tobytes()

    def allowed_tokens(self) -> list[int]:
        bits = np.unpackbits(np.frombuffer(self.mask(), np.uint8), count=self._vocabulary, bitorder="little")
        return list(map(int, np.flatnonzero(bits)))

    def check(self) -> None:
        """Raises if the grammar has proved too complex. Its masks then allow only the end."""
        if self._matcher and self._matcher.is_error():
            raise grammar_error(self._matcher)
