"""The derivatives of the objective at one θ, from two sets of chains that check each other."""

import numpy as np

from sm_latent._numbers import as_float, float_type, random_key
from sm_latent.data import Table
from sm_latent.estimating import Evaluator
from sm_latent.estimating.problem import row_gradients
from sm_latent.frontends import BoundModel
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine

_WARM_UP = 24


class Replicates:
    """Two independent evaluations of the same rows, each a mean over `visits` visits.

    The product of one with the other is free of Monte Carlo noise, and their difference measures
    it. Their θ differ in the last bits, so that rounding error counts as noise too.
    """

    def __init__(
        self,
        bound: BoundModel,
        table: Table,
        objective: Objective,
        engine: Engine,
        theta: np.ndarray,
        seed: int,
    ) -> None:
        rng = np.random.default_rng(random_key(seed, 4))
        self._pair = [Evaluator(bound, table, objective, engine, seed + k) for k in (2, 3)]
        self._pair[1].order = self._pair[0].order
        nudge = 2 * np.finfo(float_type()).eps * rng.choice([-2, -1, 1, 2], len(theta))
        self._points = theta, theta * (1 + nudge)
        self._places = np.arange(len(table))
        self._signs = as_float(rng.choice([-1, 1], (len(table), bound.layout.width)))
        self._sums = np.zeros((2, 2, len(table), len(theta)))
        self.rows, self.exact = len(table), self._pair[0].exact
        self.visits = 0
        self.hessians: list[np.ndarray] = []
        for evaluator in self._pair:
            if evaluator.sampler:
                for _ in evaluator.batches(theta, self._places, _WARM_UP):
                    pass

    @property
    def gradients(self) -> np.ndarray:
        """Each row's gradient, with the axes (replicate, row, entry of θ)."""
        return self._sums[0] / self.visits

    @property
    def responses(self) -> np.ndarray:
        """Likewise, how each row's score along a random direction changes with θ."""
        return self._sums[1] / self.visits

    def add_visits(self, count: int) -> None:
        for index in [0, 1] * count:
            evaluator, theta, start = self._pair[index], self._points[index], 0
            for batch, filled in evaluator.batches(theta, self._places):
                rows = slice(start, start + filled)
                signs = np.resize(self._signs[rows], (evaluator.size, self._signs.shape[1]))
                _, *results = row_gradients(evaluator.problem, as_float(theta), batch, signs)
                self._sums[:, index, rows] += np.asarray(results)[:, :filled]
                start += filled
        self.visits += count

    def add_hessians(self, pairs: int) -> None:
        for index in [0, 1] * pairs:
            self.hessians.append(self._pair[index].hessian(self._points[index], self._places))


def cross_moment(pair: np.ndarray) -> np.ndarray:
    """The rows' mean outer product, without the noise that two replicates do not share."""
    product = pair[0].T @ pair[1] / pair.shape[1]
    return (product + product.T) / 2


def mean_square(pair: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The diagonal of `cross_moment`, and its Monte Carlo standard error."""
    first, second = pair
    return (first * second).mean(0), np.linalg.norm(first**2 - second**2, axis=0) / (2 * len(first))
