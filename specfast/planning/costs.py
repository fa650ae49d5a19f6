"""Learns what a pass costs by its number of rows, from the passes that run anyway.

A machine's speed drifts far more than the ratios between passes do. So a Kalman filter follows

    log(seconds of a pass) = level + prior(rows) + deviation(rows)

where the level is common to all passes, and the deviation is smooth in the rows. A pass of one size thereby
also tells about the sizes that have not been tried. The target and the drafter each have their own prior
and deviation, which are kept at a few row counts (the knots) and interpolated in between.
"""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from specfast.backends.state import NODES

_KNOTS = np.log2([*range(1, 18), 24, 32, 33, 48, 64, 128, 512, 2**24])
_ROWS = np.log2(np.arange(1, 513))  # No pass has more rows that get logits.

# These are standard deviations of natural logarithms.
_TIMING_SD = 0.08  # The noise of one timing.
_DRIFT_SD = 0.03  # The movement of the level between two timings.
_SLOPE_SD = 0.15  # The prior's error in slope, for each doubling of the rows.
_LOCAL_SD = 0.15  # The prior's error around one size.
_DRAFT_SHARE_SD = 0.4  # The prior's error in the drafter's time relative to the target's.

_RETENTION = 0.9998  # The share of a deviation that is kept from one timing to the next.
_EXPLORATION = 0.4  # The share of the uncertainty that enters the sampled costs.
_UPDATE_INTERVAL = 6  # To save host time, the costs are revised only after this many timings.


@dataclass(frozen=True)
class PassCosts:
    """Gives the time of each pass, counted in rounds of plain decoding."""

    seconds: float  # The time of one such round.
    verify: np.ndarray  # V(n): the round with n draft tokens. It is sampled, so uncertain sizes get tried.
    mean_verify: np.ndarray  # The best estimate of V(n).
    drafter: np.ndarray  # D(n + 1): the drafter's pass of n + 1 rows, as far as _ROWS goes.
    log_drafter_at_knots: np.ndarray  # The logarithm of D at the knots, which go further.
    _node_costs: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)

    def node_costs(self, trees: int, fewest_rows: int = 0) -> np.ndarray:
        """Returns C(n) = V(max(n * trees, fewest_rows)) - 1: the extra time if each tree has n nodes."""
        if (trees, fewest_rows) not in self._node_costs:
            rows = np.maximum(np.arange(NODES) * trees, fewest_rows)
            self._node_costs[trees, fewest_rows] = self.verify.take(rows, mode="clip") - 1
        return self._node_costs[trees, fewest_rows]

    def draft(self, rows: int) -> float:
        """Returns D(rows)."""
        if rows <= len(self.drafter):
            return float(self.drafter.item(rows - 1))
        return math.exp(np.interp(math.log2(rows), _KNOTS, self.log_drafter_at_knots))

    def draft_rows(self, cost: float) -> int:
        """Returns the most rows that a drafter's pass can take at this cost."""
        if cost < self.drafter.item(-1):
            return int(self.drafter.searchsorted(cost, "right"))
        return int(2 ** np.interp(math.log(cost), self.log_drafter_at_knots, _KNOTS))


