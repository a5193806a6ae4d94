"""Standard errors of any quantities of a fit, and the reasons for having none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from sm_latent._linear import root_of
from sm_latent.errors import Finding, ModelError
from sm_latent.inference._shared import TINY, some
from sm_latent.inference.estimates import FIXED, Estimates
from sm_latent.inference.quantities import Quantities
from sm_latent.inference.sandwich import ROUGH, NotFinite, Sandwich
from sm_latent.inference.solution import PARAMETER_LIMIT, Solution
from sm_latent.model.parameters import entry_names

_QUANTITY_LIMIT = 100  # Past `PARAMETER_LIMIT`, there are errors for so many quantities at a time.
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
    "a quantity that it leaves unchanged. High powers of a raw year are redundant too, to within "
    "rounding, unless it is centred first.",
    "no clear curvature": "the objective does not curve upwards there by more than noise and "
    "rounding. They are barely identified, or this is no minimum. Try more rows or `restarts=`.",
    "too noisy": "Monte Carlo noise swamps them. Fit with more `draws`, `projections` or noise.",
}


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
    weights[found.free] = found.variances
    if not solution.dense and wanted.any():
        try:
            found = solution.selected(jacobian[wanted].toarray())
            slopes, weights = sparse.eye_array(len(values), format="csr")[:, wanted], solution.free
        except NotFinite:
            reasons["not finite"] = wanted
    shares = slopes**2 * found.variances
    error = shares @ np.broadcast_to(found.error, shares.shape[1]) / shares.sum(1).clip(TINY)
    reasons |= found.failures(slopes) | {"too noisy": ~(error <= _USELESS)}

    names = np.array(entry_names(quantities.like), object)
    notes, findings = np.where(fixed, FIXED, "").astype(object), list(found.findings)
    for note, marked in reasons.items():
        if (marked := marked & (notes == "")).any():
            notes[marked] = note
            message = f"No standard errors for {some(names[marked])}: {_EXPLANATIONS[note]}"
            findings.append(Finding(note, message))
    known = fixed | (notes == "")
    if (rough := (notes == "") & (error > ROUGH)).any():
        notes[rough] = [f"standard error uncertain by {one:.0%}" for one in error[rough]]
        message = (
            f"Monte Carlo noise leaves the standard errors of {some(names[rough])} uncertain by "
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
    covariance, noise = map(np.nan_to_num, (stored["covariance"], stored["monte_carlo"]))
    root, none = root_of(covariance).T, np.zeros(size)
    found = Sandwich(none, np.ones(size, bool), root, none, np.diag(noise))
    moves = _moves(_only(quantities.slopes(theta), known), solution.free)
    values, slopes = quantities.at(theta)[0], sparse.eye_array(size, format="csr")
    findings = [Finding(*pair) for pair in stored["findings"]]
    return Estimates(
        quantities, values, None, found, slopes, theta, moves, known, stored["notes"], findings
    )


def _only(slopes: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    slopes.data[~np.repeat(rows, np.diff(slopes.indptr))] = 0
    slopes.eliminate_zeros()
    return slopes


def _moves(slopes: sparse.csr_array, variances: np.ndarray) -> sparse.csr_array:
    """For each quantity, the step that raises it by 1 and is shortest in θ's standard errors."""
    moves = slopes * variances
    return (moves / (moves * slopes).sum(1).clip(TINY)[:, None]).tocsr()
