"""The normaliser's derivatives from rows that are drawn from the model: ∂θ log Z is the mean of g.

g = ∂θ log p̃ is taken through the marginal, as for the data. A row's score-matching gradient has a
mean of zero under the model, so the part of g that it explains is taken out. While θ stays near,
the same rows serve with importance weights (Geyer and Thompson 1992).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from sm_latent._numbers import as_float, random_key
from sm_latent.data import Row
from sm_latent.estimating import Problem, Request, Sweep
from sm_latent.estimating.batch import differentiate
from sm_latent.likelihood.hessian import rows_hessian
from sm_latent.likelihood.normaliser import IMPROPER, Normaliser, Pool, Slopes
from sm_latent.sampling.conditional import INFINITE, SOUND, Conditional
from sm_latent.sampling.model_sampler import ModelSampler

LEAST = 4096  # Particles. Beyond that, there is one for each visit to each row.
_COPIES = 4  # The fewest for each row, if each has covariates of its own.
_RUNS = 8  # The fewest whose scatter is believed.
_KEPT_SHARE = 0.8  # Of the effective sample size. Below it, new particles are drawn.
_PER_CONTROL = 20  # The fewest particles for each control, whose slopes they must also estimate.
_SECANT_SHARE = 4  # Secants cost two passes for each direction, so they take one particle in 4.
_POOL_CELLS, _CHUNK_CELLS = 1 << 26, 1 << 23  # The most numbers in a pool, and in its gradients.
_UNRELIABLE = "independent runs of its sampler disagree there"


class _Undrawn(Exception):
    """The model cannot be sampled. The message is the obstacle."""


@dataclass(frozen=True)
class _Drawn(Sweep):
    """A sweep over `rows`, which are in the model's units and keep their order."""

    rows: Row

    def places(self, rows: int) -> np.ndarray:
        return np.arange(rows)

    def rows_at(self, places: np.ndarray) -> Row:
        return Row(*(part[places] for part in self.rows))

    def signs(self, places: np.ndarray) -> np.ndarray:
        return without_directions(super().signs(places))


def without_directions(signs: np.ndarray) -> np.ndarray:
    """Signs that ask for each row's gradient, and for no response of its score."""
    return signs[:, :0]


