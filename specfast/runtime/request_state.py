"""The part of a request that the target and the drafters see."""

import secrets

from specfast.backends.state import Row
from specfast.runtime.tree import root_row
from specfast.settings import Settings
from specfast.text.constraint import Constraint


class RequestState:
    def __init__(self, prompt: list[int], settings: Settings, eos: frozenset[int] = frozenset()) -> None:
        self.prompt, self.settings = prompt, settings
        self.tokens = list(prompt)  # The output is appended to the prompt.
        self.seed = secrets.randbits(32) if settings.seed is None else settings.seed
        self.end_tokens = {*settings.stop_token_ids, *(() if settings.ignore_eos else eos)}
        self.constraint: Constraint | None = None
        self.prediction: list[int] = []  # The user expects the answer to be much like these tokens.
        self.req_index = 0  # The scheduler assigns a slot when it admits the request.

    @property
    def root(self) -> Row:
        """The row of the last token, from which a draft tree grows."""
        return root_row(self.tokens[-1], len(self.tokens) - 1, len(self.tokens), self.req_index)
