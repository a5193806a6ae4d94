"""The sandwich covariance H⁻¹VH⁻¹ of θ, as a dense matrix.

H is the Hessian of the objective, and V the covariance of the sum of the rows' gradients, which
allows for their dependence.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import eigh, lapack

from sm_latent._numbers import float_type
from sm_latent._progress import counted
from sm_latent.data import RowDependence
from sm_latent.errors import Finding
from sm_latent.estimating import Request, Sweep
from sm_latent.inference.identification import Directions, identify
from sm_latent.inference.replicates import (
    Replicates,
    cross_moment,
    cross_square,
    products,
    row_gradients,
)
from sm_latent.inference.serial import serial_findings

ROUGH = 0.1  # A relative Monte Carlo error of a standard error that is worth a note,
_TARGET = 0.025  # and the one that is aimed for, from each of V and H.
_ROW_VISITS = 100_000  # The budget for each of them, which is four times this while it is rough,
_MOST_REPEATS = 64  # and likewise the most passes over a small table.
_PRODUCTS_A_VISIT = 2  # So many products with the Hessian cost about as much as a visit.
_CONFIRMING_VISITS = 32  # A direction is called flat only once noise is averaged this far.
_UNCURVED_SHARE = 0.01  # Of a quantity's slopes, that may lie along directions with no curvature.
_BLOCK = 512  # Columns that are summed over the rows at a time.
_BATCH_NUMBERS = 1 << 24
_NONE = np.zeros((0, 0))


class Sandwich(NamedTuple):
    """The covariance of the `free` entries of an estimate `theta`, and where it does not hold.

    For a quantity with the slopes j in them it fails if |j·flat| > |j·flat_tolerance|, and
    likewise for the `uncurved` directions. Matrices that are not needed are empty.
    """

    theta: np.ndarray
    free: np.ndarray
    covariance: np.ndarray
    step: np.ndarray  # Newton's, towards the minimum of the objective without its penalty.
    noise: np.ndarray = _NONE  # The covariance that Monte Carlo noise adds.
    error: np.ndarray | float = 0.0  # The relative Monte Carlo error of each standard error.
    flat: np.ndarray = _NONE
    flat_tolerance: np.ndarray = _NONE
    uncurved: np.ndarray = _NONE
    uncurved_tolerance: np.ndarray = _NONE
    df: float = np.inf
    lags: int | None = None
    visits: int = 1  # To a row, of those behind `step`.
    debiased: bool = False  # Whether `theta` is a penalised estimate after its Newton step.
    findings: tuple[Finding, ...] = ()

    def scaled(self, covariance: float, noise: float) -> "Sandwich":
        return self._replace(covariance=self.covariance * covariance, noise=self.noise * noise)


class NotFinite(ArithmeticError):
    """The objective's derivatives are not finite at the estimate."""


def sandwich(
    sweep: Sweep,
    theta: np.ndarray,
    free: np.ndarray,
    penalty: np.ndarray | None,
    key: np.ndarray,
    replicate: Callable[..., Replicates] = Replicates,
) -> Sandwich:
    """For these rows, with the `noise` of one visit to one row. `penalty` is a penalty's Hessian.

    Visits and Hessians are doubled until their noise hardly moves a standard error.
    """
    replicates = replicate(sweep, theta, free, key)
    passes = min(_ROW_VISITS / (2 * replicates.rows), _MOST_REPEATS)
    pairs = min(_PRODUCTS_A_VISIT * _ROW_VISITS / (2 * replicates.rows * free.sum()), passes)
    replicates.add_visits(1 if replicates.exact else 2)
    while True:
        directions = identify(finite(replicates.responses))
        settled = replicates.exact or directions.certain
        if settled or replicates.visits >= min(4 * passes, _CONFIRMING_VISITS):
            break
        replicates.add_visits(replicates.visits)

    basis, held = directions.identified, 0.0
    if penalty is not None:
        basis = np.hstack([basis, _held_by_penalty(directions.flat, finite(penalty))])
        held = basis.T @ penalty @ basis
    hessians: list[np.ndarray] = []
    more = 1
    while True:
        for _ in counted(range(more), "Hessian"):
            hessians += [finite(one) + held for one in replicates.hessians(basis)]
        found, meat, bread = _solve(sweep, replicates, directions, basis, hessians, theta, free)
        bread = max(bread, ROUGH * bool(found.uncurved.size))
        more = len(hessians) // 2 * _is_worth_doubling(bread, len(hessians) / 2 / pairs)
        if len(hessians) == 2 and bread > _TARGET / 5:  # Two can agree roughly by chance.
            more = 1
        visits = replicates.visits * _is_worth_doubling(meat, replicates.visits / passes)
        if replicates.exact or not (more or visits):
            return found
        if visits:
            replicates.add_visits(visits)


