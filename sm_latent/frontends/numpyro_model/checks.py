"""Refusals of models whose log joint would not be the function of one row that was meant."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import dependence
from sm_latent._jax import evaluate
from sm_latent.data import Layout
from sm_latent.errors import DataError, ModelError
from sm_latent.frontends.numpyro_model.survey import Survey
from sm_latent.geometry import Support

# Away from the start, where a coefficient of zero would hide whatever it multiplies.
_MOVE, _LEVEL = 0.2, 0.3
_INDICES = 10_000  # The least number of a plate's indices that are tried.


def _terms_at_probe(survey: Survey, option: str) -> Callable[[Array], dict[str, Array]]:
    """Each site's term on the probe row, as a function of one option of `Run`."""
    x, c = survey.probe[None], survey.c[None]
    return lambda value: survey.run(
        jnp.asarray(x), jnp.asarray(c), [_LEVEL], _MOVE, **{option: value}
    ).terms()


def check_not_random(survey: Survey) -> None:
    """Refuse a model that uses `prng_key` for more than its parameters' starting values."""
    terms = _terms_at_probe(survey, "key")
    for name, level in dependence(terms, np.zeros(2, np.uint32), on=(0,)).items():
        if level:
            raise ModelError(
                f"Site {name!r} depends on a random draw, from `numpyro.prng_key()` or from a site "
                "that `block` hides, which would be frozen at one value. Make the draw a latent "
                "with `numpyro.sample`, or turn it off, as with dropout."
            )


def check_no_stray_columns(survey: Survey, layout: Layout, x_keyword: str | None) -> None:
    """Refuse a regression that names one column, and whose scalar site would take in others too."""
    for name, site in survey.start.observed.items():
        meant = [label for label in layout.labels or () if label in (name, x_keyword)]
        if meant and site["fn"].shape() == () and np.size(site["value"]) == layout.width:
            raise DataError(
                f"Site {name!r} is for one number, and seems meant for column {meant[0]!r}, but x "
                f"holds every column that is not given: {layout.names}. Drop the others, or name "
                "them in `given=` or `clusters=`. Or, to model them all alike, use `.expand`."
            )


def check_discrete_are_declared(read: Support, declared: Support, layout: Layout) -> None:
    """Refuse a `support` that makes a column continuous, though a discrete site observes it."""
    for column in range(layout.width):
        if read.geometry(column).discrete and not declared.geometry(column).discrete:
            raise ModelError(
                f"A discrete site observes {layout.describe(column)}, but `support` makes it "
                "continuous. A given support replaces that of every site, so name this column too."
            )


def check_index_is_unused(survey: Survey) -> None:
    """Refuse a model that looks something up by a row's place in the plate."""
    terms = _terms_at_probe(survey, "first")
    if not any(dependence(terms, 0, on=(0,)).values()):
        return
    # The index may pick the row itself, as in x[i]. That is the same for every i.
    indices = np.linspace(0, max(survey.start.plate_size or 0, _INDICES) - 1, _INDICES).astype(
        np.int32
    )
    for name, values in evaluate(lambda indices: jax.lax.map(terms, indices), indices).items():
        if len(np.unique(values[np.isfinite(values)])) != 1:
            raise ModelError(
                f"Site {name!r} depends on the index of plate {survey.model.plate!r}, but rows are "
                "fitted in any order. Put what the index looks up in the table, and name those "
                "columns in `given=`."
            )
