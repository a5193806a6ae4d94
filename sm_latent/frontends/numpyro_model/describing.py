"""From a NumPyro function to a description."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from sm_latent._types import Supports
from sm_latent.data import Layout
from sm_latent.errors import ModelError
from sm_latent.frontends.numpyro_model import checks, supports
from sm_latent.frontends.numpyro_model.arguments import with_covariates
from sm_latent.frontends.numpyro_model.groups import (
    check_rows_stand_alone,
    shared_sites,
    with_group_plate,
)
from sm_latent.frontends.numpyro_model.meaning import check_meaning
from sm_latent.frontends.numpyro_model.peeling import peel
from sm_latent.frontends.numpyro_model.priors import prior_sites
from sm_latent.frontends.numpyro_model.proper import has_atom, is_censored, is_proper
from sm_latent.frontends.numpyro_model.run import Function, Run
from sm_latent.frontends.numpyro_model.survey import Survey, at_levels, read_sites
from sm_latent.frontends.numpyro_model.whole_table import of_whole_table
from sm_latent.geometry.support import Support
from sm_latent.model import Description, Latent, Params
from sm_latent.model.description import Known, LatentValue

_ROWS_TRIED = 8


def describe_numpyro(
    fn: Callable[..., Any], plate: str | None, support: Supports, rows: np.ndarray, layout: Layout
) -> Description:
    """The description of a NumPyro model, found by tracing it at some of the `rows`."""
    (call, x_name), examples = with_covariates(fn, layout.given), layout.given.examples
    model = Function(call, layout.shape, len(layout.given), plate)
    model = model if plate else of_whole_table(model, len(rows))
    found = not plate and model.plate
    try:
        c = examples[len(examples) // 2] if layout.given else np.zeros(0)
        if layout.given.groups is not None:
            model = with_group_plate(model, layout.given.groups)
        survey = Survey.of(model, c)
        if model.plate and (priors := prior_sites(survey, rows, examples)):
            survey = Survey.of(replace(model, priors=priors), c)
        description = _describe(survey, support, rows, layout)
    except ModelError as error:
        if not found:
            raise
        raise ModelError(
            f"{error} (The model was read as one of the whole table, with plate={found!r}.)"
        ) from error
    if layout.given and layout.width > 1 and not found:
        checks.check_no_stray_columns(survey, layout, x_name)
    return description


def _describe(survey: Survey, support: Supports, rows: np.ndarray, layout: Layout) -> Description:
    model, covariates = survey.model, layout.given.examples
    if survey.start.drew_key:
        checks.check_not_random(survey)
    some = rows[:: max(len(rows) // _ROWS_TRIED, 1)]
    latents, read = read_sites(survey, some, covariates, needs_support=support is None)
    if support is not None:
        checks.check_discrete_are_declared(read, Support.parse(support, layout), layout)
    shared: tuple[str, ...] = ()
    if model.groups:
        check_rows_stand_alone(survey, rows, layout.given)
        shared = shared_sites(survey, model.groups, rows, layout.given)
    if model.plate:
        checks.check_index_is_unused(survey)

    # `CircularReparam` leaves a real latent, of which the model uses only the angle.
    angles = [
        name
        for name in latents
        if name.endswith("_unwrapped")
        and name.replace("_unwrapped", "_factor") in survey.start.sites
    ]
    latents |= {name: Latent(latents[name].shape, constraints.circular) for name in angles}

    def run(params: Params, x: Array, latent: LatentValue, c: Array) -> Run:
        def value(name: str, found: Latent, row: int) -> Array:
            own = supports.with_sides(found.support, supports.finite_sides(latents[name].support))
            return latent(name, constraints.circular if name in angles else own)

        return Run(model, params, value, x[None], c[None])

    def observed(params: Params, x: Array, latent: LatentValue, c: Array) -> dict[str, Array]:
        sites = run(params, x, latent, c).observed
        return {name: jnp.asarray(site["value"]) for name, site in sites.items()}

    def priors(params: Params) -> dict[str, Array]:
        params, *row = jax.tree.map(jnp.asarray, (params, survey.probe[None], survey.c[None]))
        run = Run(model, params, at_levels([0.0]), *row)
        return run.terms(run.priors)

    def known() -> Known:
        """A column that is given another support than its site's has no proper distribution."""
        kept = np.ones(layout.width, bool)
        if support is not None:
            try:
                own = read_sites(survey, some, covariates, needs_support=True)[1]
                pairs = jax.tree.map(np.equal, own, Support.parse(support, layout))
                kept = np.all(jax.tree.leaves(pairs), axis=0)
            except ModelError:
                kept = ~kept
        return peel(survey, run, latents, kept, covariates, shared)

    laws = {name: site["fn"] for name, site in survey.start.sites.items()}
    censored = tuple(name for name, fn in laws.items() if is_censored(fn))
    return Description(
        lambda *point: run(*point).terms(),
        survey.params,
        latents,
        survey.constraints,
        read if support is None else support,
        layout.given,
        observed=observed,
        known=known,
        proper=all(map(is_proper, laws.values())),
        atomic=(*censored, *(name for name, fn in laws.items() if has_atom(fn))),
        censored=censored,
        shared=shared,
        prior_sites=priors if model.priors else None,
        check_meaning=lambda: check_meaning(survey, layout),
    )