def _is_worth_doubling(error: float, spent: float) -> bool:
    return error > _TARGET and 2 * spent <= (4 if error > ROUGH / np.sqrt(2) else 1)


def _solve(
    sweep: Sweep,
    replicates: Replicates,
    directions: Directions,
    basis: np.ndarray,
    hessians: list[np.ndarray],
    theta: np.ndarray,
    free: np.ndarray,
) -> tuple[Sandwich, float, float]:
    """The sandwich, and the largest relative errors that V and H leave in its standard errors."""
    count, rows = len(hessians), replicates.rows
    roots, turns = eigh(sum(one.astype(float) for one in hessians) / count, driver="evd")
    noise = np.std([(one @ turns * turns).sum(0) for one in hessians], 0, ddof=1) / np.sqrt(count)
    curved = roots > 3 * noise + 100 * np.finfo(float_type()).eps
    uncurved, turns, roots = basis @ turns[:, ~curved], turns[:, curved], roots[curved]
    slopes = basis @ turns

    # Each row's Newton step, first in the whitened directions and then in θ.
    steps = np.stack([part @ slopes for part in finite(replicates.gradients)]) / (rows * roots)
    mean = steps.mean(0) @ slopes.T
    dependence = sweep.table.dependence.settled(mean)
    sums = [block_sums(dependence, one) for one in steps]
    inner = cross_moment(*sums)
    if not replicates.exact:  # A product of two replicates need not be positive.
        spreads, axes = eigh(inner, driver="evd")
        inner = axes * spreads.clip(0) @ axes.T
    inner = slopes @ inner
    covariance = inner @ slopes.T
    variance = np.maximum(np.diag(covariance), 1e-150)

    # To first order, a change δH moves a variance by -2 H⁻¹ δH C.
    shifts = np.empty((count, len(slopes)))
    for part in (slice(start, start + _BLOCK) for start in range(0, len(slopes), _BLOCK)):
        left, right = slopes[part] / roots @ turns.T, inner[part] @ turns.T
        shifts[:, part] = [(left @ one * right).sum(1) for one in hessians]
    bread = shifts.std(0, ddof=1) / np.sqrt(count) / variance
    del inner, turns
    overlap = 1 + int(dependence.lags or 0)  # So many windows share each row's noise.
    meat = np.sqrt(overlap * cross_square(*(one @ slopes.T for one in sums))[1])
    meat /= 2 * variance
    visit = _NONE
    if not replicates.exact:
        visit = (steps[0] - steps[1]) @ slopes.T * np.sqrt(rows * replicates.visits / 2)
        visit = visit.T @ visit
        if replicates.shared_noise is not None:
            inverse = slopes / roots @ slopes.T
            visit += inverse @ replicates.shared_noise @ inverse
    found = Sandwich(
        theta,
        free,
        covariance,
        step=-mean.sum(0),
        noise=visit,
        error=np.hypot(meat, bread),
        visits=2 * rows * replicates.visits,
        **describe(dependence, replicates.gradients.mean(0)),
    )
    if directions.flat.size:
        tolerance = directions.identified * directions.tilt
        found = found._replace(flat=directions.flat, flat_tolerance=tolerance)
    if uncurved.size:
        found = found._replace(uncurved=uncurved, uncurved_tolerance=_UNCURVED_SHARE * slopes)
    return found, meat.max(initial=0), bread.max(initial=0)


