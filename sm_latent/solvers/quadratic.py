"""The quadratic model of J about a point, and its minimiser within a box and a radius."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_solve

from sm_latent._linear import conjugate_gradients, triangle
from sm_latent._numbers import resolution
from sm_latent.estimating import Products
from sm_latent.solvers.local import Local

_DAMPINGS = 40  # The most that are tried for one step,
_ACTIVE_SETS = 4, 20  # and of the sets of entries on the box, by products and with whole matrices.
_POWELL = 0.2  # The least share of its curvature that a secant leaves along a step (Powell 1978).
_SECANTS = 20  # The most that are kept.
_EXACT = 1e-12  # The relative residual that a solve with whole matrices leaves.

PerEntry = np.ndarray | float


@dataclass(frozen=True)
class Quadratic:
    """g·δ + ½δᵀAδ. A step's length is that of the change in the score, and of `ridge` · δ.

    Without whole matrices, a solve leaves this `share` of its residual.
    """

    local: Local
    times: Products  # By A.
    ridge: PerEntry = 0.0
    share: float = 0.0

    def length(self, step: np.ndarray) -> float:
        return np.sqrt(abs(step @ self._metric(step)))

    def fall(self, step: np.ndarray) -> float:
        return -(self.local.gradient + self.times(step) / 2) @ step

    def step(
        self, low: PerEntry = -np.inf, high: PerEntry = np.inf, radius: float = np.inf
    ) -> np.ndarray:
        """The least damped step within the box whose length is at most `radius`."""
        low, high = (np.where(self.local.free, end, 0) for end in (low, high))
        if not self.local.dense:
            return self._truncated(low, high, radius)
        best, factor, short, long = np.zeros(len(low)), 1.0, 1.0, np.inf  # Of 1 + the damping.
        for _ in range(_DAMPINGS):
            step = self._damped(factor - 1, low, high)
            if (length := self.length(step)) <= radius:
                best, long = step, factor
                if factor == 1 or length > 0.7 * radius:
                    break
            else:
                short = factor
            if long < np.inf:
                factor = 1 + np.sqrt((long - 1) * max(short - 1, 1e-4 * (long - 1)))
            else:
                factor *= np.fmax(length / radius, 2)
        return best

    def _metric(self, vector: np.ndarray) -> np.ndarray:
        return self.local.curvature(vector) + self.ridge**2 * vector

    def _damped(self, damping: float, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """C and the damping are factored. Conjugate gradients add what A has beyond them."""
        local = self.local
        diagonal = np.sqrt(damping) * self.ridge + resolution() * local.sizes

        def times(vector: np.ndarray) -> np.ndarray:
            return self.times(vector) + damping * self._metric(vector)

        def solve(target: np.ndarray, free: np.ndarray) -> np.ndarray:
            root = triangle(np.diag(diagonal[free]), np.sqrt(1 + damping) * local.root[:, free])

            def precondition(residual: np.ndarray) -> np.ndarray:
                found = np.zeros(len(free))
                found[free] = cho_solve((root, False), residual[free], check_finite=False)
                return found

            least = _EXACT * np.sqrt(abs(target @ precondition(target)))
            return conjugate_gradients(times, precondition, target, lambda _, r: r <= least)[0]

        return _in_box(times, solve, local.gradient, low, high, _ACTIVE_SETS[1] + len(low) // 4)

    def _truncated(self, low: np.ndarray, high: np.ndarray, radius: float) -> np.ndarray:
        """As in Steihaug's method, conjugate gradients end at the radius.

        Trying many dampings would take too many products, so the ridge is the one that is used.
        """

        def times(vector: np.ndarray) -> np.ndarray:
            return self.times(vector) + self.ridge**2 * vector

        def solve(target: np.ndarray, free: np.ndarray) -> np.ndarray:
            return self.local.solve(
                times, self.local.sizes**2, target, self.share, free, radius**2
            )[0]

        step = _in_box(times, solve, self.local.gradient, low, high, _ACTIVE_SETS[0])
        return step / max(self.length(step) / radius, 1)


def _in_box(
    times: Products,
    solve: Callable[[np.ndarray, np.ndarray], np.ndarray],
    slope: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    most: int,
) -> np.ndarray:
    """The minimiser of slope·δ + ½δᵀAδ, by projected Newton steps (Bertsekas 1982).

    `solve` takes a target and the free entries.
    """
    gradient, step, blocked = slope, 0 * slope, np.zeros(len(slope), bool)
    for _ in range(most):
        pressed = ((step <= low) & (slope >= 0)) | ((step >= high) & (slope <= 0))
        free = (low < high) & ~(blocked | pressed)
        newton = solve(-slope, free) if free.any() else 0 * step
        ends = np.where(newton > 0, high, low)
        room = np.divide(ends - step, newton, np.full(len(step), np.inf), where=newton != 0)
        # As far as the first bound, or the projection of a longer step if that is lower.
        lengths = [min(room.min(), 1), *(one for one in (1, 0.3, 0.1) if one > room.min())]
        options = [np.where(room <= one, ends, step + one * newton) for one in lengths]
        pairs = [(one, gradient + times(one)) for one in options]
        step, slope = min(pairs, key=lambda pair: (gradient + pair[1]) @ pair[0])
        blocked = (room.min() < 1) & ((step <= low) | (step >= high))
        released = ~free & (low < high) & np.where(step <= low, slope < 0, slope > 0)
        if room.min() >= 1 and not released.any():
            break
    return step


def add_secant(secants: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The latest *secants*: pairs of a step and the `change` that it made in the gradient."""
    return np.array([*secants, (step, change)][-_SECANTS:])


def with_secants(times: Products, secants: np.ndarray) -> Products:
    """The matrix after a BFGS update for each secant."""
    added, removed = np.zeros_like(secants).swapaxes(0, 1)

    def updated(vector: np.ndarray) -> np.ndarray:
        return times(vector) + added @ vector @ added - removed @ vector @ removed

    for index, (step, change) in enumerate(secants):
        expected = updated(step)
        predicted, observed = step @ expected, step @ change
        if predicted <= 0:
            continue
        if observed < _POWELL * predicted:
            share = (1 - _POWELL) * predicted / (predicted - observed)
            change = share * change + (1 - share) * expected
        added[index] = change / np.sqrt(step @ change)
        removed[index] = expected / np.sqrt(predicted)
    return updated
