"""Where else a row's modes may lie: at training rows like it, and at its latents' own draws."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import Program, compiled
from sm_latent._numbers import as_float
from sm_latent.data import Row
from sm_latent.data.units import mean_and_spread
from sm_latent.integrals.climbing import first_mode
from sm_latent.integrals.integrand import TILE, Chart, Integrand, Integrands, Shape
from sm_latent.model import Params

_CANDIDATES = 2048  # Training rows among which the nearest are sought.


def hints(rng: np.random.Generator, rows: Integrands, count: int) -> np.ndarray:
    """So many points of each kind for each row. They are NaN where there is nothing to go by."""
    bound, size = rows.bound, rows.integrand.joint.size
    blank = np.full((len(rows), count, len(rows.integrand.kinds)), np.nan)
    found = [blank[:, :0]]
    if rows.integrand.size > size:
        found.append(blank.copy())
        found[-1][..., :-1] = _training_rows(rows, count)
    if size and bound.suggest:
        found.append(blank.copy())
        keys = rng.integers(2**32, size=(len(rows), count, 2), dtype=np.uint32)
        found[-1][..., :size] = rows.tiled(partial(_suggest, bound.suggest), TILE, keys)
    return rows.position(np.take_along_axis(np.hstack(found), rows.chart.places[:, None], 2))


def _training_rows(rows: Integrands, count: int) -> np.ndarray:
    """Those nearest in the cells and covariates that each row has, after their latents' modes."""
    bound, columns = rows.bound, rows.bound.columns
    chosen = np.random.default_rng(0).permutation(len(bound.sample))[:_CANDIDATES]
    x, c = bound.typical_rows(chosen), bound.sample.covariates(chosen)
    centre, spread = mean_and_spread(np.hstack([x, c]))
    mine, others = ((np.hstack(part) - centre) / spread for part in (rows.chart[:2], (x, c)))
    distances = ~np.isnan(mine) @ others.T**2 - 2 * np.nan_to_num(mine) @ others.T
    nearest = np.argpartition(distances, min(count, len(x)) - 1)[:, np.arange(count) % len(x)]
    used, places = np.unique(nearest, return_inverse=True)
    parts = [columns.natural(x[used]) - np.where(columns.discrete, columns.support.lower, 0)]
    if size := rows.integrand.joint.size:
        whole = Integrand.of(bound, Shape(size, 0, 1))
        complete = as_float(Row(np.where(bound.unpeeled, x, np.nan)[used], c[used]))
        own, mode = first_mode(Integrands.of(bound, whole, rows.params, complete))
        parts.insert(0, own.natural(mode.means)[:, 0])
    return np.hstack(parts)[places]


@compiled
def _suggest(
    draw: Program, integrand: Integrand, params: Params, chart: Chart, keys: Array
) -> Array:
    x = jnp.where(jnp.isnan(chart.x), integrand.columns.centre, chart.x)
    return jax.vmap(jax.vmap(draw, (0, None, None, None)), (0, None, 0, 0))(
        keys, params, x, chart.c
    )
