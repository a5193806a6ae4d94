"""A normaliser from particles that cover the whole posterior.

They are drawn from the model at several θ, and weighted as draws from the mixture of those models
(Geyer 1994). A posterior from n rows needs about 2,000 n, which are too many for each step of a
sampler. So it gets a small `Pool` of them, whose weights are adjusted until it agrees with all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp, softmax

from sm_latent._jax import compiled
from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.errors import ModelError
from sm_latent.frontends import BoundModel
from sm_latent.integrals import Status, in_batches
from sm_latent.integrals.integrand import batch_size, take
from sm_latent.integrals.views import picked
from sm_latent.model import Joint, Params
from sm_latent.posterior.frame import usable

ANCHORS = 16  # The values of θ at which to draw. Leaving out each in turn shows the noise.
_BATCH, _TINY = 4096, 1e-300
_SETTLED, _MOST_SWEEPS = 1e-5, 200  # Of the anchors' own log normalisers.
_SLACK, _ADJUSTMENTS = 0.02, 3  # What the pool may miss by, in nats, and the Gauss-Newton steps.
_FAULTS = {
    Status.INFINITE: "is infinite at some of its draws. Give the parameters priors or constraints "
    "under which the density always decays",
    Status.IN_DOUBT: "cannot be estimated at some of its draws, as the particles' weights "
    "degenerate there. Narrower priors may keep the posterior from such densities",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pool:
    """Weighted points (row, u, bend), with the axes (distinct covariates, particles, …)."""

    joint: Joint
    points: tuple
    log_weights: Any
    sampled = several_modes = False

    def terms(self, params: Params) -> Array:
        each = jax.vmap(jax.vmap(partial(_value, self.joint, params)))
        return each(*self.points) + self.log_weights

    def log_masses(self, params: Params) -> Array:
        return jax.nn.logsumexp(self.terms(params), 1)

    def values(self, params: Sequence[Params]) -> np.ndarray:
        """The `terms` at each of these, along a last axis, in little memory."""
        flat = jax.tree.map(lambda a: a.reshape(self.log_weights.size, a.shape[2]), self.points)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *params)
        size = batch_size(self.joint.cost * len(params), _BATCH)
        found = in_batches(partial(_values, self.joint, stacked), size, *flat)
        return found.reshape(*self.log_weights.shape, -1) + self.log_weights[..., None]


class Particles:
    """Those of some empty `rows`, whose log normalisers have the factors `counts` in a posterior.

    Each run of the annealer is in one of `ANCHORS` folds. `factors` multiply the weights of the
    `whole`: first for all folds, and then without each one.
    """

    def __init__(self, bound: BoundModel, rows: Row, counts: np.ndarray) -> None:
        self.bound, self.rows, self.counts = bound, rows, counts
        self._runs: list[tuple[Params, tuple, np.ndarray]] = []

    @np.errstate(all="ignore")
    def draw(self, thetas: np.ndarray, size: int, rng: np.random.Generator) -> None:
        """Add so many for each row, in equal parts from the model at each of `thetas`."""
        copies = np.full(len(self.counts), -(-size // len(thetas)))
        for params in map(self.bound.space.params, counted(thetas, "particles")):
            owners, drawn, found = picked(
                rng, self.bound, params, self.rows, copies, int(rng.integers(2**31))
            )
            if found.status.any():
                raise ModelError(f"The posterior's normaliser {_FAULTS[found.status.max()]}.")
            order = np.argsort(owners, kind="stable").reshape(len(copies), -1)
            self._runs.append((params, take(drawn, order), found.values))
        anchors, points, masses = zip(*self._runs, strict=True)
        sizes = np.array([one[1].shape[1] for one in points])
        joined = jax.tree.map(lambda *each: np.hstack(each), *points)
        whole = Pool(self.bound.joint(), joined, np.zeros(joined[1].shape[:2]))
        logs = whole.values(anchors) - np.transpose(masses)[:, None] + np.log(sizes)
        shares, errors = softmax(logs, 2), 0.0
        kept = 1.0 * (np.arange(len(sizes))[:, None] % ANCHORS != np.arange(-1, ANCHORS))
        # The annealer's masses are rough, and the particles themselves tell their ratios better.
        for _ in range(_MOST_SWEEPS):
            self.factors = kept.repeat(sizes, 0) / (shares @ (kept * np.exp(-errors)) + _TINY)
            before, errors = errors, np.log(shares.mT @ self.factors / sizes[:, None])
            errors = errors - errors.mean(1, keepdims=True)
            if not np.abs(errors - before).max() > _SETTLED:
                break
        self.whole = replace(whole, log_weights=-logsumexp(logs, 2))

    def totals(self, params: list[Params]) -> np.ndarray:
        """Their part of the log posterior at each of these, with a column for each of `factors`."""
        found = []
        for start in counted(range(0, len(params), ANCHORS), "weighing"):
            terms = self.whole.values(params[start : start + ANCHORS]).mT
            top = terms.max(2, keepdims=True)
            log_masses = np.log(np.exp(terms - top) @ self.factors) + top
            found.append(np.tensordot(self.counts, log_masses, 1))
        return np.concatenate(found)

    def pool(self, size: int) -> Pool:
        """So many for each row, or all."""
        count = self.factors.shape[1]
        some = np.s_[:, np.random.default_rng(0).permutation(count)[:size]]
        factors = self.factors[..., 0][some] * max(count / size, 1)
        log_weights = self.whole.log_weights[some] + np.log(factors)
        return Pool(self.whole.joint, take(self.whole.points, some), log_weights)

    def adjusted(self, size: int, params: list[Params], totals: np.ndarray) -> Pool:
        """The same, with the least change of its log weights that gives it these `totals`."""
        pool = self.pool(size)
        terms, change = np.moveaxis(pool.values(params), 2, 0), 0 * pool.log_weights
        for _ in range(_ADJUSTMENTS):
            slopes = (softmax(terms + change, 2) * self.counts[:, None]).reshape(len(terms), -1)
            gaps = totals - logsumexp(terms + change, 2) @ self.counts + slopes @ change.ravel()
            gram = slopes @ slopes.T + _SLACK**2 * np.eye(len(terms))
            change = (np.linalg.solve(gram, gaps) @ slopes).reshape(change.shape)
        return replace(pool, log_weights=pool.log_weights + change)


def _value(joint: Joint, params: Params, row: Row, u: Array, bend: Array) -> Array:
    return usable(joint.given(row.c)(params, row.x, u, bend))


@compiled
def _values(joint: Joint, params: Params, *points: Any) -> Array:
    return jax.vmap(lambda params: jax.vmap(partial(_value, joint, params))(*points), 0, 1)(params)
