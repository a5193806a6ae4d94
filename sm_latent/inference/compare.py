"""Several densities side by side on the same held-out rows."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sm_latent._numbers import precision
from sm_latent._progress import counted, showing
from sm_latent.data import Table
from sm_latent.data.frames import as_pandas
from sm_latent.errors import DataError, ModelError, warn
from sm_latent.geometry import Columns, Support
from sm_latent.inference.findings import kinks
from sm_latent.inference.held_out import read_held_out
from sm_latent.inference.stein import boundary_weights
from sm_latent.inference.total_variation import draw_samples
from sm_latent.density import Density
from sm_latent.density.derivatives import neighbour_ratios, objective_terms


@precision()
def compare(
    fits: Mapping[Hashable, Density],
    held_out: Any,
    seed: int = 0,
    *,
    clusters: Any = None,
    lags: Any = None,
) -> pd.DataFrame:
    """One row for each fit, best first by the mean log-likelihood of `held_out`.

    `objective` is Hyvärinen's for all, in the data's own units with each column weighted by its
    variance, and `total_variation` is of the kind `"l1"`. For both, lower is better. Beside each
    figure, `_diff` is its difference from the first row, and `_diff_se` is the standard error of
    that paired difference, with Monte Carlo error included. Discrete columns add the neighbours'
    score to `objective`, which is NaN for a model that also has continuous latents.

    The fits may differ in their covariates. Each total variation then looks along those of all.

    Args:
        fits: A dict from names to fits or densities of the same columns.
        held_out: Rows that none of them was fitted to.
        seed: Fixes the random draws.
        clusters: As in `fit`, for the held-out rows. By default, the column that a fit used.
        lags: Likewise.
    """
    if not (
        isinstance(fits, Mapping)
        and fits
        and all(isinstance(one, Density) for one in fits.values())
    ):
        raise ModelError(
            "`fits` must be a dict from names to fits or densities, with at least one."
        )
    leader = min(fits.values(), key=lambda one: one._bound.sample.dependence.independent)
    dependence = read_held_out(leader, held_out, clusters, lags).dependence
    tables = {
        name: replace(one._bound.read(held_out, missing=True), dependence=dependence)
        for name, one in fits.items()
    }
    orders, first = _column_orders(fits, held_out), next(iter(fits))
    rows = tables[first].rows()[:, orders[first]]
    if len(rows) < 2:
        raise DataError("A comparison needs at least two held-out rows.")
    support = _common_support([(fits[name], orders[name]) for name in fits])
    columns = Columns.measure(rows, support)
    rows = columns.snap(rows)
    weights = [columns.spread**2 * part for part in boundary_weights(columns, rows)]

    likelihoods, objectives, reports, resampled = {}, {}, {}, {}
    with showing("compare", all(one._progress for one in fits.values())):
        for name, density in counted(fits.items(), "model"):
            likelihoods[name] = density._likelihood(tables[name], seed)
            own = [part[:, np.argsort(orders[name])] for part in weights]
            objectives[name] = _objective(name, density, tables[name], own, seed)
            samples = draw_samples(density, tables[name], seed, list(tables.values()))
            reports[name], resampled[name] = samples.report(seed), samples.resampled(seed).l1
            for finding in samples.findings:
                warn(finding.message)

    def error_of_mean(gaps: np.ndarray) -> float:
        return np.sqrt(dependence.variance(gaps)) / len(gaps)

    def line(name: Hashable) -> dict[str, tuple[float, float]]:
        """Each figure, and the error of its difference from the best model's."""
        mine, other = likelihoods[name], likelihoods[best]
        errors = error_of_mean(mine.values - other.values), mine.shared_error, other.shared_error
        return {
            "log_likelihood": (mine.values.mean(), math.hypot(*errors)),
            "objective": (
                objectives[name].mean(),
                error_of_mean(objectives[name] - objectives[best]),
            ),
            "total_variation": (
                reports[name].l1,
                np.std(resampled[name] - resampled[best], ddof=1),
            ),
        }

    ranked = sorted(
        fits, key=lambda name: np.nan_to_num(-likelihoods[name].values.mean(), nan=np.inf)
    )
    best, table = ranked[0], {}
    with np.errstate(invalid="ignore"):
        lines = [line(name) for name in ranked]
        for label in lines[0]:
            values, errors = np.transpose([one[label] for one in lines])
            table[label] = values
            table[f"{label}_diff"] = np.append(0, values[1:] - values[0])
            table[f"{label}_diff_se"] = np.append(0, errors[1:])
    table["total_variation_floor"] = [reports[name].l1_floor for name in ranked]
    return pd.DataFrame(table, pd.Index(ranked, name="model", tupleize_cols=False))


