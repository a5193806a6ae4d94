"""The normaliser's derivatives from rows that are drawn from the model: ∂θ log Z is the mean of g.

g = ∂θ log p̃ is taken through the marginal, as for the data. A row's score-matching gradient has a
mean of zero under the model, so the part of g that it explains is taken out. While θ stays near,
the same rows serve with importance weights (Geyer and Thompson 1992).
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import softmax

from sm_latent._numbers import as_float, random_key
from sm_latent.data import Row
from sm_latent.estimating.batch import differentiate
from sm_latent.estimating.normaliser import IMPROPER, Blocked, Measured, Normaliser, Pool
from sm_latent.estimating.problem import Linear
from sm_latent.estimating.stats import Request
from sm_latent.integrals import Status, completed

if TYPE_CHECKING:
    from sm_latent.estimating.sweep import Sweep

LEAST = 4096  # Particles. Beyond that, there is one for each visit to each row.
_COPIES = 4  # The fewest for each row, if each has covariates of its own.
_KEPT_SHARE = 0.8  # Of the effective sample size. Below it, new particles are drawn.
_PER_CONTROL = 20  # The fewest particles for each control, whose slopes they must also estimate.
_SECANT_SHARE = 4  # Secants cost two passes for each direction, so they take one particle in 4.
_POOL_CELLS, _CHUNK_CELLS = 1 << 26, 1 << 23  # The most numbers in a pool, and in its gradients.


@dataclass(frozen=True)
class Particles(Normaliser):
    """`controlled` says that the score-matching gradient is valid for this model."""

    controlled: bool
    name = "draws of the model"

    def measure(
        self, sweep: "Sweep", theta: np.ndarray, visits: int, pool: Pool, key: np.ndarray
    ) -> Measured:
        copies = self._copies(visits)
        if len(pool.x) >= copies and _reaches(pool, theta):
            found, share = self._average(sweep, theta, pool, key)
            if share >= _KEPT_SHARE:
                return found
        pool = Pool.empty()._replace(theta=theta, x=self._draw(theta, copies, key))
        return self._average(sweep, theta, pool, key)[0]

    def hessian(
        self, sweep: "Sweep", theta: np.ndarray, basis: np.ndarray, key: np.ndarray
    ) -> np.ndarray:
        """Σ share · (Cov(g) + the mean of ∂²θ log p̃). Two visits keep noise out of the first."""
        x = self._draw(theta, self._copies(_SECANT_SHARE * -(-LEAST // 2 // len(self.c))), key)
        drawn, mean = self._over(sweep, x), None
        g = -drawn.row_gradients(theta, 2, key, basis).reshape(2, *x.shape[:2], -1)
        g = np.nan_to_num(g)
        first, second = (g - g.mean(1, keepdims=True)).reshape(2, drawn.count, -1)
        if sweep.secant:
            # At the maximum, the particles' gradient has the same mean as the rows'.
            own = sweep.unnormalised().row_gradients(theta, 2, key, basis).mean(0)
            mean = self.shares @ own / len(own) if len(own) == len(self.c) else None
            drawn = self._over(sweep, x[: max(len(x) // _SECANT_SHARE, 2)])
        covariance = (
            first.T * np.resize(self._shares, len(first)) @ second / (len(first) - x.shape[1])
        )
        return len(self.c) * (covariance - drawn.rows_hessian(theta, basis, key, mean))

    @property
    def _at(self) -> np.ndarray:
        """The covariates at which to draw."""
        return self.c if self.c.size else self.c[:1]

    @property
    def _shares(self) -> np.ndarray:
        return self.shares if self.c.size else np.ones(1)

    def _copies(self, visits: int) -> int:
        """How many particles to draw at each of those."""
        count, width = len(self._at), self.bound.layout.width
        copies = max(visits * len(self.c), LEAST) // count
        return max(min(copies, _POOL_CELLS // (count * width)), _COPIES)

    def _draw(self, theta: np.ndarray, copies: int, key: np.ndarray) -> np.ndarray:
        bound, c = self.bound, self._at
        empty, counts = bound.empty(c), np.full(len(c), copies)
        x, _, _, status = completed(bound, bound.space.params(theta), empty, counts, int(key[0]))
        if (status == Status.INFINITE).any():
            raise Blocked(IMPROPER)
        if status.any():
            raise Blocked("the weights of its sampler degenerate there")
        return as_float(x.reshape(len(c), copies, -1).swapaxes(0, 1))

    def _average(
        self, sweep: "Sweep", theta: np.ndarray, pool: Pool, key: np.ndarray
    ) -> tuple[Measured, float]:
        """The slopes from a pool, and the share of its particles that their weights are worth."""
        (copies, count, _), size = pool.x.shape, len(theta)
        controlled = self.controlled and copies * count >= _PER_CONTROL * size
        # Weights are normalised within runs of copies, whose gradients can be held at once.
        runs = min(-(-copies * count * size // _CHUNK_CELLS), copies // _COPIES)
        total, square, values, share = 0.0, 0.0, [], 0.0
        for number, own in enumerate(np.array_split(np.arange(copies), runs)):
            drawn = self._over(sweep, pool.x[own])
            value, terms = _terms(drawn, theta, controlled, random_key(*key, number))
            value, terms = value.reshape(len(own), count), terms.reshape(len(own), count, -1)
            # Where log p̃ is not exact, its change since the draws is taken to first order.
            log_weights = terms[..., :size] @ (theta - pool.theta)
            if pool.log_density.size and drawn.exact:
                log_weights = value - pool.log_density[own]
            usable = np.isfinite(log_weights + value + terms[..., :size].sum(2))
            weights = softmax(np.where(usable, log_weights, -np.inf), 0)[..., None]
            terms = np.nan_to_num(terms, copy=False, posinf=0, neginf=0)
            mean = (weights * terms).sum(0)
            deviations = (weights * (terms - mean)).reshape(-1, terms.shape[2])
            total += mean / runs
            square += deviations.T @ deviations * len(own) / (len(own) - 1)
            share += 1 / (weights**2).sum(0).mean() / copies
            values.append(value)
        covariance = square / (runs * count) ** 2
        if not np.isfinite(covariance).all():
            raise Blocked("its gradient is not finite at its own draws")
        residual = _residual(covariance, size)
        if not pool.log_density.size:
            information = covariance[:size, :size] * copies * count
            pool = pool._replace(log_density=np.concatenate(values), information=information)
        linear = Linear(np.zeros((count, 1)), (total @ residual)[:, None], np.zeros((count, 0)))
        noise = residual.T @ covariance @ residual * np.mean(self._shares**2) * len(self.c) ** 2
        return Measured(linear, noise, pool), share

    def _over(self, sweep: "Sweep", x: np.ndarray) -> "Sweep":
        rows = Row(x.reshape(-1, x.shape[-1]), np.tile(self._at, (len(x), 1)))
        return sweep.over(self.bound, rows, np.tile(self._shares, len(x)))


def _terms(
    drawn: "Sweep", theta: np.ndarray, controlled: bool, key: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each particle's log p̃, and its g beside the controls."""
    values, terms, signs = [], [], np.zeros((drawn.size, 0, 1))
    for found in drawn.once(Request(theta, drawn.count, 1, by_row=True), key):
        parts = [-found.gradients[0]]
        if controlled:
            own = differentiate(found.problem.control(), as_float(theta), found.drawn, signs)
            parts.append(np.asarray(own.gradients)[: len(found.rows)])
        values.append(-found.losses[0])
        terms.append(np.hstack(parts))
    return np.concatenate(values), np.concatenate(terms)


def _reaches(pool: Pool, theta: np.ndarray) -> bool:
    """Whether θ is near, as seen from the pool. Seen from a much wider model, a narrow pool is
    nearly a point, and weights of the first order are even however wrong it is."""
    step = theta - pool.theta
    return bool(np.exp(-step @ pool.information @ step) >= _KEPT_SHARE)


def _residual(covariance: np.ndarray, size: int) -> np.ndarray:
    """The map from g and its controls to what least squares on the controls leaves of g."""
    unit = 1 / np.sqrt(np.diag(covariance)[size:].clip(np.finfo(float).tiny))
    own = covariance[size:, size:] * unit * unit[:, None]
    inverse = np.linalg.pinv(own, np.finfo(float).eps ** 0.5, hermitian=True) * unit * unit[:, None]
    return np.vstack([np.eye(size), -inverse @ covariance[size:, :size]])
