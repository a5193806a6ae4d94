"""Columns whose density ends abruptly where the model's support goes on."""

from collections.abc import Iterator

import numpy as np

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings._shared import some, standardised, thinned
from sm_latent.inference.findings.cliffs import find_cliff
from sm_latent.inference.findings.regression import covariate_basis, residuals

_BIAS = 0.25  # In standard errors, roughly. A cut that causes less is not reported.


def hard_edges(bound: BoundModel, rows: np.ndarray, height: float = 1.0) -> Iterator[Finding]:
    """Unbounded sides with a cliff above `height` times the density's central level."""
    edges = [
        name
        for name, column, sign, values, end in _sides(bound, rows)
        if np.isinf(end) and _is_piled(values, height)
        if not bound.layout.given or _is_own_cliff(bound, sign * rows[:, column])
    ]
    if edges:
        yield Finding(
            "bounded data",
            f"The data pile up at an edge ({some(edges)}), but the model's support goes on past "
            "it, which biases score matching. Declare the boundary with `support=`, use "
            'transform="log", or use Denoising.',
        )


def low_edges(bound: BoundModel, rows: np.ndarray, draws: np.ndarray) -> Iterator[Finding]:
    """Cliffs too low to be sure of from the data alone, which count if the model spills over."""
    beyond = np.stack([draws < np.nanmin(rows, axis=0), draws > np.nanmax(rows, axis=0)]).mean(1)
    if np.isnan(draws).any() or (beyond > 0.005 + 8 / np.isfinite(rows).sum(0)).any():
        yield from hard_edges(bound, rows, height=0.4)


def cut_data(bound: BoundModel, rows: np.ndarray) -> Iterator[Finding]:
    """Bounded sides with a cliff well inside the bound."""
    cuts = []
    for name, column, sign, values, end in _sides(bound, rows):
        gap = values.min() - end
        if not 0 < gap < np.inf or not (cliff := find_cliff(values, end)):
            continue
        # The boundary term that the objective leaves out is the weight times the density there.
        reach = bound.columns.reach[column]
        density = cliff.rows / len(values) / cliff.width
        bias = gap**2 / (gap**2 + reach**2) * density * reach * np.sqrt(len(values))
        if bias > _BIAS and (
            not bound.layout.given or _is_own_cliff(bound, sign * rows[:, column])
        ):
            extreme = bound.units.decode(np.full(rows.shape[1], sign * values.min()))[column]
            cuts.append(f"{name}, {extreme:.4g}")
    if cuts:
        yield Finding(
            "cut data",
            f"The data stop abruptly well inside the declared support ({some(cuts)}), which biases "
            "score matching. If they were cut there, declare that bound with `support=`: the "
            "model needs no other change.",
        )


def _sides(
    bound: BoundModel, rows: np.ndarray
) -> Iterator[tuple[str, int, int, np.ndarray, float]]:
    """A name, a column, and the sign that makes a side the lower one, with its values and end."""
    support = bound.columns.support
    for column in np.flatnonzero(support.linear).tolist():
        values = rows[~np.isnan(rows[:, column]), column]
        for sign, end, word in ((1, support.lower, "lowest"), (-1, support.upper, "highest")):
            if len(values) >= 100:
                name = f"the {word} value of {bound.layout.describe(column)}"
                yield name, column, sign, sign * values, sign * end[column]


def _is_piled(values: np.ndarray, height: float) -> bool:
    places = np.r_[0, 0.03, 0.15, np.linspace(0.25, 0.75, 6)] * (len(values) - 1)
    least, near, inner, *inside = np.interp(places, np.arange(len(values)), np.sort(values))
    steps = np.diff(inside)
    middle = steps.clip(max=2 * np.median(steps)).sum()  # Between the quartiles, but for any gap.
    central = height * (1 + 2.5 / np.sqrt(0.15 * len(values))) * 0.5
    piled = 0.15 * middle >= central * (inner - least)
    level = 0.03 * (inner - near) >= 0.4 * 0.12 * (near - least)
    return piled and level and 0.03 * middle >= central / 2 * (near - least)


def _is_own_cliff(bound: BoundModel, column: np.ndarray) -> bool:
    """Whether a cliff is sharper than the scatter given the covariates, and so not theirs."""
    seen = np.flatnonzero(~np.isnan(column))
    values = column[seen]
    if not (cliff := find_cliff(values)):
        return False
    edge = np.argsort(values)[: cliff.rows]
    by_spline = residuals(covariate_basis(bound.sample, seen), values)[edge]
    c, few = standardised(bound.sample.covariates(seen)), edge[thinned(len(edge), 40)]
    distances = (c**2).sum(1) - 2 * c[few] @ c.T
    distances[np.arange(len(few)), few] = np.inf
    by_neighbour = values[distances.argmin(1)] - values[few]
    return cliff.width < min(np.abs(by_spline).mean(), np.abs(by_neighbour).mean())
