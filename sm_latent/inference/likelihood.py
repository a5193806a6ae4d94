"""The derivatives of the negative log-likelihood at one θ, in the form that a sandwich takes."""

from collections.abc import Iterator

import numpy as np

from sm_latent._numbers import float_type
from sm_latent.estimating import Curvature, Request, Sweep, commit
from sm_latent.estimating.sweep import nudged
from sm_latent.inference.findings import has_scores
from sm_latent.inference.replicates import WARM_UP, Replicates, by_row
from sm_latent.likelihood import likelihood_sweeps
from sm_latent.likelihood.hessian import rows_hessian
from sm_latent.likelihood.normaliser import Pool
from sm_latent.likelihood.particles import LEAST

_VISITS = 32  # For each row's own normaliser, whose noise then adds about 1% to an error.


class LikelihoodReplicates(Replicates):
    """The rows' gradients are also the responses. The normaliser is the most exact that works."""

    def __init__(self, sweep: Sweep, theta: np.ndarray, free: np.ndarray, key: np.ndarray) -> None:
        self._theta, self._free, self._key, self.visits = theta, free, key, 0
        visits = max(_VISITS if sweep.bound.layout.given else 1, -(-4 * LEAST // sweep.count))
        settings = sweep.problem.engine, 0, has_scores(sweep.bound)
        for own in likelihood_sweeps(sweep.bound, sweep.table, *settings):
            with np.errstate(all="ignore"):
                found = own.normaliser.slopes(theta, own.rows, visits, Pool.empty(), key)
            if not found.obstacle:
                break
        self._sweep, self._normaliser, self._rows = own, own.normaliser, own.rows
        self.rows, self.exact = own.count, own.exact
        self._slopes = np.empty((self.rows, int(free.sum())))
        self._slopes[own.order] = found.slopes[:, free]
        noise = np.broadcast_to(found.noise, (len(theta),) * 2)[np.ix_(free, free)]
        self.shared_noise = noise * visits * self.rows
        self._requests = [
            Request(at, self.rows, 1, Curvature.GAUSS_NEWTON) for at in (theta, nudged(theta))
        ]
        self._chains = [sweep.new_chains() for _ in range(2)]
        self.gradients = self.responses = np.zeros((2, *self._slopes.shape), float_type())

    @property
    def hessian_cost(self) -> float:
        """Secants take two passes for each direction, over the rows and any particles."""
        return (self.rows + (not self._normaliser.exact) * LEAST) * 2 * self._free.sum()

    def add_visits(self, count: int) -> None:
        share = count / (self.visits + count)
        for index, request in enumerate(self._requests):
            gradients, chains, update = self.gradients[index], self._chains[index], []
            gradients *= 1 - share
            settings = request._replace(visits=count), chains, self._next()
            for rows, found in by_row(self._sweep, *settings, 0 if self.visits else WARM_UP):
                own = found.gradients.mean(0)[:, self._free]
                gradients[rows] += share * (own + self._slopes[rows])
                update += found.update
            self._chains[index] = commit(chains, update)
        self.visits += count

    def hessians(self, basis: np.ndarray) -> Iterator[np.ndarray]:
        whole = np.zeros((len(self._theta), basis.shape[1]))
        whole[self._free] = basis
        sampled = weights = None
        if not self._sweep.problem.exact:
            sampled, weights = np.zeros(len(self._theta)), 1.0
            sampled[self._free] = (self._slopes - self.gradients.mean(0)).mean(0)
        with np.errstate(all="ignore"):
            parts = self._normaliser.hessians(self._theta, self._rows, whole, self._next(), sampled)
        for request, part in zip(self._requests, parts, strict=True):
            hessian = part + rows_hessian(self._sweep, request.theta, whole, self._next(), weights)
            yield ((hessian + hessian.T) / 2).astype(float_type())
