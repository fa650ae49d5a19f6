"""Turns a drafter's confidence and the length of an n-gram match into acceptance probabilities.

Each token that the target chooses marks all candidates for it right or wrong, whether or not they
were in the draft. So learning costs no rows.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

import numpy as np

from specfast.backends.trees import LONGEST_MATCH, MIN_CHANCE, MISS_LOGIT, SHARPNESS

Ranking = dict[int, float]  # These are candidate tokens, best first, with their logits less the best one's.

# The figures are losses without the constant, in `benchmarks/planner.py --ablate`.
_MATCH_BUCKETS = (0, 1, 2, 3, 4, 6, 8, 12, 20)  # Matches are grouped up to these (up to 9%).
_LEARNING_RATE = 0.03  # The estimates move at this rate (24% with an overconfident drafter).
_MISS_RATE = 0.5  # The chance of "none of them" is learnt at this rate (11% with a useless drafter).
_TOLERATED_MISSES = 2  # A good drafter may miss this often in a row (up to 3%).


@dataclass(slots=True)
class Misses:
    """Follows how often none of the drafter's candidates is right in one request's text."""

    logit: float
    run: int = 0  # This many tokens in a row were none of them.

    @property
    def consecutive(self) -> int:
        """The misses in a row, beyond the few that a good drafter may have."""
        return max(self.run - _TOLERATED_MISSES, 0)


class Guess(NamedTuple):
    token: int
    match: int  # The token followed an n-gram of this length last time. With 0, it is a drafter's own guess.


class Calibration:
    """Learns the chance of each candidate from the text so far.

    The drafter's chances are a softmax over its candidates and "none of them". Beside an n-gram match,
    the text either copies the match or follows those chances.
    """

    def __init__(self) -> None:
        self._sharpness = SHARPNESS
        self.miss_logit = MISS_LOGIT  # A new request starts from this, which follows the earlier ones.
        self._buckets = [bisect_left(_MATCH_BUCKETS, match) for match in range(LONGEST_MATCH + 1)]
        # For each bucket: how often a match goes on, and how many cases that rests on, the prior as eight.
        self._continues = [0.5, 0.12, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.95]
        self._counts = [8] * len(self._continues)
        # For each bucket: how often the text copies the match, whatever the drafter says.
        self._copies = [0.02, 0.02, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.6, 0.8]

    def continues(self, match: int) -> float:
        """Returns the chance of a guess after a match of this length, where the drafter has no ranking."""
        return self._continues[self._buckets[match]]

    def totals(self, match: int, most: int) -> list[float]:
        """Returns the tokens expected of 0, 1, ... nodes of such a guess, as far as any is likely."""
        totals, chance = [0.0], self.continues(match)
        while len(totals) <= most and (chance > MIN_CHANCE or len(totals) == 1):
            totals.append(totals[-1] + chance)
            match += 0 < match < LONGEST_MATCH
            chance *= self._continues[self._buckets[match]]
        return totals

    def fill(self, prices: np.ndarray) -> None:
        """Writes the numbers from which the device computes the same chances as `chances` does."""
        prices["sharpness"] = self._sharpness
        prices["continues"] = [self._continues[bucket] for bucket in self._buckets]
        prices["copies"] = [self._copies[bucket] for bucket in self._buckets]

    def chances(self, ranking: Ranking, miss_logit: float) -> list[float]:
        """Returns the chance of each candidate to be the target's next token, where there is no guess."""
        weights = [math.exp(self._sharpness * logit) for logit in ranking.values()]
        total = sum(weights)
        total += math.exp(miss_logit) * total**2  # The flatter the ranking, the more it leaves out.
        return [weight / total for weight in weights]

    def learn(self, token: int, ranking: Ranking | None, guess: Guess | None, misses: Misses) -> list[float]:
        """Takes in that the target chose `token` among these, and returns the ranking's chances."""
        if guess:
            bucket, right = self._buckets[guess.match], token == guess.token
            self._counts[bucket] += 1
            rate = max(1 / self._counts[bucket], _LEARNING_RATE)
            self._continues[bucket] += rate * (right - self._continues[bucket])
        if not ranking:
            return []
        chances = self.chances(ranking, misses.logit)
        copied = 0.0  # With this chance the token was a copy, and says nothing about the drafter.
        if guess:
            copies = self._copies[bucket]
            if right:
                copied = copies / (
                    copies + (1 - copies) * dict(zip(ranking, chances, strict=True)).get(token, 0)
                )
            self._copies[bucket] = max(copies + 2 * _LEARNING_RATE * (copied - copies), 0.01)
        covered = sum(chances)
        misses.run = 0 if token in ranking else misses.run + 1
        rate = _MISS_RATE * (1 - copied) * (1 + misses.consecutive)
        misses.logit = min(max(misses.logit + rate * (covered - (token in ranking)), -6), 3)
        self.miss_logit += _LEARNING_RATE * (misses.logit - self.miss_logit)
        if token in ranking:
            expected = sum(map(mul, chances, ranking.values())) / covered
            slope = min(max(ranking[token] - expected, -3), 3)
            self._sharpness = min(max(self._sharpness + _LEARNING_RATE * (1 - copied) * slope, 0.05), 4)
        return chances
