"""Sites that do not mean what their author probably meant."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import jax
import numpy as np

from sm_latent._analysis import dependence
from sm_latent._jax import evaluate
from sm_latent._numbers import as_float, precision
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel, Model
from sm_latent.frontends.tracing import any_point, site_terms
from sm_latent.inference._shared import (
    INVOLVED,
    LAST_DIGITS,
    ROWS_PER_TERM,
    TINY,
    WIDEST,
    some_columns,
)
from sm_latent.model.interactions import spans


def any_states(bound: BoundModel, rng: np.random.Generator, count: int) -> np.ndarray:
    """Random values of the discrete latents."""
    plan = bound.discrete
    units = plan.units * rng.integers(2, size=(count, len(plan.units)))
    return rng.choice(plan.states, count) + units


def ignored_priors(bound: BoundModel) -> Iterator[Finding]:
    """Sites that depend on the parameters alone."""
    terms, point = site_terms(bound.flattened), any_point(bound.flattened, bound.columns.centre)
    on_row = dependence(terms, *point, on=(0, 1, 2, 3))
    idle = [name for name, level in on_row.items() if not level]
    on_params = dependence(terms, *point, on=(4,)) if idle else {}
    if priors := [name for name in idle if on_params[name]]:
        yield Finding(
            "prior",
            f"The sites {priors} depend on the parameters alone, so they have no effect: a score "
            "is a derivative in x. For a prior, pass minus its log density, divided by the number "
            "of rows, as `penalty=`. A normaliser can be left out.",
        )


def undeclared_covariates(bound: BoundModel) -> Iterator[Finding]:
    """Columns that the model gives no density of their own."""
    model, description, width = bound.flattened, bound.description, bound.layout.width
    if width == 1 and not description.observed:
        return

    def columns_of(terms: Callable) -> dict[str, list[slice]]:
        """For each number that a site gives, the columns in it. The latents' own do not count."""
        traced = site_terms(replace(model, description=replace(description, terms=terms)))
        found = spans(traced, *any_point(model, bound.columns.centre))
        return {name: found[name] for name in found if name not in description.latents}

    observed = columns_of(description.observed) if description.observed else {}
    terms = columns_of(description.terms)
    free = [span for name in terms if name not in observed for span in terms[name]]
    values = list(chain(*observed.values()))
    explained = np.zeros(width, bool)
    for span in free + values:
        explained[span] = True
    block = bound.columns.support.block  # On a sphere or a simplex, a term in one column will do.
    explained |= bound.columns.together & np.isin(block, block[explained])
    if not explained.all():
        names = some_columns(bound.layout, np.flatnonzero(~explained))
        fault = f"The model has no density for {names}: no site observes it, and no factor uses it."
    elif not free and len(values) < width:
        fault = f"The model observes only {len(values)} of the {width} numbers in a row."
    elif free and (flat := _flat_columns(bound)):
        names = some_columns(bound.layout, flat)
        fault = f"The log joint is constant along a line in {names}, so some column has no density."
    else:
        return
    yield Finding(
        "covariate",
        f"{fault} Score matching treats every column as modelled, which biases the estimates if "
        "that one enters other sites. Name a covariate in `given=`, and drop an unused column.",
    )


def _flat_columns(bound: BoundModel) -> list[int]:
    """Unbounded columns in which some direction is at right angles to the score everywhere.

    So it is for the terms of a linear regression, however they are written.
    """
    support, rng = bound.columns.support, np.random.default_rng(0)
    columns = np.flatnonzero(support.real)
    if not 1 < len(columns) <= WIDEST or type(bound.model) is not Model:
        return []
    count, c = 2 * len(columns) + ROWS_PER_TERM, bound.sample.covariates(slice(1))[0]
    x = np.tile(bound.columns.centre, (count, 1))
    x[:, columns] = rng.normal(size=(count, len(columns)))
    # A small move, at which nothing vanishes by coincidence and no matrix is nearly singular.
    theta = bound.space.free(bound.description.params)
    params = bound.space.params(theta + rng.normal(0, 0.5 / len(columns), len(theta)))
    u = rng.normal(size=(count, len(bound.flattened.blank[0])))
    points = x, u, any_states(bound, rng, count), c, params
    terms = site_terms(bound.flattened)
    score = jax.grad(lambda *point: sum(terms(*point).values()))
    with precision():
        scores = evaluate(jax.vmap(score, (0, 0, 0, None, None)), *as_float(points))[:, columns]
    sizes = np.abs(scores).max(0)
    if not (np.isfinite(sizes) & (sizes > 0)).all():
        return []
    scores = scores / sizes
    scores = scores / np.abs(scores).max(1, keepdims=True).clip(TINY)
    _, roots, axes = np.linalg.svd(scores, full_matrices=False)
    flat = axes[roots < LAST_DIGITS * roots[0]]
    return columns[np.linalg.norm(flat, axis=0) > INVOLVED].tolist()
