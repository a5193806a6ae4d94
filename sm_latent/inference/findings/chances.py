"""Factors that are written as a row's share of a likelihood, and not as a density.

Every term is normalised, which would turn a chance or a weighted density into another model.
"""

from collections.abc import Iterator

import jax
import numpy as np

from sm_latent._analysis import Dependence
from sm_latent._jax import evaluate
from sm_latent.data import Row
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.frontends.tracing import site_terms
from sm_latent.inference._shared import ROUNDING
from sm_latent.integrals import masses

_COMMONEST = 3  # Tied values of each column that are tried, beside its least and its greatest.
# Distances from a value, in deviations. A gap is real if it is as wide at the first as at the
# second, where that of a smooth function is a thousand times wider.
_NEAR, _FAR = 1e-9, 1e-6
_GAP = 1e-3  # In log density.
_ROWS = 256
_WAY_OUT = 1e12  # In deviations. Any distribution function has reached its limit there.


def chances_as_factors(bound: BoundModel) -> Iterator[Finding]:
    """Such a term jumps at a value that rows share, or is a tail's chance on only some rows."""
    linear = np.flatnonzero(bound.columns.support.linear)
    if name := _point_mass(bound, linear) or _tail_chance(bound, linear):
        yield Finding(
            "chances",
            f"Site {name!r} gives some rows a chance and not a density, as for a censored value or "
            "a point mass. Every term is taken as a density and normalised, so the estimates would "
            "be wrong. Observe the column with NumPyro's RightCensoredDistribution, "
            "LeftCensoredDistribution or HurdleDistribution. If it is discrete, observe it with "
            "`obs=`, or declare its `support`.",
        )


def weighted_factors(bound: BoundModel) -> Iterator[Finding]:
    """A covariate that multiplies all terms, which are a normalised density where it is 1."""
    given = bound.layout.given.columns
    if not (numeric := [place for place, one in enumerate(given) if not one.levels]):
        return
    rows = np.random.default_rng(0).integers(len(bound.sample), size=_ROWS)
    x, c = np.stack([bound.typical_rows(rows)] * 5), bound.sample.covariates(rows)
    doubled = np.resize(numeric, _ROWS)[:, None] == np.arange(len(given))
    once, twice = (_terms(bound, x, one)[1][0].sum(1) for one in (c, c * (1 + doubled)))
    for place in numeric[:_ROWS]:
        own = doubled[:, place]
        if not (once[own].any() and np.allclose(twice[own], 2 * once[own], ROUNDING, 0)):
            continue
        empty = Row(np.nan * x[0, :1], np.where(np.arange(len(given)) == place, 1, c[:1]))
        found = masses(bound, jax.tree.map(lambda leaf: leaf[0], bound.trials()[0]), empty, 0)
        if np.abs(found.values) < _GAP + found.errors:
            yield Finding(
                "weights",
                f"The covariate {given[place].key!r} multiplies a normalised log density. That "
                "would raise each row's density to a power, and would not weight the row. Pass "
                "that column to `fit` as `weights=` or `frequencies=`. For a known precision, put "
                "that in the distribution's scale.",
            )


def _terms(bound: BoundModel, x: np.ndarray, c: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The sites that depend on x, and their values at x, whose last axes are (rows, columns)."""
    names = [name for name, level in bound.along("x").levels.items() if level]
    params, _, _, u = jax.tree.map(lambda leaf: leaf[0], bound.trials())
    each = jax.vmap(
        jax.vmap(site_terms(bound.flattened), (0, None, None, 0, None)), (0, *[None] * 4)
    )
    found = evaluate(each, x, u, 1.0 * bound.discrete.states[0], c, params)
    return names, np.stack([found[name] for name in names], axis=-1)


def _point_mass(bound: BoundModel, columns: np.ndarray) -> str | None:
    x, support, cells = bound.typical_rows(slice(None)), bound.columns.support, []
    for column in columns:
        _, first, counts = np.unique(x[:, column], return_index=True, return_counts=True)
        tried = np.append(np.argsort(-counts)[:_COMMONEST], [0, -1])
        cells += [(row, column) for row in first[tried[counts[tried] > 1]]]
    if not cells or max(bound.along("x").levels.values()) < Dependence.UNKNOWN:
        return None
    rows, moved = np.resize(cells, (-(-len(cells) // _ROWS) * _ROWS, 2)).T
    steps = (moved[:, None] == np.arange(x.shape[1])) * bound.columns.spread
    points = x[rows] + np.array([0, -_NEAR, _NEAR, -_FAR, _FAR])[:, None, None] * steps
    names, values = _terms(
        bound, points.clip(support.lower, support.upper), bound.sample.covariates(rows)
    )
    with np.errstate(invalid="ignore"):
        near, far = np.abs(values[1:] - values[0]).reshape(2, -1, len(names))
        finite = np.tile(np.isfinite(values[0]), (2, 1))
        gaps = (
            finite
            & (near > _GAP + ROUNDING * np.abs(np.tile(values[0], (2, 1))))
            & (near >= far / 2)
        )
    return names[gaps.any(0).argmax()] if gaps.any() else None


def _tail_chance(bound: BoundModel, columns: np.ndarray) -> str | None:
    """Towards one end of a lone column, the density of some rows tends to exactly 1."""
    if len(columns) != 1 or not bound.layout.given:
        return None
    rows, support = (
        np.random.default_rng(0).integers(len(bound.sample), size=_ROWS),
        bound.columns.support,
    )
    x, out = bound.typical_rows(rows), _WAY_OUT * bound.columns.spread * support.linear
    ends = [(x - out).clip(support.lower + out / _WAY_OUT**3), (x + out).clip(max=support.upper)]
    names, values = _terms(bound, np.stack([x, *ends, x, x]), bound.sample.covariates(rows))
    own, certain = values[0].sum(1), np.abs(values[1:3].sum(2)) < ROUNDING**0.5
    for tends in certain[:, own != 0]:  # A row that is masked out has no term at all.
        if tends.any() and not tends.all() and (own[own != 0][tends] < 0).all():
            return names[np.abs(values[0, own != 0][tends]).sum(0).argmax()]
    return None
