"""Turns a drafter's confidence and the length of an n-gram match into acceptance probabilities.

Each token that the target chooses marks all candidates for it right or wrong, whether or not they
were in the draft. So learning costs no rows.
"""

import math
from bisect import bisect_left
from typing import NamedTuple

from specfast.drafters.base import Ranking

# The figures are losses without the constant, in `benchmarks/planner.py --ablate`.
_MATCH_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 20)  # Matches are grouped up to these lengths (14% on long quotes).
_LEARNING_RATE = 0.03  # The estimates move at this rate (19% with an overconfident drafter).
_MISS_RATE = 0.5  # The chance of "none of them" is learnt at this rate (3% with a useless drafter).
_TOLERATED_MISSES = 2  # A good drafter may miss this often in a row (7% on a new engine's first answers).


class NgramMatch(NamedTuple):
    token: int  # This token followed the suffix last time.
    length: int


def _bucket(match: NgramMatch) -> int:
    return bisect_left(_MATCH_BUCKETS, match.length)


class Calibration:
    """Learns the chance of each candidate from the text so far.

    The drafter's chances are a softmax over its candidates and "none of them". Beside an n-gram match,
    the text either copies the match or follows those chances.
    """

    def __init__(self) -> None:
        self._sharpness, self._miss_logit = 1.0, -3.0
        self._misses = 0  # This many tokens in a row were none of the drafter's candidates.
        # For each bucket: how often a match goes on, and how many cases that rests on, the prior as eight.
        self._continues = [0.12, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.95]
        self._counts = [8] * len(self._continues)
        # For each bucket: how often the text copies the match, whatever the drafter says.
        self._copies = [0.02, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.6, 0.8]

    @property
    def consecutive_misses(self) -> int:
        """The drafter's misses in a row, beyond the few that a good drafter may have."""
        return max(self._misses - _TOLERATED_MISSES, 0)

    def chances(self, ranking: Ranking | None, match: NgramMatch | None = None) -> dict[int, float]:
        """Returns the chance of each candidate to be the target's next token."""
        if not ranking:
            return {match.token: self._continues[_bucket(match)]} if match else {}
        weights = {token: math.exp(self._sharpness * logit) for token, logit in ranking.items()}
        total = sum(weights.values())
        copies = self._copies[_bucket(match)] if match else 0
        unranked = math.exp(self._miss_logit) * total**2  # The flatter the ranking, the more it leaves out.
        scale = (1 - copies) / (total + unranked)
        chances = {token: weight * scale for token, weight in weights.items()}
        if match:
            chances[match.token] = chances.get(match.token, 0) + copies
        return chances

    def learn(self, token: int, ranking: Ranking | None, match: NgramMatch | None) -> None:
        """Takes in that the target chose `token` where these were the candidates."""
        if match:
            bucket, right = _bucket(match), token == match.token
            self._counts[bucket] += 1
            rate = max(1 / self._counts[bucket], _LEARNING_RATE)
            self._continues[bucket] += rate * (right - self._continues[bucket])
        if not ranking:
            return
        copied = 0.0  # With this chance the token was a copy, and says nothing about the drafter.
        if match:
            copied = self._copies[bucket] / self.chances(ranking, match)[token] if right else 0
            self._copies[bucket] = max(
                self._copies[bucket] + 2 * _LEARNING_RATE * (copied - self._copies[bucket]), 0.01
            )
        self._misses = 0 if token in ranking else self._misses + 1
        chances = self.chances(ranking)
        covered = sum(chances.values())
        rate = _MISS_RATE * (1 - copied) * (1 + self.consecutive_misses)
        self._miss_logit = min(max(self._miss_logit + rate * (covered - (token in ranking)), -6), 3)
        if token in ranking:
            expected = sum(chance * ranking[each] for each, chance in chances.items()) / covered
            slope = min(max(ranking[token] - expected, -3), 3)
            self._sharpness = min(max(self._sharpness + _LEARNING_RATE * (1 - copied) * slope, 0.05), 4)