class CostModel:
    """The filter's state is the target's deviations at the knots, then the drafter's, and last the level."""

    def __init__(self, cheap_rows: int, draft_share: float) -> None:
        """The target's prior is sqrt(1 + (rows / cheap_rows)^2), and the drafter's `draft_share` of that."""
        prior = np.log1p((2**_KNOTS / cheap_rows) ** 2) / 2
        self._prior = np.concatenate([prior, prior + math.log(draft_share), [0]])
        self._state = np.zeros(len(self._prior))
        # A deviation is a random slope up to 16 rows, plus a random walk up to 512, both in log2(rows).
        # The drafter's has half of that in common with the target's, and an offset of its own.
        slope = np.minimum(_KNOTS, 4)
        walk = np.minimum(_KNOTS, 9)
        one = _SLOPE_SD**2 * np.outer(slope, slope) + _LOCAL_SD**2 * np.minimum.outer(walk, walk)
        both = np.block([[one, one / 2], [one / 2, one + _DRAFT_SHARE_SD**2]])
        self._covariance = np.pad(both, (0, 1))
        # With each timing the deviations fade towards the prior, and their uncertainty grows back.
        self._retention = np.append(np.full(len(both), _RETENTION), 1)
        self._fading = np.outer(self._retention, self._retention)
        self._renewal = (1 - _RETENTION**2) * self._covariance
        self._pending: list[tuple[np.ndarray, float]] = []  # The timings that are not yet in the state.
        self._timings = 0
        self._random = np.random.default_rng(0)
        self.current: PassCosts | None = None  # For one request and no host. None until a timing is in.
        self._last_batch: tuple[tuple[int, int], PassCosts] | None = None

    def observe(self, rows: int, seconds: float, drafter: bool = False) -> None:
        self._pending.append((_observation(rows, drafter), math.log(max(seconds, 1e-9))))

    def update(self) -> None:
        """Revises the costs. Later it waits for several timings, as NumPy is slow after a pass."""
        if self._pending and len(self._pending) >= min(self._timings / _UPDATE_INTERVAL, _UPDATE_INTERVAL):
            while self._pending:
                self._absorb(*self._pending.pop(0))
            self.current = self._sample()
            self._last_batch = None

    def for_batch(self, size: int, other_rows: int, host_seconds: float) -> PassCosts:
        """Returns the costs in plain rounds of `size` requests, in which the host takes `host_seconds`.

        V(n) = 1 + (T(size + other_rows + n) - T(size + other_rows)) / (T(size) + host_seconds), where T is
        the time of the target's pass. The result is reused until the batch or the costs change.
        """
        if self._last_batch is None or self._last_batch[0] != (size, other_rows):
            alone = self.current
            assert alone
            first = min(size + other_rows, len(alone.verify)) - 1
            unit = alone.verify.item(size - 1) + host_seconds / alone.seconds
            mean_unit = alone.mean_verify.item(size - 1) + host_seconds / alone.seconds
            costs = PassCosts(
                seconds=mean_unit * alone.seconds,
                verify=1 + (alone.verify[first:] - alone.verify[first]) / unit,
                mean_verify=1 + (alone.mean_verify[first:] - alone.mean_verify[first]) / mean_unit,
                drafter=alone.drafter / mean_unit,
                log_drafter_at_knots=alone.log_drafter_at_knots - math.log(mean_unit),
            )
            self._last_batch = ((size, other_rows), costs)
        return self._last_batch[1]

    def _absorb(self, weights: np.ndarray, log_seconds: float) -> None:
        """Runs one step of the Kalman filter. The first timing sets the level."""
        self._state *= self._retention
        self._covariance *= self._fading
        self._covariance += self._renewal
        self._covariance[-1, -1] += _DRIFT_SD**2 if self._timings else 1e4
        self._timings += 1
        # A matrix product could wake BLAS's threads, which would then spin on the kernels' cores.
        cross = (self._covariance * weights).sum(1)
        variance = (cross * weights).sum() + _TIMING_SD**2
        innovation = log_seconds - ((self._prior + self._state) * weights).sum()
        # Huber's weight lets an outlier, such as an interrupted pass, move the state only so far. It
        # also leaves the state more uncertain, so a prior that is far off is still corrected soon.
        variance *= max(abs(innovation) / (2.5 * math.sqrt(variance)), 1)
        self._state += cross * (innovation / variance)
        self._covariance -= np.outer(cross, cross) / variance

    def _sample(self) -> PassCosts:
        """Draws the target's costs from the posterior (Thompson sampling). More rows never cost less."""
        knots = len(_KNOTS)
        logs = self._prior + self._state
        full = self._covariance
        with_level = full[:knots, :knots] + full[:knots, -1:] + full[-1:, :knots] + full[-1, -1]
        root = np.linalg.cholesky(with_level + 1e-6 * np.eye(knots))
        drawn = logs[:knots] + _EXPLORATION * (root * self._random.standard_normal(knots)).sum(1)
        drafter = np.maximum.accumulate(logs[knots:-1]) - logs[0]
        return PassCosts(
            seconds=math.exp(logs[0] + logs[-1]),
            verify=_by_rows(np.maximum.accumulate(drawn) - drawn[0]),
            mean_verify=_by_rows(np.maximum.accumulate(logs[:knots]) - logs[0]),
            drafter=_by_rows(drafter),
            log_drafter_at_knots=drafter,
        )


def _by_rows(logs_at_knots: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(np.interp(_ROWS, _KNOTS, logs_at_knots)))


@lru_cache(maxsize=256)
def _observation(rows: int, drafter: bool) -> np.ndarray:
    """Returns the weights by which the state adds up to a pass's time: the nearest knots, and the level."""
    knots = np.arange(len(_KNOTS))
    nearest = np.clip(1 - np.abs(knots - np.interp(math.log2(rows), _KNOTS, knots)), 0, 1)
    none = np.zeros(len(knots))
    return np.concatenate([none, nearest, [1]] if drafter else [nearest, none, [1]])