@dataclass(frozen=True)
class Particles(Normaliser):
    """`sweep` has the likelihood's problem for complete rows, and `control` score matching's."""

    sweep: Sweep
    control: Problem | None

    name = "draws of the model"
    exact = False

    def slopes(
        self, theta: np.ndarray, rows: Row, visits: int, pool: Pool, key: np.ndarray
    ) -> Slopes:
        c, copies = self._plan(rows, visits)
        if pool.x.size >= copies * len(c) * rows.x.shape[1] and _reaches(pool, theta):
            found, share = self._average(theta, c, pool, key)
            if share >= _KEPT_SHARE:
                return found
        try:
            x = self._draw(theta, c, copies, key)
        except _Undrawn as obstacle:
            return Slopes.blocked(theta, str(obstacle))
        return self._average(theta, c, Pool.empty()._replace(theta=theta, x=x), key)[0]

    def hessians(
        self, theta: np.ndarray, rows: Row, basis: np.ndarray, key: np.ndarray, sampled: Any
    ) -> list[np.ndarray]:
        """Cov(g) + the mean of ∂²θ log p̃. Two visits to a particle keep noise out of the first."""
        c, copies = self._plan(rows, 2 * _SECANT_SHARE * -(-LEAST // 2 // len(rows.x)))
        try:
            x = self._draw(theta, c, copies, key)
        except _Undrawn:
            return [np.full((basis.shape[1],) * 2, np.nan)] * 2
        found = []
        for number, runs in enumerate(np.array_split(x, 2)):
            half, own = runs.swapaxes(0, 1).reshape(-1, *x.shape[2:]), random_key(*key, number)
            sweep = self._over(half, c)
            request = Request(theta, sweep.count, 2, by_row=True)
            g = np.hstack([one.gradients for one in sweep.once(request, own)])
            g = np.nan_to_num(-g @ basis).reshape(2, *half.shape[:2], -1)
            first, second = (g - g.mean(1, keepdims=True)).reshape(2, sweep.count, -1)
            weights = None
            if sampled is not None:
                few = max(len(half) // _SECANT_SHARE, 2)
                sweep = self._over(half[:few], c)
                weights = _calibrated(g[:, :few].mean(0), sampled @ basis)
            covariance = first.T @ second / (len(first) - len(c))
            found.append(covariance - rows_hessian(sweep, theta, basis, own, weights))
        return found

    def _plan(self, rows: Row, visits: int) -> tuple[np.ndarray, int]:
        """The covariates at which to draw, and how many particles at each."""
        c = rows.c if rows.c.size else rows.c[:1]
        copies = max(visits * len(rows.x), LEAST, _COPIES * len(c)) // len(c)
        return c, min(copies, max(_POOL_CELLS // (len(c) * rows.x.shape[1]), _COPIES))

    def _draw(self, theta: np.ndarray, c: np.ndarray, copies: int, key: np.ndarray) -> np.ndarray:
        """At least so many rows at each of `c`, in independent runs."""
        bound, seed = self.sweep.bound, int(key[0])
        params = bound.space.params(theta)
        if not c.size:
            sampler = ModelSampler(bound, params, seed)
            if sampler.report.problem:
                raise _Undrawn(IMPROPER if sampler.report.escaped else _UNRELIABLE)
            return as_float(sampler.draws_by_run(copies)[:, :, None])
        each = max(min(copies // _RUNS, LEAST // len(c)), _COPIES)
        runs = -(-copies // each)
        draws, _, status = Conditional(bound, params, seed).predict(c, runs * each, means=False)
        if (status != SOUND).any():
            raise _Undrawn(IMPROPER if (status == INFINITE).any() else _UNRELIABLE)
        return bound.encode(draws).reshape(runs, each, *draws.shape[1:])

    def _average(
        self, theta: np.ndarray, c: np.ndarray, pool: Pool, key: np.ndarray
    ) -> tuple[Slopes, float]:
        """The slopes from a pool, and the share of its particles that their weights are worth."""
        (runs, copies, _, _), size = pool.x.shape, len(theta)
        count = runs * copies * len(c)
        controlled = self.control is not None and count >= _PER_CONTROL * size
        total, square, means, values, share = 0.0, 0.0, [], [], 0.0
        for run, (value, terms) in enumerate(self._runs(theta, c, pool.x, controlled, key)):
            # Where log p̃ is not exact, its change since the draws is taken to first order.
            log_weights = terms[..., :size] @ (theta - pool.theta)
            if pool.log_density.size and self.sweep.problem.exact:
                log_weights = value - pool.log_density[run]
            usable = np.isfinite(log_weights + value + terms[..., :size].sum(2))
            weights = softmax(np.where(usable, log_weights, -np.inf), 0)[..., None]
            terms = np.nan_to_num(terms, posinf=0, neginf=0)
            mean = (weights * terms).sum(0)
            deviations = (weights * (terms - mean)).reshape(-1, terms.shape[2])
            total, square = total + mean, square + deviations.T @ deviations
            share += 1 / (copies * (weights**2).sum(0).mean()) / runs
            means.append(mean.mean(0))
            values.append(value)
        covariance = square * copies / (copies - 1) / (runs * len(c)) ** 2
        if not np.isfinite(covariance).all():
            return Slopes.blocked(theta, "its gradient is not finite at its own draws"), 0.0
        residual = _residual(covariance, size)
        noise = _inflated(residual.T @ covariance @ residual, np.array(means) @ residual)
        if not pool.log_density.size:
            information = covariance[:size, :size] * count
            pool = pool._replace(log_density=as_float(np.array(values)), information=information)
        return Slopes(total / runs @ residual, None, noise, pool), share

    def _runs(
        self, theta: np.ndarray, c: np.ndarray, x: np.ndarray, controlled: bool, key: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each run, log p̃ and then g beside the controls, with the axes (copies, c, …)."""
        chunks = min(-(-x[..., 0].size * len(theta) // _CHUNK_CELLS), len(x))
        for number, chunk in enumerate(np.array_split(x, chunks)):
            sweep, values, terms = self._over(chunk, c), [], []
            request = Request(theta, sweep.count, 1, by_row=True)
            for found in sweep.once(request, random_key(*key, number)):
                parts = [-found.gradients[0]]
                if controlled and self.control:
                    signs = self.sweep.signs(np.arange(1))
                    own = differentiate(self.control, as_float(theta), found.drawn, signs)
                    parts.append(np.asarray(own.gradients)[: len(parts[0])])
                values.append(-found.losses[0])
                terms.append(np.hstack(parts))
            shape = chunk.shape[:3]
            values, terms = np.concatenate(values), np.concatenate(terms)  # type: ignore[assignment]
            yield from zip(np.reshape(values, shape), np.reshape(terms, (*shape, -1)), strict=True)

    def _over(self, x: np.ndarray, c: np.ndarray) -> _Drawn:
        x = x.reshape(-1, x.shape[-1])
        rows = Row(x, np.tile(c, (len(x) // len(c), 1)))
        fields: dict[str, Any] = vars(self.sweep) | {"count": len(x), "rows": rows}
        return _Drawn(**fields)


def _reaches(pool: Pool, theta: np.ndarray) -> bool:
    """Whether θ is near, as seen from the pool. Seen from a much wider model, a narrow pool is
    nearly a point, and weights of the first order are even however wrong it is."""
    step = theta - pool.theta
    return bool(np.exp(-step @ pool.information @ step) >= _KEPT_SHARE)


def _calibrated(g: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Weights near 1 under which the particles' g has the rows' `mean`, as at the maximum.

    Most of the scatter of ∂²θ log p̃ is linear in g, and then cancels (Deville and Särndal 1992).
    """
    centred = (g - g.mean(0)).reshape(-1, g.shape[2])
    return 1 + np.linalg.lstsq(centred.T, (mean - g.mean((0, 1))) * len(centred))[0]


def _residual(covariance: np.ndarray, size: int) -> np.ndarray:
    """The map from g and its controls to what least squares on the controls leaves of g."""
    unit = 1 / np.sqrt(np.diag(covariance)[size:].clip(1e-300))
    own = covariance[size:, size:] * unit * unit[:, None]
    inverse = np.linalg.pinv(own, 1e-8, hermitian=True) * unit * unit[:, None]
    return np.vstack([np.eye(size), -inverse @ covariance[size:, :size]])


def _inflated(covariance: np.ndarray, means: np.ndarray) -> np.ndarray:
    """That of independent particles, raised along the axes on which the runs' `means` vary more."""
    if len(means) < _RUNS:
        return covariance
    unit = 1 / np.sqrt(np.diag(covariance).clip(1e-300))
    whole, between = (one * unit * unit[:, None] for one in (covariance, _scatter(means)))
    roots, axes = np.linalg.eigh(whole)
    roots = np.maximum(roots, (between @ axes * axes).sum(0))
    return axes * roots @ axes.T / unit / unit[:, None]


def _scatter(means: np.ndarray) -> np.ndarray:
    return np.atleast_2d(np.cov(means.T)) / len(means)
