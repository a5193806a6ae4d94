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
    "one cluster or row": "they rest on a single cluster or row, so the table cannot show how they "
    "would vary. Merge a rare level with others, or collect more clusters that have it.",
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
    # At an edge, slopes are lost in rounding.
    moved_by = partial(quantities.moved_by, np.where(solution.at_edge, 0, theta))
    still = ~moved_by(np.ones(len(theta), bool))
    notes = np.where(still & quantities.constant(theta), FIXED, "").astype(object)

    def note(reason: str, marked: np.ndarray | bool = True) -> None:
        """A quantity keeps the first reason that it is given."""
        notes[marked & (notes == "")] = reason

    note("at its edge", moved_by(solution.at_edge))
    note("too few rows", not solution.has_rows_for(solution.free))
    note("no slope", still)
    found = Sandwich(theta, np.zeros(len(theta), bool), np.zeros((0, 0)), np.zeros(0))
    try:
        if solution.dense and "" in notes:
            found = dense()
    except NotFinite:
        note("not finite")
    theta = found.theta
    jacobian = quantities.slopes(theta, backwards=not solution.dense)
    note("not finite", ~np.isfinite(values + jacobian.sum(1)))
    if not found.debiased:  # This reason goes before the others.
        notes[moved_by(solution.sparse) & (notes != FIXED)] = "L1 penalty"

    # Quantities that have a note get slopes of zero, whatever theirs were.
    wanted = notes == ""
    spread = sparse.eye_array(len(notes), format="csr")[:, wanted]
    jacobian = spread @ jacobian[wanted]
    slopes, weights = jacobian[:, found.free], np.zeros(len(theta))
    weights[found.free] = found.variances
    try:
        if not solution.dense and "" in notes:
            found = solution.selected(jacobian[wanted].toarray())
            slopes, weights = spread, solution.free
    except NotFinite:
        note("not finite")
    shares = slopes**2 * found.variances
    error = (shares * found.error).sum(1) / shares.sum(1).clip(TINY)
    for reason, marked in found.failures(slopes).items():
        note(reason, marked)
    note("too noisy", ~(error <= _USELESS))

    names, findings = np.array(entry_names(quantities.like), object), list(found.findings)
    for reason, why in _EXPLANATIONS.items():
        if reason in notes:
            message = f"No standard errors for {some(names[notes == reason])}: {why}"
            findings.append(Finding(reason, message))
    known = np.isin(notes, ["", FIXED])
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
        quantities, values, debiased, found, slopes, theta, moves, known, notes, findings
    )


def stored_estimates(
    solution: Solution, quantities: Quantities, stored: dict[str, Any]
) -> Estimates:
    """The parameters' errors as a file of version 1 holds them, entry by entry."""
    theta, size, known = solution.theta, quantities.size, np.isfinite(stored["monte_carlo"])
    covariance, noise = map(np.nan_to_num, (stored["covariance"], stored["monte_carlo"]))
    root, none = root_of(covariance).T, np.zeros(size)
    found = Sandwich(none, np.ones(size, bool), root, none, np.diag(noise))
    moves = _moves(quantities.slopes(theta), solution.free)
    values, slopes = quantities.at(theta)[0], sparse.eye_array(size, format="csr")
    findings = [Finding(*pair) for pair in stored["findings"]]
    return Estimates(
        quantities,
        values,
        None,
        found,
        slopes,
        theta,
        moves,
        known,
        np.array(stored["notes"], object),
        findings,
    )


def _moves(slopes: sparse.csr_array, variances: np.ndarray) -> sparse.csr_array:
    """For each quantity, the step that raises it by 1 and is shortest in θ's standard errors."""
    moves = slopes * variances
    return (moves / (moves * slopes).sum(1).clip(TINY)[:, None]).tocsr()
