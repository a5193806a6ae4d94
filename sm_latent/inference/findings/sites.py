"""Sites that do not mean what their author probably meant."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import dependence
from sm_latent._numbers import as_float
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings._shared import some
from sm_latent.model import Params
from sm_latent.model.interactions import spans
from sm_latent.model.latents import Flattened, is_half_line


def site_terms(model: Flattened) -> Callable[..., dict[str, Array]]:
    """Each site's term of the log joint, as a function of (x, u, h, c, params)."""

    def terms(x: Array, u: Array, h: Array, c: Array, params: Params) -> dict[str, Array]:
        return model.given(c).trace(params, x, u, jnp.ones_like(u), h)[0]

    return terms


def any_point(bound: BoundModel) -> tuple[Any, ...]:
    """Arguments at which to trace `site_terms`."""
    u, h = np.zeros(len(bound.flattened.where(is_half_line))), bound.discrete.states[0]
    c = bound.sample.covariates(slice(1))[0]
    return as_float((bound.columns.centre, u, h, c, bound.description.params))


def ignored_priors(bound: BoundModel) -> Iterator[Finding]:
    """Sites that depend on the parameters alone."""
    terms, point = site_terms(bound.flattened), any_point(bound)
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
    """Columns that no site observes and no factor involves."""
    description, point, width = bound.description, any_point(bound), bound.layout.width
    if width == 1 and not description.observed:
        return
    factors, observed = spans(site_terms(bound.flattened), *point), {}
    if description.observed:
        model = replace(
            bound.flattened, description=replace(description, terms=description.observed)
        )
        observed = spans(site_terms(model), *point)
    factors = {name: one for name, one in factors.items() if name not in observed}
    free, values = (
        [span for name, site in sites.items() if name not in description.latents for span in site]
        for sites in (factors, observed)
    )
    explained = np.zeros(width, bool)
    for span in free + values:
        explained[span] = True
    if not explained.all():
        names = some([bound.layout.describe(i) for i in np.flatnonzero(~explained)])
        fault = f"The model has no density for {names}: no site observes it, and no factor uses it."
    elif not free and len(values) < width:
        fault = f"The model observes only {len(values)} of the {width} numbers in a row."
    else:
        return
    yield Finding(
        "covariate",
        f"{fault} Score matching treats every column as modelled, which biases the estimates if "
        "that one enters other sites. Name a covariate in `given=`, and drop an unused column.",
    )
