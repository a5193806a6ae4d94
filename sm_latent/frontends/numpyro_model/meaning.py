"""Refusals to fit a model whose answer would not be the one that its author means.

They are kept apart from `checks.py`, since such a model still has a density, and its saved fits
still open.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from sm_latent._analysis import dependence
from sm_latent._jax import evaluate
from sm_latent.data import Layout
from sm_latent.data.frames import abridged
from sm_latent.errors import DataError, ModelError
from sm_latent.frontends.numpyro_model.proper import ingredients
from sm_latent.frontends.numpyro_model.run import Run
from sm_latent.frontends.numpyro_model.survey import Survey

_ORDERED = dist.BetaBinomial, dist.BinomialLogits, dist.BinomialProbs, dist.OrderedLogistic


def check_meaning(survey: Survey, layout: Layout) -> None:
    def run(x: Array, c: Array) -> Run:
        return survey.run(x[None], c[None], [0.0], 0.0)

    def scales(x: Array, c: Array) -> dict[str, Array]:
        return {name: run(x, c).sites[name]["scale"] for name in scaled}

    def cells(x: Array, c: Array) -> dict[str, Array]:
        return {name: jnp.asarray(run(x, c).sites[name]["value"]) for name in ordered}

    scaled = [name for name, site in survey.start.sites.items() if site["scale"] is not None]
    for name, level in dependence(scales, survey.probe, survey.c, on=(1,)).items():
        if level:
            raise ModelError(
                f"Site {name!r} is scaled by a covariate. That would raise each row's density to "
                "a power, and would not weight the row. Pass that column to `fit` as `weights=` or "
                "`frequencies=`. For a known precision, put that in the distribution, as in "
                "Normal(mean, scale / jnp.sqrt(weight))."
            )

    doubtful = {place: one for place, one in layout.levels.items() if not one.ordered}
    if doubtful and (ordered := [*_ordered_sites(survey)]):
        for name, places in evaluate(cells, 1.0 * np.arange(layout.width), survey.c).items():
            for column in (doubtful[place] for place in places.ravel() if place in doubtful):
                raise DataError(
                    f"Site {name!r} takes column {column.key!r} as ordered, but its categories are "
                    f"merely sorted: {abridged(column.levels)}. Declare their order with "
                    "`pd.Categorical(values, categories, ordered=True)`, or a Polars `Enum`."
                )


def _ordered_sites(survey: Survey) -> Iterator[str]:
    """The observed ones. A site that is alone with ordered parameters has them as cut points."""
    observed = survey.start.observed
    cuts = any(
        isinstance(one, type(constraints.ordered_vector)) for one in survey.constraints.values()
    )
    for name, site in observed.items():
        alone = cuts and len(observed) == 1 and not survey.start.latents
        if alone or any(isinstance(one, _ORDERED) for one in ingredients(site["fn"])):
            yield name
