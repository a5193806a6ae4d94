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

_LEAST_BLOCKS, _PATIENCE, _MOST_BLOCKS = 2, 16, (32, 256)
_WORK = 500_000  # A dear model gets fewer blocks: about this many over its cost.
_CURVATURE_BLOCKS = 8


class Scores(NamedTuple):
    """Each row's score, and whether its error is still many times too large."""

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
        for _ in range(int(np.clip(_WORK // (joint.cost * chains.thinning), *_MOST_BLOCKS))):
            arguments = params, x, chains.advance(), chains.bend
            moments.add(np.asarray(_score_draws(joint, chains.engine.frame, *arguments)))
            # At a mode the score vanishes, and the spread of its draws gives the only scale.
            allowed = tolerance * np.sqrt(
                np.maximum(_usual(moments.mean**2), _usual(moments.within) / 16)
            )
            large = (moments.error > 5 * np.maximum(allowed, tolerance * np.abs(moments.mean))).any(
                1
            )
            # More draws do not help chains that stay apart.
            stuck = large & (moments.r_hat > 1.5) & (moments.blocks >= _PATIENCE)
            if moments.blocks >= _LEAST_BLOCKS and (
                stuck.all()
                or not (large > stuck).any()
                and not (_usual(moments.error[~stuck] ** 2) > allowed**2).any()
            ):
                break
        values[places], doubtful[places] = moments.mean[:count], large[:count]
    return Scores(values, doubtful)


def _usual(squares: np.ndarray) -> np.ndarray:
    """Each column's mean, with the few largest values cut down to the next."""
    return np.fmin(squares, np.quantile(np.nan_to_num(squares), 0.98, axis=0, method="lower")).mean(
        0
    )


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
