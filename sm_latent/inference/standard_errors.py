"""Standard errors of any quantities of a fit, and the reasons for having none."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from sm_latent._numbers import as_float, random_key
from sm_latent.data import Row
from sm_latent.errors import Finding, ModelError
from sm_latent.estimating import Sweep
from sm_latent.frontends import BoundModel
from sm_latent.inference.estimates import FIXED, Estimates, lengths
from sm_latent.inference.likelihood import LikelihoodReplicates
from sm_latent.inference.quantities import Quantities
from sm_latent.inference.replicates import row_gradients
from sm_latent.inference.sandwich import ROUGH, LinearSandwich, NotFinite, Sandwich, sandwich
from sm_latent.inference.selected import Products, row_slopes, selected_sandwich
from sm_latent.inference.serial import WATCHED, serial_findings
from sm_latent.model.parameters import entry_names
from sm_latent.objectives import Denoising, Likelihood, Objective, ParzenExplicit
from sm_latent.posterior import Engine

PARAMETER_LIMIT = 6000  # Past so many free parameters,
_QUANTITY_LIMIT = 100  # there are errors for so many quantities at a time.
_FEW_PARAMETERS = 500  # Up to here, gradients by row and eigenvalues cost next to nothing.
_GRADIENT_CELLS = 30_000_000  # Rows × parameters. A larger table is thinned.
_SERIAL_ROWS = 5000  # The first of them are checked, if nothing else needs their gradients.
_USELESS = 0.3  # The relative Monte Carlo error past which a standard error is not given.

_EXPLANATIONS = {
    "L1 penalty": "an L1 penalty shrinks and selects them, and the rows are too few, or the "
    "parameters too many, to undo that. The other errors take the zeros as known. For intervals, "
    "fit the chosen model again without the penalty, on new rows.",
    "at its edge": "the optimum is at the edge of a constraint, where errors and tests are not "
    "valid. The other errors take that edge as known. A simpler model may fit as well.",
    "too few rows": "the data hold no more values than there are free parameters.",
    "not finite": "they or the objective have no finite derivatives at the estimate.",
    "no slope": "they are flat at the estimate but not everywhere, so the delta method fails.",
    "not identified": "they can change without changing the density, so the data do not identify "
    "them. Remove the redundancy, for example by fixing a scale or a rotation, or ask `derive` for "
    "a quantity that it leaves unchanged.",
    "no clear curvature": "the objective does not curve upwards there by more than noise and "
    "rounding. They are barely identified, or this is no minimum. Try more rows, "
    'transform="standardize", float64 or `restarts=`.',
    "too noisy": "Monte Carlo noise or rounding swamps them. Fit with more `draws`, `projections` "
    "or noise, or in float64.",
}


@dataclass(frozen=True)
class Solution:
    """An estimate θ, and what its errors depend on. The arrays run over the entries of θ."""

    bound: BoundModel
    theta: np.ndarray
    objective: Objective
    engine: Engine
    rows: int
    averaged: int
    at_edge: np.ndarray
    sparse: np.ndarray
    penalty: Products | None  # By the Hessian of the penalty's smooth part.
    seed: int

    @property
    def dense(self) -> bool:
        """Whether one `sandwich` can serve all quantities."""
        return len(self.theta) <= PARAMETER_LIMIT

    @property
    def free(self) -> np.ndarray:
        return ~self.at_edge & ~(self.sparse & (self.theta == 0))

    def has_rows_for(self, free: np.ndarray) -> bool:
        return self.rows * self.bound.layout.width > free.sum()

    def sandwich(self) -> Sandwich:
        """That of the estimate or, after an L1 penalty, of the debiased one if the rows allow."""
        if self.sparse.any() and self.has_rows_for(~self.at_edge):
            at = self._sandwiches(~self.at_edge, None)
            first, theta = at(self.theta), self.theta.copy()
            axes = sparse.eye_array(first.free.sum(), format="csr")[self.sparse[first.free]]
            if not np.any(list(_failures(first, axes).values()), axis=0).all():
                theta[first.free] += first.step
                visits, first = first.visits, None  # type: ignore[assignment]
                # The step saw only these rows, so its errors are not scaled to the whole table.
                return at(theta).scaled(1, 1 / visits)._replace(debiased=True)
        size = len(self.theta)
        penalty = self.penalty and self.penalty(np.eye(size))[np.ix_(self.free, self.free)]
        return self._to_whole(self._sandwiches(self.free, penalty)(self.theta), self._thinned)

    def selected(self, slopes: np.ndarray) -> Sandwich:
        """One whose entries are the quantities with these slopes."""
        settings = self.theta, self.free, self.penalty or np.zeros_like, slopes, self._key
        return self._to_whole(selected_sandwich(self._sweep, *settings), self._sweep)

    def serial_findings(self) -> list[Finding]:
        """The finding of a `Sandwich` on rows that are not independent, without a Hessian."""
        table, size = self.bound.sample, len(self.theta)
        if not table.dependence.independent:
            return []
        try:
            if isinstance(self.objective, Likelihood):  # Its gradients need the normaliser's.
                return list(self.sandwich().findings)
            sweep = self._sweep.on(table.take(np.arange(min(len(table), _SERIAL_ROWS))))
        except (ModelError, NotFinite):  # A loaded fit may lack the code of its objective.
            return []
        if size <= _FEW_PARAMETERS:
            return serial_findings(row_gradients(sweep, self.theta, self.free, self._key))
        vectors = np.random.default_rng(0).normal(size=(WATCHED // 32, size)) * self.free
        return serial_findings(
            row_slopes(sweep, self.theta, vectors, sweep.new_chains(), self._key)
        )

    def _sandwiches(self, free: np.ndarray, penalty: Any) -> Callable[[np.ndarray], Sandwich]:
        sweep, row = (
            self._thinned,
            Row(*(one[0] for one in self.bound.rows(self.bound.sample, slice(1)))),
        )
        if isinstance(self.objective, Likelihood):
            settings = {"free": free, "penalty": penalty, "key": self._key}
            return partial(sandwich, sweep, replicate=LikelihoodReplicates, **settings)
        if len(free) > _FEW_PARAMETERS and sweep.problem.is_quadratic(as_float(self.theta), row):
            return LinearSandwich(sweep, free, penalty)
        return partial(sandwich, sweep, free=free, penalty=penalty, key=self._key)

    def _to_whole(self, found: Sandwich, sweep: Sweep) -> Sandwich:
        return found.scaled(sweep.count / self.rows, (self.averaged > 0) / max(self.averaged, 1))

    @property
    def _key(self) -> np.ndarray:
        return random_key(self.seed, 4)

    @cached_property
    def _sweep(self) -> Sweep:
        objective = self.objective
        if isinstance(objective, ParzenExplicit):
            # Each of its terms involves every row. Denoising has its optimum, and one row a term.
            objective = Denoising(objective.sigma)
        least = 8 if getattr(objective, "regularization", 0) else 4  # For an unbiased Hessian.
        engine = replace(self.engine, chains=max(self.engine.chains, least))
        return Sweep.of(self.bound, self.bound.sample, objective, engine, self.seed)

    @property
    def _thinned(self) -> Sweep:
        return self._sweep.on(self.bound.sample.subset(_GRADIENT_CELLS // len(self.theta)))


def estimate(
    solution: Solution, quantities: Quantities, dense: Callable[[], Sandwich]
) -> Estimates:
    """The quantities, by the delta method. `dense` gives `solution.sandwich()`, perhaps kept."""
    if not solution.dense and quantities.size > _QUANTITY_LIMIT:
        raise ModelError(
            f"Errors for all parameters are limited to {PARAMETER_LIMIT:,} free ones, and this "
            f"model has {len(solution.theta):,}. Ask `derive` or `test` for up to "
            f'{_QUANTITY_LIMIT} entries at a time, as in fit.derive(lambda p: p["W"][0, :5]).'
        )
    theta, values = solution.theta, quantities.at(solution.theta)[0]
    inside = np.where(solution.at_edge, 0, theta)  # At an edge, slopes are lost in rounding.
    moved_by = partial(quantities.moved_by, inside)
    still = ~moved_by(np.ones(len(theta), bool))
    fixed = still & quantities.constant(theta)
    reasons = {
        "at its edge": moved_by(solution.at_edge) & solution.at_edge.any(),
        "too few rows": ~fixed & (not solution.has_rows_for(solution.free)),
        "no slope": still,
    }
    shrunk = moved_by(solution.sparse) & solution.sparse.any()
    wanted = ~np.any([*reasons.values()], axis=0)
    found = Sandwich(theta, np.zeros(len(theta), bool), np.zeros((0, 0)), np.zeros(0))
    try:
        if solution.dense and wanted.any():
            found = dense()
            theta = found.theta
    except NotFinite:
        reasons["not finite"] = wanted
    jacobian = quantities.slopes(theta, backwards=not solution.dense)
    broken = ~np.isfinite(values + jacobian.sum(1))
    reasons["not finite"] = reasons.get("not finite", False) | broken
    if not found.debiased:
        reasons = {"L1 penalty": shrunk} | reasons
    jacobian = _only(jacobian, wanted := ~np.any([*reasons.values()], axis=0))

    slopes, weights = jacobian[:, found.free], np.zeros(len(theta))
    weights[found.free] = np.diag(found.covariance).clip(1e-300)
    if not solution.dense and wanted.any():
        try:
            found = solution.selected(jacobian[wanted].toarray())
            slopes, weights = sparse.eye_array(len(values), format="csr")[:, wanted], solution.free
        except NotFinite:
            reasons["not finite"] = wanted
    shares = slopes**2 * np.diag(found.covariance).clip(1e-300)
    error = shares @ np.broadcast_to(found.error, shares.shape[1]) / shares.sum(1).clip(1e-300)
    reasons |= _failures(found, slopes) | {"too noisy": ~(error <= _USELESS)}

    names = np.array(entry_names(quantities.like), object)
    notes, findings = np.where(fixed, FIXED, "").astype(object), list(found.findings)
    for note, marked in reasons.items():
        if (marked := marked & (notes == "")).any():
            notes[marked] = note
            message = f"No standard errors for {_some(names[marked])}: {_EXPLANATIONS[note]}"
            findings.append(Finding(note, message))
    known = fixed | (notes == "")
    if (rough := (notes == "") & (error > ROUGH)).any():
        notes[rough] = [f"standard error uncertain by {one:.0%}" for one in error[rough]]
        message = (
            f"Monte Carlo noise leaves the standard errors of {_some(names[rough])} uncertain by "
            f"up to {error[rough].max():.0%}. Fit with more `draws`, `projections` or noise."
        )
        findings.append(Finding("rough errors", message))
    debiased = np.where(known, quantities.at(theta)[0], np.nan) if found.debiased else None
    moves = _moves(jacobian, weights)
    return Estimates(
        quantities, values, debiased, found, slopes, theta, moves, known, notes.tolist(), findings
    )


def stored_estimates(
    solution: Solution, quantities: Quantities, stored: dict[str, Any]
) -> Estimates:
    """The parameters' errors as a file of version 1 holds them, entry by entry."""
    theta, size, known = solution.theta, quantities.size, np.isfinite(stored["monte_carlo"])
    covariance, noise = map(np.nan_to_num, (stored["covariance"], stored["monte_carlo"] ** 2))
    found = Sandwich(
        np.zeros(size), np.ones(size, bool), covariance, np.zeros(size), np.diag(noise)
    )
    moves = _moves(_only(quantities.slopes(theta), known), solution.free)
    values, slopes = quantities.at(theta)[0], sparse.eye_array(size, format="csr")
    findings = [Finding(*pair) for pair in stored["findings"]]
    return Estimates(
        quantities, values, None, found, slopes, theta, moves, known, stored["notes"], findings
    )


def _failures(found: Sandwich, slopes: sparse.csr_array) -> dict[str, np.ndarray]:
    """Which quantities lean on directions in which the sandwich does not hold."""
    kinds = {
        "not identified": (found.flat, found.flat_tolerance),
        "no clear curvature": (found.uncurved, found.uncurved_tolerance),
    }
    return {
        note: lengths(slopes, bad) > lengths(slopes, tolerance)
        if bad.size
        else np.zeros(slopes.shape[0], bool)
        for note, (bad, tolerance) in kinds.items()
    }


def _only(slopes: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    slopes.data[~np.repeat(rows, np.diff(slopes.indptr))] = 0
    slopes.eliminate_zeros()
    return slopes


def _moves(slopes: sparse.csr_array, variances: np.ndarray) -> sparse.csr_array:
    """For each quantity, the step that raises it by 1 and is shortest in θ's standard errors."""
    moves = slopes * variances
    return (moves / (moves * slopes).sum(1).clip(1e-300)[:, None]).tocsr()


def _some(names: np.ndarray) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
