"""The score and curvature of each row's marginal, in the model's units."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import compiled
from sm_latent._numbers import as_float
from sm_latent.model import Joint, Marginal, Params
from sm_latent.posterior.chains import Draws
from sm_latent.posterior.marginals import ExactMarginal, SampledMarginal
from sm_latent.sampling.row_chains import Agreement, Conditioned, RowChains

_PATIENCE = 16  # Blocks after which chains that are still apart count as stuck.
_MOST_BLOCKS = 32, 256
_MEMORY = 0.7  # A mean needs no independent draws, so it thins only very slow chains.
_WORK = 500_000  # A dear model gets fewer blocks: about this many over its cost.
_CURVATURE_BLOCKS = 8


class Scores(NamedTuple):
    """Each row's score, whether its chains disagree, and whether its error stayed large."""

    values: np.ndarray
    stuck: np.ndarray
    noisy: np.ndarray


def estimate_scores(rows: Conditioned, tolerance: float) -> Scores:
    """Draws are added until each column's error is within `tolerance` of its scores' size."""
    joint, params = rows.joint, as_float(rows.params)
    result = Scores(np.empty(rows.x.shape), *np.zeros((2, len(rows.x)), bool))
    for places, x in rows.batches():
        if joint.size:
            found = _sampled_scores(rows.warm(places, x, _MEMORY), tolerance)
        else:
            found = Scores(
                np.asarray(_exact_scores(joint, params, x)), *np.zeros((2, len(x)), bool)
            )
        for whole, part in zip(result, found, strict=True):
            whole[places] = part[: places.stop - places.start]
    return result


def _sampled_scores(chains: RowChains, tolerance: float) -> Scores:
    joint, moments = chains.joint, Agreement()
    for blocks in range(
        1, int(np.clip(_WORK // (joint.cost * chains.thinning), *_MOST_BLOCKS)) + 1
    ):
        arguments = chains.params, chains.x, chains.advance(), chains.bend
        moments.add(np.asarray(_score_draws(joint, chains.engine.frame, *arguments)))
        error, size = moments.error, np.sqrt(_usual(moments.mean**2))
        # At a mode the score vanishes, and the spread of its draws gives the only scale.
        allowed = tolerance * np.maximum(size, np.sqrt(_usual(moments.within)) / 4)
        apart = (error > 5 * allowed).any(1) & (moments.r_hat > 1.1 + 2 / blocks)
        if apart.any() and blocks < _PATIENCE:
            continue
        # Few rows estimate their own error poorly, so they are not trusted with an early stop.
        enough = blocks * tolerance >= 0.08
        if apart.all() or (enough and not ((error[~apart] ** 2).mean(0) > allowed**2).any()):
            break
    noisy = (error > 20 * tolerance * np.maximum(size, np.abs(moments.mean))).any(1)
    # A few rows do not show how large scores usually are.
    return Scores(moments.mean, apart, noisy & ~apart & (len(np.unique(chains.x, axis=0)) > 3))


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


@compiled
def _exact_scores(joint: Joint, params: Params, x: Array) -> Array:
    return jax.vmap(lambda x: ExactMarginal(joint, params, x).score())(x)


@partial(compiled, static="moving")
def _score_draws(
    joint: Joint, moving: bool, params: Params, x: Array, draws: Draws, bend: Array
) -> Array:
    """One unbiased value of the score for each draw."""
    return jax.vmap(
        lambda x, draws: SampledMarginal(joint, params, x, draws, bend, moving=moving).g
    )(x, draws)


@partial(compiled, static="moving")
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
