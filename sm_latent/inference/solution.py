"""An estimate, and the directions of θ in which its sandwich is taken."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from sm_latent._linear import conjugate_gradients, root_of
from sm_latent._numbers import random_key, resolution
from sm_latent._progress import counted
from sm_latent.data import Table
from sm_latent.errors import Finding, ModelError
from sm_latent.estimating import Products, Request, Stats, Sweep
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings import has_scores
from sm_latent.inference.sandwich import (
    ROW_VISITS,
    NotFinite,
    Sandwich,
    Span,
    finite,
    normal_approximation,
    sandwich,
)
from sm_latent.inference.serial import WATCHED, serial_findings
from sm_latent.objectives import Denoising, Objective, ParzenExplicit
from sm_latent.posterior import Engine
from sm_latent.solvers.directions import find_directions, sizes_of

PARAMETER_LIMIT = 6000  # Past so many free parameters, errors are for chosen quantities only.
_SERIAL_ROWS = 5000  # The first of them are checked, if nothing else needs their gradients.
_FLAT_VISITS = 4, 16  # To each row, to tell flat directions from noisy ones: the fewest and most.
# Noise tilts a flat direction towards each of the others by about 1 / √(2 · rows), for up to a
# thousand rows that count. A quantity is not identified if it leans on it five times as much.
_TILT, _TILT_ROWS = 5, 1000
_RESIDUAL, _PRODUCTS = 1e-10, 1000  # What a solve for one quantity leaves, and the most it takes.
_POLISHES, _STEADY = 12, 0.02  # Newton's steps, until one changes no variance by this share.
_SUBSET = Finding(
    "subset",
    "These standard errors come from a random subset of the rows, as the whole table is not at "
    "hand. They can be far off for a parameter that rests on rare or outlying rows. For errors "
    "from every row, fit again in one process with `init=fit.params`.",
)


@dataclass(frozen=True)
class Solution:
    """An estimate θ from so many `rows`, of which `table` has all or a random subset.

    The arrays run over the entries of θ.
    """

    bound: BoundModel
    table: Table
    theta: np.ndarray
    objective: Objective
    engine: Engine
    rows: int
    averaged: int
    at_edge: np.ndarray
    sparse: np.ndarray
    penalty: Products | None  # By the Hessian of the penalty's smooth part.
    seed: int
    converged: bool

    @property
    def dense(self) -> bool:
        """Whether one `sandwich` can serve all quantities."""
        return len(self.theta) <= PARAMETER_LIMIT

    @property
    def free(self) -> np.ndarray:
        return ~self.at_edge & ~(self.sparse & (self.theta == 0))

    def has_rows_for(self, free: np.ndarray) -> bool:
        return bool(self.bound.prior) or self.rows * self.bound.layout.width > free.sum()

    def sandwich(self) -> Sandwich:
        """That of the estimate or, after an L1 penalty, of the debiased one if the rows allow."""
        if self.sparse.any() and self.has_rows_for(~self.at_edge):
            first, theta = self._whole(self.theta, ~self.at_edge, None), self.theta.copy()
            axes = sparse.eye_array(first.free.sum(), format="csr")[self.sparse[first.free]]
            if not np.any(list(first.failures(axes).values()), axis=0).all():
                theta[first.free] += first.step
                # The step saw only these rows, so its errors are not scaled to the whole table.
                found = self._whole(theta, ~self.at_edge, None).scaled(1, 1 / first.visits)
                return found._replace(debiased=True)
        found = self._whole(self.theta, self.free, self.penalty)
        rough = self.averaged or self._sweep.kinked
        if self.converged and not (rough or self.penalty or self.sparse.any() or self.bound.prior):
            # Flat directions turn with θ, and quantities are taken at the estimate.
            found = self._polished(found)._replace(
                theta=self.theta, flat=found.flat, flat_tolerance=found.flat_tolerance
            )
        return self._scaled(found)

    def selected(self, slopes: np.ndarray) -> Sandwich:
        """One whose entries are the quantities with these slopes j. It needs only each H⁻¹j.

        A quantity that is not identified has no such solution, and counts as uncurved.
        """
        (sweep, stats), penalty = self._measured(self.theta), self.penalty or np.zeros_like
        hessian = sweep.hessian(Request(self.theta, sweep.count), self._key).matvec
        weights = self.free / sizes_of(stats, sweep.reach(self.theta)) ** 2

        def solve(target: np.ndarray) -> np.ndarray:
            size = np.sqrt(weights @ target**2)
            flat = (size / resolution()) ** 2  # The least j·H⁻¹j along a flat direction.
            found, done = conjugate_gradients(
                lambda vector: finite(hessian(vector)) + penalty(vector),
                lambda residual: weights * residual,
                target,
                lambda x, residual: residual < _RESIDUAL * size or x @ target > flat,
                _PRODUCTS,
            )
            return found / np.sqrt(found @ target) if done and found @ target < flat else 0 * found

        basis = np.transpose([solve(one) for one in counted(slopes, "quantity")])
        basis = basis[:, solved := basis.any(0)]
        span = Span(basis, slopes @ basis, basis.T @ _each(penalty, basis))
        found, none = (
            self._covariance(sweep, self.theta, stats, span, self._key),
            np.zeros(len(slopes)),
        )
        unsolved = np.eye(len(slopes))[:, ~solved]
        return self._scaled(
            found._replace(theta=none, uncurved=unsolved, uncurved_tolerance=none[:, None])
        )

    def serial_findings(self) -> list[Finding]:
        """The finding of a `Sandwich` on rows that are not independent, without a Hessian."""
        table, size = self.table, len(self.theta)
        if not table.dependence.independent:
            return []
        first = replace(self, table=table.take(np.arange(min(len(table), _SERIAL_ROWS))))
        try:
            sweep = first._measured(self.theta)[0]
        except (ModelError, NotFinite):  # A loaded fit may lack the code of its objective.
            return []
        watched = np.flatnonzero(self.free)[:: -(-size // WATCHED)]
        basis = np.equal.outer(np.arange(size), watched)
        return serial_findings(
            sweep.row_gradients(self.theta, 1 if sweep.exact else 4, self._key, basis).mean(0)
        )

    def _whole(self, theta: np.ndarray, free: np.ndarray, penalty: Products | None) -> Sandwich:
        """That of all `free` entries, along every direction that the data or the penalty hold."""
        sweep, stats = self._measured(theta)
        sizes, held = sizes_of(stats, sweep.reach(theta)), 0.0
        basis = (own := find_directions(stats, sizes, free)).determined
        if penalty:  # Other estimates move with the data along flat directions that it curves.
            hessian = finite(_each(penalty, np.eye(len(theta))))
            roots = stats.roots._replace(penalty=root_of(hessian))
            basis = (both := find_directions(stats._replace(roots=roots), sizes, free)).determined
            held, own = basis.T @ hessian @ basis, both if self.bound.prior else own
        found = self._covariance(sweep, theta, stats, Span(basis, basis[free], held), self._key)
        if (flat := own.flat).size:
            tilt = _TILT * np.sqrt(flat.shape[1] / (2 * min(stats.rows, _TILT_ROWS)))
            found = found._replace(flat=flat[free], flat_tolerance=tilt * own.determined[free])
        subset = [_SUBSET] * (self.table.total < self.rows)
        return found._replace(free=free, findings=(*found.findings, *subset))

    def _polished(self, found: Sandwich) -> Sandwich:
        """That at the minimum itself, which Newton's steps reach if nothing is sampled.

        H holds the gradient that is left, times the curvature of the parameters' form. In a
        narrow curved valley, a hundredth of a standard error is enough to swamp the rest of it.
        """
        partial = self.table.total < self.rows  # A subset of the rows has another minimum.
        for _ in range(_POLISHES):
            if partial or (np.abs(found.step) <= resolution() * np.sqrt(found.variances)).all():
                return found
            before, theta = found.variances, found.theta.copy()
            theta[found.free] += found.step
            found = self._whole(theta, found.free, None)
            if np.allclose(found.variances, before, _STEADY, 0):
                return found
        return found._replace(uncurved=np.eye(len(before)), uncurved_tolerance=found.root[:0])

    def _scaled(self, found: Sandwich) -> Sandwich:
        return found.scaled(
            self.table.total / self.rows, (self.averaged > 0) / max(self.averaged, 1)
        )

    def _measured(self, theta: np.ndarray) -> tuple[Sweep, Stats]:
        """All rows at θ."""
        sweep = self._sweep
        visits = 1 if sweep.exact else int(np.clip(4 * ROW_VISITS // sweep.count, *_FLAT_VISITS))
        request = Request(theta, sweep.count, visits, by_row=True)
        if not (stats := sweep.measure(request, sweep.new_state(), self._key)[0]).finite:
            raise NotFinite
        return sweep, stats

    @property
    def _covariance(self) -> Callable[..., Sandwich]:
        return normal_approximation if self.bound.prior else sandwich

    @property
    def _key(self) -> np.ndarray:
        return random_key(self.seed, 4)

    @cached_property
    def _sweep(self) -> Sweep:
        bound, objective = self.bound, self.objective
        if isinstance(objective, ParzenExplicit):
            # Each of its terms involves every row. Denoising has its optimum, and one row a term.
            objective = Denoising(objective.sigma)
        least = 8 if getattr(objective, "regularization", 0) else 4  # For an unbiased Hessian.
        engine = replace(self.engine, chains=max(self.engine.chains, least))
        settings = bound, self.table, objective, engine, self.seed
        sweep = Sweep.at(self.theta, *settings, dense=self.dense)
        return replace(
            sweep,
            controlled=sweep.method.drawn and has_scores(bound, self.theta),
            kinked=sweep.general.likelihood and bool(bound.along("theta").near(self.theta)),
        )


def _each(times: Products, columns: np.ndarray) -> np.ndarray:
    return np.reshape([times(one) for one in columns.T], columns.T.shape).T
