"""The score and curvature of each row's marginal, in the model's units."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import compiled
from sm_latent.data import Row
from sm_latent.model import Joint, Params
from sm_latent.posterior.agreement import Agreement, disagree
from sm_latent.posterior.chains import Draws
from sm_latent.posterior.marginals import ExactMarginal, SampledMarginal, marginal_of
from sm_latent.posterior.motion import Motion, choose_motion
from sm_latent.sampling.row_chains import Conditioned, RowChains

_PATIENCE = 16  # Blocks after which chains that are still apart count as stuck.
_MOST_BLOCKS = 32, 256
_WORK = 500_000  # A dear model gets fewer blocks: about this many over its cost.
_CURVATURE_BLOCKS = 8


class Scores(NamedTuple):
    """Each row's score, whether its chains disagree, and whether its error stayed large."""

    values: np.ndarray
    stuck: np.ndarray
    noisy: np.ndarray


def estimate_scores(rows: Conditioned, tolerance: float) -> Scores:
    """Draws are added until each column's error is within `tolerance` of its scores' size."""
    joint, params = rows.joint, rows.params
    result = Scores(np.empty(rows.x.shape), *np.zeros((2, len(rows.x)), bool))
    for places, batch in rows.batches():
        if joint.size:
            found = _sampled_scores(rows.warm(places, batch), tolerance)
        else:
            values = np.asarray(_exact_scores(joint, params, batch))
            found = Scores(values, *np.zeros((2, len(values)), bool))
        for whole, part in zip(result, found, strict=True):
            whole[places] = part[: places.stop - places.start]
    return result


def _sampled_scores(chains: RowChains, tolerance: float) -> Scores:
    joint, motion, moments = chains.joint, _motion(chains), Agreement()
    for blocks in range(1, int(np.clip(_WORK // joint.cost, *_MOST_BLOCKS)) + 1):
        arguments = chains.params, chains.rows, chains.advance(), chains.bend
        moments = moments.add(_score_draws(joint, motion, *arguments))
        error, size = moments.error, np.sqrt(_usual(moments.mean**2))
        # At a mode the score vanishes, and the spread of its draws gives the only scale.
        allowed = tolerance * np.maximum(size, np.sqrt(_usual(moments.within)) / 4)
        apart = (error > 5 * allowed).any(1) & disagree(moments.r_hat)
        if apart.any() and blocks < _PATIENCE:
            continue
        # Few rows estimate their own error poorly, so they are not trusted with an early stop.
        enough = blocks * tolerance >= 0.08
        if apart.all() or (enough and not ((error[~apart] ** 2).mean(0) > allowed**2).any()):
            break
    noisy = (error > 20 * tolerance * np.maximum(size, np.abs(moments.mean))).any(1)
    # A few rows do not show how large scores usually are.
    return Scores(moments.mean, apart, noisy & ~apart & (len(np.unique(chains.rows.x, axis=0)) > 3))


def _motion(chains: RowChains) -> Motion:
    row = Row(*(part[0] for part in chains.rows))
    return choose_motion(chains.joint, chains.params, row, chains.engine.frame)


def _usual(squares: np.ndarray) -> np.ndarray:
    """Each column's mean, with the few largest values cut down to the next."""
    return np.fmin(squares, np.quantile(np.nan_to_num(squares), 0.98, axis=0, method="lower")).mean(
        0
    )


def objective_terms(rows: Conditioned) -> np.ndarray:
    """Unbiased sᵢ, sᵢ² and cᵢ, with the axes (3, rows, columns)."""
    joint, params = rows.joint, rows.params
    terms = np.empty((len(rows.x), 3, rows.x.shape[1]))
    for places, batch in rows.batches():
        if joint.size:
            chains = rows.warm(places, batch)
            kernel = partial(_terms, joint, _motion(chains), params, batch)
            blocks = [kernel(chains.advance(), chains.bend) for _ in range(_CURVATURE_BLOCKS)]
        else:
            blocks = [_terms(joint, Motion.NOTHING, params, batch, None, None)]
        terms[places] = np.mean(blocks, axis=0)[: places.stop - places.start]
    return terms.swapaxes(0, 1)


def neighbour_ratios(rows: Conditioned) -> Iterator[tuple[slice, np.ndarray]]:
    """ℓ(x′, u) - ℓ(x, u) at draws of u | x, with the axes (rows, draws, neighbours), in batches.

    It is -∞ for a neighbour that does not exist. With nothing to draw, one value is exact.
    """
    joint, params = rows.joint, rows.params
    for places, batch in rows.batches():
        u, bend = np.zeros((len(batch.x), 1, 0)), np.zeros(0)
        if joint.size:
            chains = rows.warm(places, batch)
            u, bend = chains.positions(chains.advance())[:, :, ::4], chains.bend
            u = u.reshape(len(u), -1, joint.size)
        column, values, exists = rows.bound.columns.neighbours(batch.x, np)
        found = _log_ratios(joint, params, batch, column, values, u, bend)
        ratios = np.where(exists[:, None], found, -np.inf)
        yield places, ratios[: places.stop - places.start]


@compiled
def _log_ratios(
    joint: Joint, params: Params, rows: Row, column: Array, values: Array, u: Array, bend: Array
) -> Array:
    def at(row: Row, values: Array, u: Array) -> Array:
        others = jnp.where(column[:, None] == jnp.arange(len(row.x)), values[:, None], row.x)
        found = jax.vmap(lambda x: joint.given(row.c)(params, x, u, bend))(
            jnp.vstack([row.x, others])
        )
        return found[1:] - found[0]

    return jax.vmap(jax.vmap(at, (None, None, 0)))(rows, values, u)


@compiled
def _exact_scores(joint: Joint, params: Params, rows: Row) -> Array:
    return jax.vmap(lambda row: ExactMarginal(joint.given(row.c), params, row.x).score())(rows)


@partial(compiled, static="motion")
def _score_draws(
    joint: Joint, motion: Motion, params: Params, rows: Row, draws: Draws, bend: Array
) -> Array:
    """One unbiased value of the score for each draw."""

    def of_row(row: Row, draws: Draws) -> Array:
        return SampledMarginal(joint.given(row.c), params, row.x, draws, bend, motion).g

    return jax.vmap(of_row)(rows, draws)


@partial(compiled, static="motion")
def _terms(
    joint: Joint, motion: Motion, params: Params, rows: Row, draws: Draws | None, bend: Array
) -> Array:
    def of_row(row: Row, draws: Draws | None) -> Array:
        marginal = marginal_of(joint.given(row.c), params, row.x, draws, bend, motion)
        return jnp.stack([marginal.score(), marginal.squared_error(0.0), marginal.curvature()])

    return jax.vmap(of_row)(rows, draws)
