"""Sites that do not mean what their author probably meant."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import jax
import numpy as np
from jax import Array

from sm_latent._analysis import dependence
from sm_latent._jax import evaluate
from sm_latent._numbers import as_float, precision
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel, Model
from sm_latent.frontends.refusals import observed_spans
from sm_latent.frontends.tracing import any_point, site_terms
from sm_latent.inference._shared import (
    INVOLVED,
    LAST_DIGITS,
    ROUNDING,
    ROWS_PER_TERM,
    TINY,
    WIDEST,
    some_columns,
)
from sm_latent.integrals import masses

_STEP = 0.3  # Of each entry of θ: enough to show a change of log Z above the annealer's noise.


def _idle_sites(bound: BoundModel, *others: int) -> list[str]:
    """Those that depend on the parameters, and not on x, the latents or these `others` inputs."""
    in_x, in_theta = (bound.along(one).levels for one in ("x", "theta"))
    latents = bound.description.latents
    if not (
        idle := [name for name in in_x if in_theta[name] and not (in_x[name] or name in latents)]
    ):
        return []
    terms, point = site_terms(bound.flattened), any_point(bound.flattened, bound.columns.centre)
    on_row = dependence(terms, *point, on=(1, 2, *others))
    return [name for name in idle if not on_row[name]]


def _cancelled(names: list[str]) -> Finding:
    return Finding(
        "prior",
        f"The sites {names} depend on no modelled column or latent, so the normaliser cancels "
        "them. Leave them out. For a prior, use `prior=`. For a truncation, declare the bound "
        "with `support=` or, if it differs between rows, model the distance from it with a factor.",
    )


def cancelled_factors(bound: BoundModel) -> Iterator[Finding]:
    """Beside proper distributions alone, such a site is no normaliser, and was meant to count."""
    if (names := _idle_sites(bound)) and _is_proper_without_them(bound):
        yield _cancelled(names)


def ignored_priors(bound: BoundModel) -> Iterator[Finding]:
    """Sites in the parameters alone, which may also be a harmless normaliser."""
    if (names := _idle_sites(bound, 3)) and not _is_proper_without_them(bound):
        yield _cancelled(names)


def normalisers_as_priors(bound: BoundModel, rows: int) -> Iterator[Finding]:
    """A factor on the parameters that undoes the normaliser of so many rows is no prior."""
    sites, start = bound.description.prior_sites, bound.description.params
    if not sites or bound.layout.given or not (names := evaluate(sites, start).keys() - start):
        return
    both, empty = (
        (start, bound.space.params(bound.space.free(start) + _STEP)),
        bound.empty(np.zeros((1, 0))),
    )
    before, after = (evaluate(sites, one) for one in both)
    growth = rows * np.diff([masses(bound, one, empty, 0).values[0] for one in both])
    for name in names:
        if abs(after[name] - before[name] + growth) < abs(growth) / 4:
            yield Finding(
                "prior",
                f"Site {name!r} is the normaliser of the rows, which would then count twice, as "
                "a factor outside their plate is a prior. Leave it out.",
            )


def _is_proper_without_them(bound: BoundModel) -> bool:
    return not (bound.remainder.unpeeled.any() or bound.remainder.description.latents)


def undeclared_covariates(bound: BoundModel) -> Iterator[Finding]:
    """Columns that the model gives no density of their own."""
    description, width = bound.description, bound.layout.width
    if width == 1 and not description.observed:
        return

    observed, terms = (
        observed_spans(bound, one) for one in (description.observed, description.terms)
    )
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
        yield from () if free else _transformed_columns(bound)
        return
    yield Finding(
        "covariate",
        f"{fault} Every column is modelled unless it is set aside, so the density has no "
        "normaliser. Name a covariate in `given=` and the rows' groups in `clusters=`, and drop an "
        "unused column.",
    )


def _transformed_columns(bound: BoundModel) -> Iterator[Finding]:
    """Sites that observe a curved function of x, where no factor could supply its Jacobian."""
    assert bound.description.observed
    observed = replace(bound.description, terms=bound.description.observed)
    values = site_terms(replace(bound.flattened, description=observed))
    x, *rest = any_point(bound.flattened, bound.columns.centre)

    def slopes(x: Array) -> dict[str, Array]:
        found = jax.jvp(lambda x: values(x, *rest), (x,), (1.0 * ~bound.columns.discrete,))[1]
        return {name: one for name, one in found.items() if one.dtype.kind == "f"}

    if not any(dependence(slopes, x, on=(0,)).values()):
        return
    rows = bound.typical_rows(np.linspace(0, len(bound.sample) - 1, ROWS_PER_TERM, dtype=int))
    for name, found in evaluate(jax.vmap(slopes), rows).items():
        if not np.allclose(found, found[0], ROUNDING, 0):
            yield Finding(
                "transformed",
                f"Site {name!r} observes a curved function of x, such as its logarithm. It would "
                "be normalised as a density of x, which is another model than a density of that "
                "function. Put the function's values in the table in place of x. If you do mean a "
                "density of x, write the term as a `numpyro.factor`. For an amount that may be "
                "zero, use HurdleDistribution.",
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
    points = x, u, bound.discrete.any_states(rng, count), c, params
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
