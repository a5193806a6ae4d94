"""Which plate of a model is that of the groups, and which sites are a group's own.

A run has one group's latents, and so costs the same however many groups there are. That it gives
the model's true terms is checked against a run that has the whole plate.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import dependence, picked_by
from sm_latent._jax import evaluate
from sm_latent._numbers import resolution
from sm_latent.data import Covariates
from sm_latent.errors import ModelError
from sm_latent.frontends.numpyro_model import supports
from sm_latent.frontends.numpyro_model.run import Function, GroupPlate, Run
from sm_latent.frontends.numpyro_model.survey import Survey, first_run
from sm_latent.model import Params

# Where a group's latents are put, before and after a change, and where all other groups' are.
_BEFORE, _AFTER, _OTHERS = 0.0, 0.7, -0.4
_MOVE = 0.2  # Of the parameters, as a start of zero would hide whatever it multiplies.


def with_group_plate(model: Function, place: int) -> Function:
    """The codes are at this `place` in c. The plate is the largest that holds what they pick."""
    plain = model
    if model.plate:
        plain = replace(model, plate=None, call=lambda x, c, *g: model.call(x[None], c[None], *g))
    start, x, c = first_run(plain)[0], np.zeros((1, *model.shape)), np.zeros((1, model.covariates))

    def picking(code: Array, z: Params) -> dict[str, Array]:
        rows = jnp.asarray(x), jnp.asarray(c)
        return Run(plain, None, lambda name, *_: z[name], *rows, code=code).terms()

    def terms(code: Array) -> dict[str, Array]:
        def latent(name: str, found: object, _: int) -> Array:
            return supports.feasible(found.support, found.shape, _BEFORE)  # type: ignore[attr-defined]

        return Run(grouped, None, latent, jnp.asarray(x), jnp.asarray(c), code=code).terms()

    values = {name: start.sites[name]["value"] for name in start.latents}
    shapes = jax.tree.map(lambda one: jax.ShapeDtypeStruct(one.shape, one.dtype), values)
    picked = sorted(picked_by(picking, 0, shapes))
    frames = [frame for name in picked for frame in start.sites[name]["cond_indep_stack"]]
    if not (sizes := {frame.name: frame.size for frame in frames if frame.name != model.plate}):
        return model
    grouped = replace(model, groups=GroupPlate(max(sizes, key=sizes.__getitem__), place, False))
    if not any(dependence(terms, 0, on=(0,)).values()):
        return grouped
    return replace(model, groups=GroupPlate(max(sizes, key=sizes.__getitem__), place, True))


def shared_sites(survey: Survey, rows: np.ndarray, given: Covariates) -> tuple[str, ...]:
    """Those that count once for a group: all in its plate, and any other that no row enters."""
    assert (groups := survey.model.groups)
    start, plate = survey.start, groups.name
    inside = [
        name
        for name, site in start.sites.items()
        if any(frame.name == plate for frame in site["cond_indep_stack"])
    ]

    def terms(
        x: Array, own: Array, c: Array, code: Array, level: Array, **options: Array
    ) -> Params:
        levels = [own, level]
        return survey.run(x[None], c[None], levels, _MOVE, code=code, **options).terms()

    def in_whole(*point: Array) -> Params:
        return terms(*point, _BEFORE, others=(0, _OTHERS))

    point = survey.probe, _BEFORE, survey.c, 0
    on_row, on_any = (dependence(in_whole, *point, on=range(count)) for count in (2, 4))
    for name in filter(on_row.get, inside):
        raise ModelError(
            f"Site {name!r} is in the groups' plate {plate!r}, but depends on a row's x or on a "
            "latent outside that plate. Take the row's sites out of the plate, and make whatever "
            "all groups share a `numpyro.param`."
        )

    def changes(x: Array, c: Array, code: Array) -> list[Params]:
        ours = (terms(x, _BEFORE, c, code * groups.coded, one) for one in (_AFTER, _BEFORE))
        true = (
            terms(x, _BEFORE, c, code, one, others=(code, _OTHERS)) for one in (_AFTER, _BEFORE)
        )
        return [jax.tree.map(jnp.subtract, *pair) for pair in (ours, true)]

    # The examples of all covariates rise together, so the codes are made to fall.
    c = given.examples
    x = np.nanquantile(rows, np.linspace(0, 1, len(c)), axis=0, method="nearest")
    codes = c[::-1, groups.place].astype(int) % start.group_count
    ours, true = evaluate(jax.vmap(changes), x, c, codes)
    for name in ours:
        slack = np.sqrt(resolution())
        if not np.allclose(ours[name], true[name], slack, slack, equal_nan=True):
            raise ModelError(
                f"Site {name!r} uses the latents of another group than the row's own, as through "
                f"another index or a mean over the plate {plate!r}. Index them by the group's code "
                "alone, and keep a factor in them inside their plate. Groups that are crossed or "
                "linked cannot be fitted."
            )
    return tuple(name for name in start.sites if name in inside or not on_any[name])
