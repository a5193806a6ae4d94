"""Several densities side by side on the same held-out rows."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sm_latent._numbers import precision
from sm_latent._progress import counted, showing
from sm_latent._types import Lags, PerRow
from sm_latent.data import Layout, Table, parse_table
from sm_latent.data.frames import as_pandas
from sm_latent.density import Density
from sm_latent.density.derivatives import neighbour_ratios, objective_terms
from sm_latent.errors import DataError, ModelError, warn
from sm_latent.frontends import BoundModel
from sm_latent.geometry import Columns, Support
from sm_latent.inference.findings import has_scores
from sm_latent.inference.held_out import Rows, read_held_out
from sm_latent.inference.stein_features import boundary_weights
from sm_latent.inference.total_variation import TotalVariation, draw_samples


class _Measures(NamedTuple):
    """Of one model. The likelihood and the objective have a value for each row or group."""

    name: Hashable
    likelihood: np.ndarray
    shared_error: float  # The normaliser's Monte Carlo error, which no mean over rows shrinks.
    objective: np.ndarray
    distance: TotalVariation
    resampled: np.ndarray  # The distance in each bootstrap sample.


@precision()
def compare(
    fits: Mapping[Hashable, Density],
    held_out: Rows,
    seed: int = 0,
    *,
    clusters: PerRow = None,
    lags: Lags = None,
) -> pd.DataFrame:
    """One row for each fit, best first by the mean log-likelihood of `held_out`.

    `objective` is Hyvärinen's for all, in the data's own units with each column weighted by its
    variance, and `total_variation` is of the kind `"l1"`. For both, lower is better. Beside each
    figure, `_diff` is its difference from the first row, and `_diff_se` is the standard error of
    that paired difference, with Monte Carlo error included. Discrete columns add the neighbours'
    score to `objective`, which is NaN for a model that also has continuous latents.

    The fits may differ in their covariates. Each total variation then looks along those of all.
    If any has groups, a group is the unit of the means. The fits' weights and frequencies count if
    `held_out` has their columns.

    Args:
        fits: A dict from names to fits or densities of the same columns.
        held_out: Rows that none of them was fitted to.
        seed: Fixes the random draws.
        clusters: As in `fit`, for the held-out rows. By default, the column that a fit used.
        lags: Likewise.
    """
    densities = list(fits.values()) if isinstance(fits, Mapping) else []
    if not (densities and all(isinstance(one, Density) for one in densities)):
        raise ModelError(
            "`fits` must be a dict from names to fits or densities, with at least one."
        )
    bounds = [one._bound for one in densities]
    leader = max(densities, key=_design_size)
    first = read_held_out(leader, held_out, clusters, lags)
    dependence = first.unit_dependence

    def like_first(bound: BoundModel) -> Table:
        own = replace(
            parse_table(held_out, bound.layout), kept=first.kept, dependence=first.dependence
        )
        return bound.read(own, missing=True)

    tables = list(map(like_first, bounds))
    if len(tables[0]) < 2:
        raise DataError("A comparison needs at least two held-out rows.")
    # Every model's objective gets the same weights, which are found in the first one's order.
    orders, rows = _column_orders([one.layout for one in bounds], held_out), tables[0].rows()
    columns = Columns.measure(tables[0].sample().typical.rows(), _common_support(bounds, orders))
    weights = columns.spread**2 * boundary_weights(columns, columns.snap(rows))

    def measure(name: Hashable, density: Density, table: Table, order: np.ndarray) -> _Measures:
        likelihood = density._likelihood(table, seed)
        objective = _objective(name, density, table, weights[..., np.argsort(order)], seed)
        samples = draw_samples(density, table, seed, tables)
        for finding in samples.findings:
            warn(finding.message)
        distances = samples.report(seed), samples.resampled(seed)[:, 0]
        values, objective = first.by_unit(likelihood.values), first.by_unit(objective)
        shared_error = likelihood.shared_error * len(table) / len(values)
        return _Measures(name, values, shared_error, objective, *distances)

    with showing("compare", all(one._progress for one in densities)):
        models = list(map(measure, counted(fits, "model"), densities, tables, orders))
    models.sort(key=lambda one: np.nan_to_num(-dependence.mean(one.likelihood), nan=np.inf))

    def figures(own: _Measures) -> dict[str, Any]:
        return {
            "log_likelihood": dependence.mean(own.likelihood),
            "objective": dependence.mean(own.objective),
            "total_variation": own.distance.l1,
        }

    def error_of_mean(gaps: np.ndarray) -> float:
        return np.sqrt(dependence.variance(gaps)) / len(gaps)

    def line(own: _Measures) -> dict[str, float]:
        """Each figure, its difference from the best model's, and the error of that difference."""
        best, cells = models[0], {}
        paired = error_of_mean(own.likelihood - best.likelihood)
        errors = (
            math.hypot(paired, own.shared_error, best.shared_error),
            error_of_mean(own.objective - best.objective),
            np.std(own.resampled - best.resampled, ddof=1),
        )
        for (label, value), error in zip(figures(own).items(), errors, strict=True):
            cells[label] = value
            cells[f"{label}_diff"] = 0.0 if own is best else value - figures(best)[label]
            cells[f"{label}_diff_se"] = 0.0 if own is best else error
        return cells | {"total_variation_floor": own.distance.l1_floor}

    names = pd.Index([one.name for one in models], name="model", tupleize_cols=False)
    with np.errstate(invalid="ignore"):
        return pd.DataFrame(map(line, models), names)


