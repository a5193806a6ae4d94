"""Which sites of a model of the whole table count once, as priors, and not once for each row."""

import jax
import numpy as np
from jax import Array

from sm_latent._analysis import dependence
from sm_latent._jax import evaluate
from sm_latent._numbers import as_float, resolution
from sm_latent.errors import ModelError
from sm_latent.frontends.numpyro_model.survey import TRACING_ERRORS, Survey
from sm_latent.model import Params

_QUANTILES = 0.1, 0.5, 0.9  # Three rows at these are run alone and together.
_MOVE = 0.2  # Of the parameters, as a start of zero would hide whatever it multiplies.


def prior_sites(survey: Survey, rows: np.ndarray, covariates: np.ndarray) -> tuple[str, ...]:
    """Those that are the same whatever the rows are, and however many, if any is a parameter's.

    The model is only ever run on one row, so any site that uses x or a row's latents must be
    a sum over the rows.
    """
    start, groups = survey.start, survey.model.groups
    x = np.nanquantile(rows, _QUANTILES, axis=0, method="nearest")
    c = covariates[[0, len(covariates) // 2, -1]] if len(covariates) else x[:, :0]
    if groups:
        c[:, groups.place] = survey.c[groups.place]

    def terms(x: Array, levels: Array, c: Array, level: Array | float = _MOVE) -> Params:
        """At a level for each row's latents, and one for the group's."""
        return survey.run(x, c, [*levels, level], _MOVE).terms()

    def both(*table: Array) -> tuple[Params, Params]:
        return jax.vmap(terms)(*(one[:, None] for one in table)), terms(*table)

    table = as_float((x, np.array(_QUANTILES), c))
    first = [one[:1] for one in table]
    on_row, on_any = (dependence(terms, *first, _MOVE, on=range(n)) for n in (2, 4))
    try:
        (alone, together), slack = evaluate(both, *table), np.sqrt(resolution())
    except ModelError:
        raise
    except TRACING_ERRORS as error:
        raise ModelError(
            "The model fails on a few rows, so it has an array with an entry for each row of the "
            "table. Put a latent in the rows' plate, and any other such array in the table and in "
            f"`given=`. JAX said: {error}"
        ) from error
    found = []
    for name, site in start.sites.items():
        plates = {frame.name for frame in site["cond_indep_stack"]}
        fixed = not on_any[name] and np.allclose(together[name], alone[name], equal_nan=True)
        if fixed and not plates & {survey.model.plate, groups and groups.name}:
            found.append(name)
        elif name in start.sampled:
            raise ModelError(
                f"The prior of {name!r} depends on the rows, on their number or on their latents. "
                "Compute any mean, deviation or count outside the model, and pass in that number."
            )
        elif on_row[name] and not np.allclose(
            together[name], alone[name].sum(), slack, slack, True
        ):
            raise ModelError(
                f"Site {name!r} links the rows of plate {survey.model.plate!r}, perhaps through a "
                "mean over rows, a row's position, or a summed factor inside the plate. Each row's "
                "terms must be its own: compute such columns first, and name them in `given=`."
            )
        elif start.sampled and start.is_scaled(site):
            raise ModelError(
                f"Site {name!r} is scaled. Every term is part of a density that is normalised, so "
                "that would not temper the likelihood, but change the model. Leave the scale out."
            )
    return tuple(found) if start.sampled else ()
