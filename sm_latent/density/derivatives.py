"""The score and curvature of each row's marginal, in the model's units."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._staging import as_float
from sm_latent.density.row_chains import Agreement, Conditioned
from sm_latent.model import Joint, Marginal, Params
from sm_latent.posterior.chains import Draws
from sm_latent.posterior.marginals import ExactMarginal, SampledMarginal

_LEAST_BLOCKS, _MOST_BLOCKS = 2, 256
_WORK = 500_000  # A dear model gets fewer blocks: about this many over its cost.
_CURVATURE_BLOCKS = 8


class Scores(NamedTuple):
    """Each row's score, and whether its chains disagree by enough to matter."""

    values: np.ndarray
    doubtful: np.ndarray


def estimate_scores(rows: Conditioned, tolerance: float) -> Scores:
    """Draws are added until each column's error is within `tolerance` of its scores' size."""
    joint, params = rows.joint, as_float(rows.params)
    values, doubtful = np.empty(rows.x.shape), np.zeros(len(rows.x), bool)
    for places, x in rows.batches():
        count = places.stop - places.start
        if not joint.size:
            values[places] = np.asarray(_exact_scores(joint, params, x))[:count]
            continue
        chains, moments = rows.warm(places, x), Agreement()
        while moments.blocks < np.clip(_WORK // joint.cost, 32, _MOST_BLOCKS):
            draws = chains.advance()
            moments.add(
                np.asarray(_score_draws(joint, chains.engine.frame, params, x, draws, chains.bend))
            )
            # At a mode the score vanishes, and the spread of its draws gives the only scale.
            size = np.sqrt(np.maximum((moments.mean**2).mean(0), moments.within.mean(0) / 16))
            error = np.sqrt((moments.error**2).mean(0))
            if moments.blocks >= _LEAST_BLOCKS and not (error > tolerance * size).any():
                break
        values[places] = moments.mean[:count]
        large = (moments.error > 5 * tolerance * size).any(1)
        stuck = moments.r_hat > 1.1 + 2 / moments.blocks
        noisy = (moments.error > 5 * tolerance * size)[:, error > 5 * tolerance * size].any(1)
        doubtful[places] = ((large & stuck) | noisy)[:count]
    return Scores(values, doubtful)


def objective_terms(rows: Conditioned) -> np.ndarray:
    """Unbiased sᵢ, sᵢ² and cᵢ, with the axes (3, rows, columns)."""
    joint, params = rows.joint, as_float(rows.params)
    terms = np.empty((len(rows.x), 3, rows.x.shape[1]))
    for places, x in rows.batches():
        if joint.size:
            chains = rows.warm(places, x)
            kernel = partial(_terms, joint, chains.engine.frame, params, x)
            blocks = [kernel(chains.advance(), chains.bend) for _ in range(_CURVATURE_BLOCKS)]
        else:
            blocks = [_terms(joint, False, params, x, None, None)]
        terms[places] = np.mean(blocks, axis=0, dtype=float)[: places.stop - places.start]
    return terms.swapaxes(0, 1)


@jax.jit
def _exact_scores(joint: Joint, params: Params, x: Array) -> Array:
    return jax.vmap(lambda x: ExactMarginal(joint, params, x).score())(x)


@partial(jax.jit, static_argnames="moving")
def _score_draws(
    joint: Joint, moving: bool, params: Params, x: Array, draws: Draws, bend: Array
) -> Array:
    """One unbiased value of the score for each draw."""
    return jax.vmap(
        lambda x, draws: SampledMarginal(joint, params, x, draws, bend, moving=moving).g
    )(x, draws)


@partial(jax.jit, static_argnames="moving")
def _terms(
    joint: Joint, moving: bool, params: Params, x: Array, draws: Draws | None, bend: Array
) -> Array:
    def row(x: Array, draws: Draws | None) -> Array:
        marginal: Marginal = (
            ExactMarginal(joint, params, x)
            if draws is None
            else SampledMarginal(joint, params, x, draws, bend, moving=moving)
        )
        return jnp.stack([marginal.score(), marginal.squared_error(0.0), marginal.curvature()])

    return jax.vmap(row)(x, draws)
