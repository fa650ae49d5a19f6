"""What a pass costs by its number of rows, learnt from the passes that run anyway.

A machine's speed drifts far more than the ratios between passes do. So a Kalman filter follows the
logarithm of each time as a common level, plus a first guess, plus a deviation that is smooth in
the rows. A pass of one size thereby also tells about the sizes that have not been tried.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

_KNOTS = np.log2([*range(1, 18), 24, 32, 33, 48, 64, 128, 512, 2**24])  # of the rows
_FEW = np.log2(np.arange(1, 513))  # as many rows as a back end's pass can have
# Standard deviations, in natural logarithms:
_NOISE = 0.08  # of one timing
_DRIFT = 0.03  # of the level, from one timing to the next
_JUMP = 0.3  # of the level, from one request to the next
_SLOPE, _BUMP = 0.15, 0.15  # of the first guess, for each doubling of the rows: throughout, and locally
_SHARE = 0.4  # of the first guess at the drafter's cost
_MEMORY = 0.9998  # of a deviation, from one timing to the next
_BATCH = 6  # timings between two revisions of the prices
_DARING = 0.6  # how much of its doubt the planner acts on


@lru_cache(maxsize=256)
def _weights(rows: int, drafter: bool) -> np.ndarray:
    """How the state adds up to a pass's time: from the two nearest knots, and the level."""
    knots = np.arange(len(_KNOTS))
    parts = [np.clip(1 - np.abs(knots - np.interp(math.log2(rows), _KNOTS, knots)), 0, 1), 0 * knots]
    return np.concatenate([*(parts[::-1] if drafter else parts), [1]])


@dataclass(frozen=True)
class Prices:
    """In plain rounds."""

    verify: list[float]  # by the number of draft tokens
    _few: list[float]  # the drafter's passes, as far as _FEW goes
    _drafter: np.ndarray  # logarithms, at the knots

    def of_batch(self, size: int, others: int, spare: int) -> "Prices":
        """In plain rounds of so many sequences, for up to `spare` draft tokens beside `others` rows."""
        unit, most = self.verify[size - 1], size + spare
        verify = self.verify[min(size + others, len(self.verify)) - 1 :][: spare + 1]
        few = [price / unit for price in self._few[:most]]
        return Prices(
            [1 + (price - verify[0]) / unit for price in verify], few, self._drafter - math.log(unit)
        )

    def draft(self, rows: int) -> float:
        if rows <= len(self._few):
            return self._few[rows - 1]
        return math.exp(np.interp(math.log2(rows), _KNOTS, self._drafter))

    def draft_rows(self, price: float) -> int:
        """The most that a drafter's pass can take for that."""
        return int(2 ** np.interp(math.log(price), self._drafter, _KNOTS, left=-1)) if price > 0 else 0


class Costs:
    def __init__(self, cheap_rows: int, draft_share: float) -> None:
        """The first guess: a few rows are almost free, and a drafter costs its share of the bytes."""
        shape = np.log1p((2**_KNOTS / cheap_rows) ** 2) / 2
        self._guess = np.concatenate([shape, shape + math.log(draft_share), [0]])
        near, far = np.minimum(_KNOTS, 4), np.minimum(_KNOTS, 9)
        smooth = _SLOPE**2 * np.outer(near, near) + _BUMP**2 * np.minimum.outer(far, far)
        both = np.block([[smooth, smooth / 2], [smooth / 2, smooth + _SHARE**2]])
        self._doubt, self._state = np.pad(both, (0, 1)), np.zeros(len(self._guess))  # the level is last
        self._memory = np.append(np.full(len(both), _MEMORY), 1)
        self._fading, self._renewal = np.outer(self._memory, self._memory), (1 - _MEMORY**2) * self._doubt
        self._waiting: list[tuple[np.ndarray, float]] = []  # timings not yet taken in
        self._prices: Prices | None = None
        self._timings = 0  # taken in
        self._random = np.random.default_rng(0)

    @property
    def known(self) -> bool:
        return bool(self._timings or self._waiting)

    def unsettle(self) -> None:
        self._take_in()
        self._doubt[-1, -1] += _JUMP**2

    def observe(self, rows: int, seconds: float, drafter: bool = False) -> None:
        self._waiting.append((_weights(rows, drafter), math.log(max(seconds, 1e-9))))

    def _take_in(self) -> None:
        while self._waiting:
            self._absorb(*self._waiting.pop(0))
            self._prices = None

    def _absorb(self, weights: np.ndarray, logarithm: float) -> None:
        self._state *= self._memory
        self._doubt *= self._fading
        self._doubt += self._renewal
        self._doubt[-1, -1] += _DRIFT**2 if self._timings else 1e4
        self._timings += 1
        # No matrix products: BLAS may wake threads, which would spin on the kernels' cores.
        shared = (self._doubt * weights).sum(1)
        variance = (shared * weights).sum() + _NOISE**2
        surprise = logarithm - ((self._guess + self._state) * weights).sum()
        limit = 2.5 * math.sqrt(variance)  # a pass that was interrupted counts as merely slow
        self._state += shared * (min(max(surprise, -limit), limit) / variance)
        self._doubt -= np.outer(shared, shared) / variance

    def prices(self) -> Prices:
        """Once settled, revised only now and then: NumPy is slow after a pass has emptied the caches."""
        if len(self._waiting) >= min(self._timings / _BATCH, _BATCH):
            self._take_in()
        self._prices = self._prices or self._draw()
        return self._prices

    def _draw(self) -> Prices:
        """The target's are drawn from what they might be, so that a size in doubt gets tried."""
        knots = len(_KNOTS)
        logs, doubt = self._guess + self._state, self._doubt
        own = doubt[:knots, :knots] + doubt[:knots, -1:] + doubt[-1:, :knots] + doubt[-1, -1]
        root = np.linalg.cholesky(own + 1e-6 * np.eye(knots))
        drawn = logs[:knots] + _DARING * (root * self._random.standard_normal(knots)).sum(1)
        target = np.maximum.accumulate(drawn) - drawn[0]
        drafter = np.maximum.accumulate(logs[knots:-1]) - logs[0]
        verify, few = (np.exp(np.interp(_FEW, _KNOTS, each)).tolist() for each in (target, drafter))
        return Prices(verify, few, drafter)
