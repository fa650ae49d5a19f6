"""Turns a drafter's confidence and the length of a repeat into chances, learnt from the text so far.

Each token that the target chooses marks all candidates for it right or wrong, whether or not they
were in the draft. So learning costs no rows.
"""

import math
from bisect import bisect_left
from typing import NamedTuple

from specfast.drafters.base import Ranking

_MATCHES = (1, 2, 3, 4, 6, 8, 12, 20)  # the longest repeat in each class but the last
_SLOWLY, _QUICKLY = 0.03, 0.5  # rates of learning
_SUREST = 0.98  # of a repeat: every copy ends somewhere, and a long draft across its end is wasted
_BAD_LUCK = 2  # misses in a row that a good drafter may have


class Repeat(NamedTuple):
    token: int  # what followed last time
    match: int  # the length of the repeat


def _kind(repeat: Repeat) -> int:
    return bisect_left(_MATCHES, repeat.match)


class Calibration:
    """The drafter's chances are a softmax over its candidates and "none of them". Beside a repeat,
    the text either copies or follows those."""

    def __init__(self) -> None:
        self._sharpness, self._miss = 1.0, -3.0
        self._misses = 0  # tokens in a row that were none of the drafter's candidates
        self._repeats = [0.12, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.95]  # how often one goes on, by class
        self._counts = [8] * len(self._repeats)  # the cases behind each, a first guess counting as eight
        self._copies = [0.02, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.6, 0.8]  # whatever the drafter says

    @property
    def drought(self) -> int:
        """The drafter's misses in a row, beyond bad luck."""
        return max(self._misses - _BAD_LUCK, 0)

    def chances(self, ranking: Ranking | None, repeat: Repeat | None = None) -> dict[int, float]:
        if ranking is None:
            return {repeat.token: self._repeats[_kind(repeat)]} if repeat else {}
        weights = {token: math.exp(self._sharpness * lead) for token, lead in ranking.items()}
        total = sum(weights.values())
        copies = self._copies[_kind(repeat)] if repeat else 0
        outsiders = math.exp(self._miss) * total**2  # the closer the race, the more of them
        scale = (1 - copies) / (total + outsiders)
        chances = {token: weight * scale for token, weight in weights.items()}
        if repeat:
            chances[repeat.token] = chances.get(repeat.token, 0) + copies
        return chances

    def learn(self, token: int, ranking: Ranking | None, repeat: Repeat | None) -> None:
        if repeat:
            kind, right = _kind(repeat), token == repeat.token
            self._counts[kind] += 1
            self._repeats[kind] += max(1 / self._counts[kind], _SLOWLY) * (right - self._repeats[kind])
            self._repeats[kind] = min(self._repeats[kind], _SUREST)
        if ranking is None:
            return
        copied = 0.0  # the chance that the token was a copy, and says nothing about the drafter
        if repeat:
            copied = self._copies[kind] / self.chances(ranking, repeat)[token] if right else 0
            self._copies[kind] = max(self._copies[kind] + 2 * _SLOWLY * (copied - self._copies[kind]), 0.01)
        self._misses = 0 if token in ranking else self._misses + 1
        chances = self.chances(ranking)
        covered = sum(chances.values())
        pace = _QUICKLY * (1 - copied) * (1 + self.drought)
        self._miss = min(max(self._miss + pace * (covered - (token in ranking)), -6), 3)
        if token in ranking:
            expected = sum(chance * ranking[each] for each, chance in chances.items()) / covered
            slope = min(max(ranking[token] - expected, -3), 3)
            self._sharpness = min(max(self._sharpness + _SLOWLY * (1 - copied) * slope, 0.05), 4)
