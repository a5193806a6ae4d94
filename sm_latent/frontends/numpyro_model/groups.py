"""Which plate of a model is that of the groups, and which sites are a group's own.

A run has one group's latents, and so costs the same however many groups there are. That it gives
the model's true terms is checked against a run that has the whole plate.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import dependence, picked_by
from sm_latent._jax import evaluate
from sm_latent.data import Covariates
from sm_latent.errors import ModelError
from sm_latent.frontends.numpyro_model.run import Function, GroupPlate, RowLatent, Run
from sm_latent.frontends.numpyro_model.survey import TRACING_ERRORS, Survey, at_levels, first_run
from sm_latent.model import Params

# Where a group's latents are put, before and after a change, and where all other groups' are.
_BEFORE, _AFTER, _OTHERS = 0.0, 0.7, -0.4
_MOVE = 0.2  # Of the parameters, as a start of zero would hide whatever it multiplies.
_STACKED = 13  # Rows that are run together. No other axis is likely to be as long.
_SLACK = 1e-5  # The rounding in a change of a term, which is a sum over all groups.


def with_group_plate(model: Function, place: int) -> Function:
    """The codes are at this `place` in c. The plate is the largest that holds what they pick."""

    def terms(model: Function, latent: RowLatent, code: Array) -> Params:
        x, c = jnp.zeros((1, *model.shape)), jnp.zeros((1, model.covariates))
        return Run(model, None, latent, x, c, code=code).terms()

    plain = model
    if model.plate:
        plain = replace(model, plate=None, call=lambda x, c, g: model.call(x[None], c[None], g))
    start = first_run(plain)[0]
    values = {name: jax.typeof(start.sites[name]["value"]) for name in start.latents}
    picked = picked_by(lambda code, z: terms(plain, lambda name, *_: z[name], code), 0, values)
    frames = [frame for name in sorted(picked) for frame in start.sites[name]["cond_indep_stack"]]
    if not (frames := [frame for frame in frames if frame.name != model.plate]):
        return model
    groups = GroupPlate(max(frames, key=lambda frame: frame.size).name, place, coded=False)
    alone = partial(terms, replace(model, groups=groups), at_levels([_BEFORE]))
    return replace(model, groups=groups._replace(coded=any(dependence(alone, 0, on=(0,)).values())))


def shared_sites(
    survey: Survey, groups: GroupPlate, rows: np.ndarray, given: Covariates
) -> tuple[str, ...]:
    """Those that count once for a group: all in its plate, and any other that no row enters."""
    start, plate = survey.start, groups.name
    inside = [
        name
        for name, site in start.sites.items()
        if any(frame.name == plate for frame in site["cond_indep_stack"])
    ]

    def terms(x: Array, own: Any, c: Array, code: Array, level: float, **options: Any) -> Params:
        """At a level for the row's `own` latents, and one for the group's."""
        return survey.run(x[None], c[None], [own, level], _MOVE, code=code, **options).terms()

    whole = partial(terms, level=_BEFORE, others=(0, _OTHERS)), survey.probe, _BEFORE, survey.c, 0
    on_row, on_any = (dependence(*whole, on=range(count)) for count in (2, 4))
    for name in filter(on_row.get, inside):
        raise ModelError(
            f"Site {name!r} is in the groups' plate {plate!r}, but depends on a row's x or on a "
            "latent outside that plate. Take the row's sites out of the plate, and make whatever "
            "all groups share a `numpyro.param`."
        )

    def changes(x: Array, c: Array, code: Array) -> list[Params]:
        ours = partial(terms, x, _BEFORE, c, code * groups.coded)
        true = partial(terms, x, _BEFORE, c, code, others=(code, _OTHERS))
        return [jax.tree.map(jnp.subtract, one(_AFTER), one(_BEFORE)) for one in (ours, true)]

    # The examples of all covariates rise together, so the codes are made to fall.
    c = given.examples
    x = np.nanquantile(rows, np.linspace(0, 1, len(c)), axis=0, method="nearest")
    codes = c[::-1, groups.place].astype(int) % start.group_count
    ours, true = evaluate(jax.vmap(changes), x, c, codes)
    for name in ours:
        if not np.allclose(ours[name], true[name], _SLACK, _SLACK, equal_nan=True):
            raise ModelError(
                f"Site {name!r} uses the latents of another group than the row's own, as through "
                f"another index or a mean over the plate {plate!r}. Index them by the group's code "
                "alone, and keep a factor in them inside their plate. Groups that are crossed or "
                "linked cannot be fitted."
            )
    return tuple(name for name in start.sites if name in inside or not on_any[name])


def check_rows_stand_alone(survey: Survey, rows: np.ndarray, given: Covariates) -> None:
    """Refuse a function of scalars that means another model on one row than on whole columns."""
    model = survey.model
    if model.plate or survey.probe.size > 1 or any(np.ndim(one.places) for one in given.arguments):
        return

    def terms(x: Array, c: Array) -> Params:
        whole = replace(survey, model=replace(model, call=lambda *a: model.call(x, c, a[-1])))
        run = whole.run(jnp.zeros(1), jnp.asarray(survey.c[None]), [_BEFORE, _AFTER], _MOVE)
        sites = {name: site for name, site in run.sites.items() if name not in run.latents}
        return {name: site["fn"].log_prob(site["value"]) for name, site in sites.items()}

    x = np.nanquantile(rows, np.linspace(0, 1, _STACKED), method="nearest")
    c = np.resize(given.examples, (_STACKED, len(given)))
    c[:, given.groups] = survey.c[given.groups]
    try:
        alone, among = evaluate(lambda x, c: (jax.vmap(terms)(x, c), terms(x, c)), x, c)
    except TRACING_ERRORS:
        return
    for name, own in alone.items():
        comparable = own.shape == among[name].shape == x.shape
        if comparable and not np.allclose(own, among[name], equal_nan=True):
            raise ModelError(
                f"Site {name!r} gives a row another density alone than among other rows, and the "
                "model is run on one row at a time. Compute a mean over a group or the table "
                "first, and name that column in `given=`. Give any sum within a row its `axis`."
            )
