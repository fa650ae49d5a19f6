"""The part of a request that the target and the drafters see."""

import secrets
from array import array
from hashlib import blake2b
from typing import NamedTuple

from specfast.backends.state import Row
from specfast.runtime.tree import root_row
from specfast.settings import Settings
from specfast.text.constraint import Constraint


class CacheScope(NamedTuple):
    """Says which requests may gain from each other's text. Timings and counts would give that text away."""

    pages: bytes = b""  # Requests with the same value share the prefix cache.
    answers: bytes | None = b""  # Requests with the same value, unless None, draft from each other's answers.

    @classmethod
    def of(cls, cache_salt: str | None) -> "CacheScope":
        if cache_salt is None:
            return cls()
        digest = blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=16).digest()
        return cls(digest, digest)


class RequestState:
    def __init__(self, prompt: list[int], settings: Settings, eos: frozenset[int] = frozenset()) -> None:
        self.prompt = prompt
        self.settings = settings
        self.tokens = list(prompt)  # The output is appended to the prompt.
        self.seed = secrets.randbits(32) if settings.seed is None else settings.seed
        self.end_tokens = {*settings.stop_token_ids, *(() if settings.ignore_eos else eos)}
        self.scope = CacheScope.of(settings.cache_salt)
        self.constraint: Constraint | None = None
        self.prediction: list[int] = []  # The user expects the answer to be much like these tokens.
        self.req_index = 0  # The scheduler assigns a slot when it admits the request.

    @property
    def noise_key(self) -> int:
        """Keys the noise by the seed and the prompt, so that different prompts get independent samples."""
        digest = blake2b(array("q", self.prompt), digest_size=8, key=self.seed.to_bytes(8, "little")).digest()
        return int.from_bytes(digest, "little", signed=True)

    @property
    def root(self) -> Row:
        """The row of the last token, from which a draft tree grows."""
        return root_row(self.tokens[-1], len(self.tokens) - 1, len(self.tokens), self.req_index)