def _held_by_penalty(flat: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """The flat directions that a penalty curves. Other estimates move with the data along them."""
    flat = flat / np.abs(flat).max(0, initial=0)
    roots, turns = np.linalg.eigh(flat.T @ penalty @ flat)
    axes = flat @ turns
    held = roots > 1e-3 * (np.abs(penalty) @ np.abs(axes) * np.abs(axes)).sum(0)
    return axes[:, held] / np.sqrt(roots[held])


class LinearSandwich:
    """The same for a large objective that is exactly quadratic, at a tenth of the cost.

    Its Hessian is the same at every θ and is zero only along flat directions, so one pivoted
    Cholesky factor gives both those and the inverse.
    """

    def __init__(self, sweep: Sweep, free: np.ndarray, penalty: np.ndarray | None) -> None:
        self._sweep, self._free, size = sweep, free, int(free.sum())
        # The curvature in x drops out of this Hessian, so a batch can take many more rows.
        batch = min(sweep.count, max(_BATCH_NUMBERS // sweep.problem.joint.cost, sweep.size))
        batch = -(-sweep.count // -(-sweep.count // batch))
        request = Request(np.zeros(len(free)), sweep.count)
        operator = replace(sweep, size=batch).hessian(request, None, np.zeros(2, np.uint32))
        hessian = finite(products(operator, free, np.eye(size, dtype=bool)))
        hessian += 0 if penalty is None else finite(penalty)
        diagonal = np.diag(hessian).copy()
        units = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))
        hessian *= units
        hessian *= units[:, None]

        rounding = max(1000 * np.finfo(float_type()).eps, 1e-10)
        factor, pivots, rank, _ = lapack.dpstrf(hessian.T, rounding, overwrite_a=True)
        kept, dropped = pivots[:rank] - 1, pivots[rank:] - 1
        root = np.zeros((size, rank))  # Its square is the inverse, with the dropped entries fixed.
        root[kept] = np.triu(lapack.dtrtri(factor[:rank, :rank])[0]) if rank else 0
        self._flat = np.eye(size)[:, dropped] - root @ factor[:rank, rank:]
        self._flat *= units[:, None] / np.sqrt(rounding)
        root *= units[:, None]
        self._inverse, self._tolerance = root @ root.T, root if rank < size else _NONE

    def __call__(self, theta: np.ndarray) -> Sandwich:
        sweep, key = self._sweep, np.zeros(2, np.uint32)
        gradients = finite(row_gradients(sweep, theta, self._free, key))
        steps = np.empty_like(gradients)
        for start in range(0, len(steps), _BLOCK):
            steps[start : start + _BLOCK] = gradients[start : start + _BLOCK] @ self._inverse
        dependence = sweep.table.dependence.settled(steps)
        sums = block_sums(dependence, steps)
        return Sandwich(
            theta,
            self._free,
            covariance=sums.T @ sums / sweep.count**2,
            step=-steps.mean(0, float),
            flat=self._flat,
            flat_tolerance=self._tolerance,
            **describe(dependence, gradients),
        )


def block_sums(dependence: RowDependence, terms: np.ndarray) -> np.ndarray:
    """`dependence.sums` in double precision, with little memory beside the result."""
    parts = np.split(terms, range(_BLOCK, terms.shape[1], _BLOCK), axis=1)
    return np.hstack([dependence.sums(part.astype(float)) for part in parts])


def describe(dependence: RowDependence, gradients: np.ndarray) -> dict[str, Any]:
    """The fields of a `Sandwich` that follow from the rows' dependence, once that is settled."""
    serial = serial_findings(gradients) if dependence.independent else []
    return {
        "df": float(dependence.degrees_of_freedom(len(gradients))),
        "lags": dependence.lags,
        "findings": (*dependence.findings(), *serial),
    }


def finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise NotFinite
    return values
