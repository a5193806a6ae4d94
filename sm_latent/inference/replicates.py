"""The derivatives of the objective at one θ, from two sets of chains that check each other."""

import numpy as np

from sm_latent._numbers import next_key
from sm_latent.estimating import Curvature, Request, Sweep, commit
from sm_latent.estimating.sweep import nudged

_WARM_UP = 24


class Replicates:
    """Two independent evaluations of the same rows, each a mean over `visits` visits.

    The product of one with the other is free of Monte Carlo noise, and their difference measures
    it. Their θ differ in the last bits, so that rounding error counts as noise too.
    """

    def __init__(self, sweep: Sweep, theta: np.ndarray, key: np.ndarray) -> None:
        self._sweep, self._key = sweep, key
        self._requests = [
            Request(at, sweep.count, 1, Curvature.GAUSS_NEWTON) for at in (theta, nudged(theta))
        ]
        self._chains = [sweep.new_chains() for _ in range(2)]
        self._sums = np.zeros((2, 2, sweep.count, len(theta)))
        self.rows, self.exact, self.visits = sweep.count, sweep.problem.exact, 0
        self.hessians: list[np.ndarray] = []

    @property
    def gradients(self) -> np.ndarray:
        """Each row's gradient, with the axes (replicate, row, entry of θ)."""
        return self._sums[0] / self.visits

    @property
    def responses(self) -> np.ndarray:
        """Likewise, how each row's score along a random direction changes with θ."""
        return self._sums[1] / self.visits

    def add_visits(self, count: int) -> None:
        for index, request in enumerate(self._requests if count else []):
            chains, warm_up = self._chains[index], 0 if self.visits else _WARM_UP
            found = list(
                self._sweep.halves(request._replace(visits=count), chains, self._next(), warm_up)
            )
            self._sums[0, index] += count * np.concatenate([one.gradients.mean(0) for one in found])
            self._sums[1, index] += count * np.concatenate(
                [one.responses.mean(0).sum(1) for one in found]
            )
            self._chains[index] = commit(chains, [part for one in found for part in one.update])
        self.visits += count

    def add_hessians(self, pairs: int) -> None:
        for index in [0, 1] * pairs:
            operator = self._sweep.hessian(self._requests[index], self._chains[index], self._next())
            hessian = operator @ np.eye(operator.shape[0])
            self.hessians.append((hessian + hessian.T) / 2)

    def _next(self) -> np.ndarray:
        self._key = next_key(self._key)
        return self._key


def cross_moment(pair: np.ndarray) -> np.ndarray:
    """The rows' mean outer product, without the noise that two replicates do not share."""
    product = pair[0].T @ pair[1] / pair.shape[1]
    return (product + product.T) / 2


def mean_square(pair: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The diagonal of `cross_moment`, and its Monte Carlo standard error."""
    first, second = pair
    return (first * second).mean(0), np.linalg.norm(first**2 - second**2, axis=0) / (2 * len(first))
