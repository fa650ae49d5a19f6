"""Turns a drafter's logits into ranked candidates, with the noise that the target will use."""

import math
from functools import partial

import torch

from specfast.backends.state import read
from specfast.drafters.base import Ranking
from specfast.runtime.target import Target

_TOP_K = 8  # A drafter offers this many children for a node.


class Candidates:
    """Owns the buffers in which the op `propose` leaves the best tokens for each output row."""

    def __init__(self, target: Target) -> None:
        backend, batch = target.decoder.backend, target.decoder.batch
        self.tokens = torch.zeros(batch.max_outputs, _TOP_K, dtype=torch.int64, device=backend.device)
        self.scores = torch.zeros(batch.max_outputs, _TOP_K, dtype=torch.float32, device=backend.device)
        self.propose = partial(
            backend.propose, batch=batch, sampler=target.sampler, tokens=self.tokens, scores=self.scores
        )

    def rankings(self, first: int, count: int, temperature: float) -> list[Ranking]:
        """Reads the rankings of `count` rows. The scores include the noise, since the target adds it too."""
        rows = slice(first, first + count)
        return [
            {
                token: (score - scores[0]) * (temperature or 1)
                for token, score in zip(ids, scores, strict=True)
                if score > -math.inf
            }
            for ids, scores in zip(*read(self.tokens[rows], self.scores[rows]), strict=True)
        ]
