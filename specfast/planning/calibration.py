"""Turns a drafter's confidence and the length of an n-gram match into acceptance probabilities.

Each token that the target chooses shows all candidates for it to be right or wrong, whether or not they
were in the draft. So learning costs no rows.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

import numpy as np

from specfast.backends.trees import LONGEST_MATCH, MIN_PROBABILITY, MISS_LOGIT, SHARPNESS

TopK = dict[int, float]  # A drafter's candidate tokens, best first, with their logits less the best one's.

# Matches share their statistics in groups up to these lengths.
_MATCH_BUCKETS = (0, 1, 2, 3, 4, 6, 8, 12, 20)
_LEARNING_RATE = 0.03  # The rate of all estimates that an engine's requests share.
_MISS_RATE = 0.5  # The rate of a request's own miss logit.
_TOLERATED_MISSES = 2  # The misses in a row that a good drafter may have.


@dataclass(slots=True)
class Misses:
    """Follows how often the target's token is none of the drafter's candidates, in one request's text."""

    logit: float  # The log-weight of "none of them", as in `Calibration.probabilities`.
    run: int = 0  # The misses in a row.

    @property
    def excess(self) -> int:
        """The misses in a row, beyond the few that a good drafter may have."""
        return max(self.run - _TOLERATED_MISSES, 0)


class NgramToken(NamedTuple):
    token: int
    match: int  # The length of the n-gram that it followed last time, or 0 if it is from `Proposer.guess`.


class Calibration:
    """Learns the probability of each candidate from the text so far.

    Where an n-gram draft has the token g, the text either copies it or follows the drafter:

        P(token) = copies * [token is g] + (1 - copies) * (the drafter's probability of token)
    """

    def __init__(self) -> None:
        self._sharpness = SHARPNESS  # An inverse temperature for the drafter's logits.
        self.miss_logit = MISS_LOGIT  # A new request starts from this, which follows the earlier ones.
        self._buckets = [bisect_left(_MATCH_BUCKETS, match) for match in range(LONGEST_MATCH + 1)]
        # These three are by bucket. The first is the probability that an n-gram draft's token is right.
        self._continues = [0.5, 0.12, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.95]
        # The number of cases that this probability rests on. The prior counts as eight.
        self._counts = [8] * len(self._continues)
        # The probability that the text copies the match, whatever the drafter says.
        self._copies = [0.02, 0.02, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.6, 0.8]

    def continues(self, match: int) -> float:
        """Returns the probability of the token after a match of this length, where no drafter has a say."""
        return self._continues[self._buckets[match]]

    def expected_tokens(self, match: int, max_nodes: int) -> list[float]:
        """Returns G(n), the tokens expected of the first n nodes of such a draft, as far as any is likely."""
        expected = [0.0]
        probability = self.continues(match)
        while len(expected) <= max_nodes and (probability > MIN_PROBABILITY or len(expected) == 1):
            expected.append(expected[-1] + probability)
            if 0 < match < LONGEST_MATCH:  # Each token that is right makes the match longer.
                match += 1
            probability *= self._continues[self._buckets[match]]
        return expected

    def fill(self, table: np.ndarray) -> None:
        """Writes the fields of a COST_TABLE record from which the device computes the same probabilities."""
        table["sharpness"] = self._sharpness
        table["continues"] = [self._continues[bucket] for bucket in self._buckets]
        table["copies"] = [self._copies[bucket] for bucket in self._buckets]

    def probabilities(self, top_k: TopK, miss_logit: float) -> list[float]:
        """Returns each candidate's probability of being the target's next token, with no n-gram draft.

        p = w / (W + exp(miss_logit) W^2), with w = exp(sharpness * logit) and W the sum of all w. The second
        term stands for all other tokens. It grows with W, since a flatter list leaves out more.
        """
        weights = [math.exp(self._sharpness * logit) for logit in top_k.values()]
        total = sum(weights)
        total += math.exp(miss_logit) * total**2
        return [weight / total for weight in weights]

    def learn(self, token: int, top_k: TopK | None, ngram: NgramToken | None, misses: Misses) -> list[float]:
        """Takes in that the target chose `token`, and returns the probabilities that `top_k` had before."""
        if ngram:
            bucket = self._buckets[ngram.match]
            self._counts[bucket] += 1
            observed = 1.0 if token == ngram.token else 0.0
            rate = max(1 / self._counts[bucket], _LEARNING_RATE)
            self._continues[bucket] += rate * (observed - self._continues[bucket])
        if not top_k:
            return []
        probabilities = self.probabilities(top_k, misses.logit)
        # This is the posterior probability that the token was a copy, which says nothing of the drafter.
        copied = 0.0
        if ngram:
            copies = self._copies[bucket]
            if token == ngram.token:
                by_drafter = dict(zip(top_k, probabilities, strict=True)).get(token, 0)
                copied = copies / (copies + (1 - copies) * by_drafter)
            self._copies[bucket] = max(copies + 2 * _LEARNING_RATE * (copied - copies), 0.01)

        # The miss logit and the sharpness each take a step up the gradient of the token's log-likelihood.
        # Both are bounded, so that they can soon come back from a text on which the drafter is hopeless.
        covered = sum(probabilities)
        misses.run = 0 if token in top_k else misses.run + 1
        gradient = covered - 1 if token in top_k else covered
        misses.logit = min(
            max(misses.logit + _MISS_RATE * (1 - copied) * (1 + misses.excess) * gradient, -6), 3
        )
        self.miss_logit += _LEARNING_RATE * (misses.logit - self.miss_logit)
        if token in top_k:
            mean_logit = sum(map(mul, probabilities, top_k.values())) / covered
            gradient = min(max(top_k[token] - mean_logit, -3), 3)
            self._sharpness = min(max(self._sharpness + _LEARNING_RATE * (1 - copied) * gradient, 0.05), 4)
        return probabilities