def _column_orders(fits: Mapping[Hashable, Density], held_out: Any) -> dict[Hashable, np.ndarray]:
    """For each fit, where it keeps each column of one common order."""
    labels = {name: one._bound.layout.labels for name, one in fits.items()}
    named = {one for one in labels.values() if one}
    layouts, source = [one._bound.layout for one in fits.values()], as_pandas(held_out)
    unnamed = {tuple(one.keys) for one in layouts if not one.labels}
    if len({frozenset(one) for one in named}) > 1 or len(unnamed) > 1:
        keys = {name: list(one.keys) for name, one in zip(fits, layouts, strict=True)}
        raise DataError(f"The fits have different columns, so they cannot be compared: {keys}.")
    if len(named) > 1 and not isinstance(source, pd.DataFrame):
        raise DataError("The fits order their columns differently. Give `held_out` as a DataFrame.")
    width, common = layouts[0].width, next(iter(named), ())
    if named and unnamed and isinstance(source, pd.DataFrame):
        if set(positional := tuple(source.columns[list(*unnamed)])) != set(common):
            raise DataError(
                f"The fits have different columns: {list(common)} and {list(positional)}."
            )
        common = positional
    return {
        name: np.array([own.index(label) for label in common]) if own else np.arange(width)
        for name, own in labels.items()
    }


def _common_support(densities: list[tuple[Density, np.ndarray]]) -> Support:
    """The region, in the user's units, inside every model's boundaries."""
    parts, first = [], densities[0][0]._bound.columns.support.take(densities[0][1])
    for density, order in densities:
        own = density._bound.columns.support.take(order)
        for column in order[(own.kind != first.kind) | (own.block != first.block)]:
            raise ModelError(
                f"The fits give {density._bound.layout.describe(column)} different kinds of "
                "support, so their likelihoods are in different units and cannot be compared."
            )
        units, support = density._bound.units, density._bound.columns.support
        ends = np.stack([support.lower, support.upper]) * units.scale + units.shift
        parts.append(
            np.vstack([np.exp(ends, out=ends, where=units.logged), support.circular])[:, order]
        )
    lower, upper, circular = np.stack(parts, axis=1)
    return replace(first, lower=lower.max(0), upper=upper.min(0), circular=circular.all(0))


def _objective(
    name: Hashable, density: Density, table: Table, weights: list[np.ndarray], seed: int
) -> np.ndarray:
    """Σ h(½s² + c) + s ∂h for each row, in the user's units, and its neighbours' score."""
    if any(True for _ in kinks(density._bound)):
        warn(f"Model {name!r} has a kink in x, where the objective loses a term, so it is NaN.")
        return np.full(len(table), np.nan)
    bound, given = density._bound, density._given(table, seed)
    units, rows, (h, slope) = bound.units, table.rows(), weights
    near = np.zeros(len(table))
    if bound.columns.discrete.any():
        if given.joint.size:  # Draws give no unbiased ratio of marginals.
            return near + np.nan
        for places, ratios in neighbour_ratios(given):
            near[places] = np.logaddexp(ratios[:, 0], 0).sum(1)
    score, square, curvature = objective_terms(given)
    # In a logged column, the volume adds -scale to the score in y, and y bends in x.
    shift, stretch = units.logged * units.scale, units.slope(rows)
    inside = (square - 2 * shift * score + shift**2) / 2 + curvature - shift * (score - shift)
    terms = h * stretch**2 * inside + slope * stretch * (score - shift)
    return np.where(np.isnan(rows), 0, terms).sum(1) + near
