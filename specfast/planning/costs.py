"""Learns what a pass costs by its number of rows, from the passes that run anyway.

A machine's speed drifts far more than the ratios between passes do. So a Kalman filter follows the
logarithm of each time as a common level, plus a prior, plus a deviation that is smooth in the rows.
A pass of one size thereby also tells about the sizes that have not been tried.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

_KNOTS = np.log2([*range(1, 18), 24, 32, 33, 48, 64, 128, 512, 2**24])  # The state has these row counts.
_ROWS = np.log2(np.arange(1, 513))  # No pass has more rows that get logits.
# The figures are losses without the constant, in `benchmarks/planner.py --ablate`. An _SD is a standard
# deviation, in natural logarithms.
_TIMING_SD = 0.08  # One timing is this noisy (6% once rows become cheap).
_DRIFT_SD = 0.03  # The level moves this much between timings. Nothing else follows the machine's pace.
_SLOPE_SD = 0.15  # The prior may be off by this for each doubling of the rows (11% once rows become cheap).
_LOCAL_SD = 0.15  # It may also be off by this around one size (15% on long quotes where rows are cheap).
_DRAFT_SHARE_SD = 0.4  # The drafter's prior may be off by this (75% with a drafter as slow as the target).
_RETENTION = 0.9998  # A deviation keeps this share from one timing to the next (25% once rows become cheap).
_EXPLORATION = 0.4  # This much of the uncertainty enters the drawn prices (14% once rows become cheap).
_UPDATE_INTERVAL = 6  # Prices are revised after this many timings. That saves host time, and no tokens.


@lru_cache(maxsize=256)
def _observation(rows: int, drafter: bool) -> np.ndarray:
    """Returns the weights by which the state adds up to a pass's time: the nearest knots, and the level."""
    knots = np.arange(len(_KNOTS))
    parts = [np.clip(1 - np.abs(knots - np.interp(math.log2(rows), _KNOTS, knots)), 0, 1), 0 * knots]
    return np.concatenate([*(parts[::-1] if drafter else parts), [1]])


@dataclass(frozen=True)
class Prices:
    """Gives the time of each pass, counted in rounds of plain decoding."""

    seconds: float  # Such a round takes this long.
    verify: np.ndarray  # The target's pass is indexed by its number of draft tokens.
    mean_verify: np.ndarray  # That is a draw, so that uncertain sizes get tried. This is the best estimate.
    drafts: np.ndarray  # The drafter's pass is indexed by its rows less one, as far as _ROWS goes.
    _log_draft: np.ndarray  # These are the logarithms of the drafter's prices at the knots.

    def of_batch(self, size: int, others: int, host_seconds: float) -> "Prices":
        """Returns the prices in plain rounds of `size` requests, whose pass also has `others` rows.

        In such a round the host takes `host_seconds`.
        """
        unit = self.verify.item(size - 1) + host_seconds / self.seconds
        first, mean_unit = (
            min(size + others, len(self.verify)) - 1,
            self.mean_verify.item(size - 1) + host_seconds / self.seconds,
        )
        return Prices(
            mean_unit * self.seconds,
            1 + (self.verify[first:] - self.verify[first]) / unit,
            1 + (self.mean_verify[first:] - self.mean_verify[first]) / mean_unit,
            self.drafts / mean_unit,
            self._log_draft - math.log(mean_unit),
        )

    def draft(self, rows: int) -> float:
        if rows <= len(self.drafts):
            return float(self.drafts.item(rows - 1))
        return math.exp(np.interp(math.log2(rows), _KNOTS, self._log_draft))

    def draft_rows(self, price: float) -> int:
        """Returns the most rows that a drafter's pass can take for this price."""
        if price < self.drafts.item(-1):
            return int(self.drafts.searchsorted(price, "right"))
        return int(2 ** np.interp(math.log(price), self._log_draft, _KNOTS))


class Costs:
    def __init__(self, cheap_rows: int, draft_share: float) -> None:
        """The prior is that `cheap_rows` are almost free, and that a drafter costs its share of the bytes."""
        shape = np.log1p((2**_KNOTS / cheap_rows) ** 2) / 2
        self._prior = np.concatenate([shape, shape + math.log(draft_share), [0]])
        near, far = np.minimum(_KNOTS, 4), np.minimum(_KNOTS, 9)
        smooth = _SLOPE_SD**2 * np.outer(near, near) + _LOCAL_SD**2 * np.minimum.outer(far, far)
        both = np.block([[smooth, smooth / 2], [smooth / 2, smooth + _DRAFT_SHARE_SD**2]])
        # The state has the target's deviations, then the drafter's, and last the level.
        self._covariance, self._state = np.pad(both, (0, 1)), np.zeros(len(self._prior))
        self._retention = np.append(np.full(len(both), _RETENTION), 1)
        self._fading, self._renewal = (
            np.outer(self._retention, self._retention),
            (1 - _RETENTION**2) * self._covariance,
        )
        self._pending: list[tuple[np.ndarray, float]] = []  # These timings are not yet in the state.
        self._timings = 0
        self._random = np.random.default_rng(0)
        self.prices: Prices | None = None  # There are none until `update` has seen a timing.

    def observe(self, rows: int, seconds: float, drafter: bool = False) -> None:
        self._pending.append((_observation(rows, drafter), math.log(max(seconds, 1e-9))))

    def update(self) -> None:
        """Revises the prices. Later it waits for several timings, as NumPy is slow after a pass."""
        if self._pending and len(self._pending) >= min(self._timings / _UPDATE_INTERVAL, _UPDATE_INTERVAL):
            while self._pending:
                self._absorb(*self._pending.pop(0))
            self.prices = self._draw()

    def _absorb(self, weights: np.ndarray, logarithm: float) -> None:
        self._state *= self._retention
        self._covariance *= self._fading
        self._covariance += self._renewal
        self._covariance[-1, -1] += _DRIFT_SD**2 if self._timings else 1e4
        self._timings += 1
        # A matrix product could wake BLAS's threads, which would then spin on the kernels' cores.
        shared = (self._covariance * weights).sum(1)
        variance = (shared * weights).sum() + _TIMING_SD**2
        innovation = logarithm - ((self._prior + self._state) * weights).sum()
        # Huber's weight lets an outlier, such as an interrupted pass, move the state only so far. It
        # also leaves the state more uncertain, so a prior that is far off is still corrected soon.
        variance *= max(abs(innovation) / (2.5 * math.sqrt(variance)), 1)
        self._state += shared * (innovation / variance)
        self._covariance -= np.outer(shared, shared) / variance

    def _draw(self) -> Prices:
        """Draws the target's prices from the posterior (Thompson sampling), so uncertain sizes get tried."""
        knots = len(_KNOTS)
        logs, full = self._prior + self._state, self._covariance
        own = full[:knots, :knots] + full[:knots, -1:] + full[-1:, :knots] + full[-1, -1]
        root = np.linalg.cholesky(own + 1e-6 * np.eye(knots))
        drawn = logs[:knots] + _EXPLORATION * (root * self._random.standard_normal(knots)).sum(1)
        target, mean = (np.maximum.accumulate(each) - each[0] for each in (drawn, logs[:knots]))
        drafter = np.maximum.accumulate(logs[knots:-1]) - logs[0]
        verify, mean_verify, drafts = (
            np.exp(np.interp(_ROWS, _KNOTS, each)) for each in (target, mean, drafter)
        )
        return Prices(math.exp(logs[0] + logs[-1]), verify, mean_verify, drafts, drafter)
