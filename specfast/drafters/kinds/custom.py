"""Drafts with a user's own object, which is trusted with nothing."""

import reprlib
import time
from itertools import islice

from specfast.drafters.base import Proposer, Speculator
from specfast.errors import one_line
from specfast.runtime.block_table import BlockTable
from specfast.runtime.request_state import RequestState
from specfast.settings import Drafter, is_integer
from specfast.utils.logging import log


class CustomDrafter(Speculator):
    def __init__(self, drafter: Drafter, vocabulary: int) -> None:
        self._drafter = drafter
        self._vocabulary = vocabulary
        self.name = type(drafter).__name__

    def proposer(self, request: RequestState, block_table: BlockTable) -> "CustomProposer":
        return CustomProposer(request, self)

    def propose(self, tokens: list[int], length: int) -> list[int]:
        """Returns the start of what the object proposes, and raises if that is not token ids."""
        started = time.perf_counter()
        try:
            proposed = self._drafter.propose(list(tokens))
            chain = list(islice(proposed.tolist() if hasattr(proposed, "tolist") else proposed, length))
        finally:
            self.guess_seconds += time.perf_counter() - started
        for token in chain:
            if not is_integer(token) or not 0 <= token < self._vocabulary:
                raise ValueError(f"{reprlib.repr(token)} is no token id from 0 to {self._vocabulary - 1}")
        return [int(token) for token in chain]


class CustomProposer(Proposer):
    def __init__(self, request: RequestState, drafter: CustomDrafter) -> None:
        super().__init__(request)
        self._drafter = drafter
        self._failed = False

    def guess(self, length: int) -> list[int]:
        try:
            return [] if self._failed else self._drafter.propose(self.request.tokens, length)
        except Exception as error:
            self._failed = True
            message = "%s.propose has failed, so this request goes on without it (%s: %s)"
            log.warning(message, self._drafter.name, type(error).__name__, one_line(error))
            return []