def _design_size(density: Density) -> tuple[bool, int]:
    """The fit that knows most of how the rows were collected reads the held-out ones for all."""
    own = density._bound.sample.dependence
    return density._bound.grouped, len(own.columns) + (not own.independent)


def _column_orders(layouts: list[Layout], held_out: Rows) -> list[np.ndarray]:
    """For each fit, where it keeps each column of the first."""
    source = as_pandas(held_out)
    if isinstance(source, pd.DataFrame):  # A fit to an array takes its columns by position.
        keys = [list(one.labels or source.columns[list(one.keys)]) for one in layouts]
        if len(set(map(frozenset, keys))) > 1:
            raise DataError(f"The fits have different columns, so they cannot be compared: {keys}.")
        return [np.array([own.index(key) for key in keys[0]]) for own in keys]
    kinds = {(bool(one.labels), *one.keys) for one in layouts}
    if len(kinds) > len({bool(one.labels) for one in layouts}):
        raise DataError(
            "The fits have different columns, or order them differently. Give `held_out` as a "
            "DataFrame."
        )
    return [np.arange(one.width) for one in layouts]


def _common_support(bounds: list[BoundModel], orders: list[np.ndarray]) -> Support:
    """The region, in the user's units, inside every model's boundaries."""
    first, parts = bounds[0].columns.support, []
    for bound, order in zip(bounds, orders, strict=True):
        own = bound.columns.support
        # Numbered in the order of their first columns, the same blocks get the same numbers.
        regrouped = pd.factorize(own.block[order])[0] != pd.factorize(first.block)[0]
        for column in order[(own.kind[order] != first.kind) | regrouped]:
            raise ModelError(
                f"The fits give {bound.layout.describe(column)} different kinds of support, so "
                "their likelihoods are in different units and cannot be compared."
            )
        parts.append([*bound.ends[:, order], own.circular[order]])
    lower, upper, circular = np.stack(parts, axis=1)
    return replace(first, lower=lower.max(0), upper=upper.min(0), circular=circular.all(0))


def _objective(
    name: Hashable, density: Density, table: Table, weights: np.ndarray, seed: int
) -> np.ndarray:
    """Σ h(½s² + c) + s ∂h for each row, in the user's units, and its neighbours' score."""
    if density._bound.description.atomic:
        return np.full(len(table), np.nan)
    if not has_scores(density._bound):
        warn(f"Model {name!r} has a kink in x, where the objective loses a term, so it is NaN.")
        return np.full(len(table), np.nan)
    bound, given = density._bound, density._given(table, seed)
    units, rows, (h, divergence) = bound.units, table.rows(), weights
    near = np.zeros(len(table))
    if bound.columns.discrete.any():
        # Draws give no unbiased ratio of marginals.
        if bound.joint().size or bound.description.shared or np.isnan(rows[:, bound.filled]).any():
            return near + np.nan
        for places, ratios in neighbour_ratios(given):
            near[places] = np.logaddexp(ratios[:, 0], 0).sum(1)
    terms = density._cells(table, lambda own, wide: objective_terms(own._given(wide, seed)))
    score, square, curvature = terms
    # In a logged column, the volume adds -scale to the score in y, and y bends in x.
    shift, stretch = units.logged * units.scale, units.slope(rows)
    inside = (square - 2 * shift * score + shift**2) / 2 + curvature - shift * (score - shift)
    terms = h * stretch**2 * inside + divergence * stretch * (score - shift)
    return np.where(np.isnan(rows), 0, terms).sum(1) + near
