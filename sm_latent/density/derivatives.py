"""The score and curvature of each row's marginal, in the model's units."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import compiled
from sm_latent._numbers import as_float
from sm_latent.data import Row
from sm_latent.density.conditioned import Conditioned, Source, Stream
from sm_latent.integrals import Nodes
from sm_latent.model import Joint, Marginal, Params
from sm_latent.posterior.agreement import Agreement, disagree
from sm_latent.posterior.chains import Draws
from sm_latent.posterior.marginals import ExactMarginal, SampledMarginal, marginal_of
from sm_latent.posterior.motion import Motion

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
    x = rows.rows.x
    result = Scores(np.empty(x.shape), *np.zeros((2, len(x)), bool))
    for stream in rows.streams():
        if stream.sampled:
            found = _sampled_scores(stream, tolerance)
        else:
            values = np.asarray(_marginals(stream, _score))
            found = Scores(values, *np.zeros((2, len(values)), bool))
        for whole, part in zip(result, found, strict=True):
            whole[stream.places] = part[: len(stream.places)]
    return result


def _sampled_scores(stream: Stream, tolerance: float) -> Scores:
    joint, moments = stream.joint, Agreement()
    for blocks in range(1, int(np.clip(_WORK // joint.cost, *_MOST_BLOCKS)) + 1):
        moments = moments.add(_marginals(stream, _score_draws))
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
    return Scores(moments.mean, apart, noisy & ~apart & (len(np.unique(stream.rows.x, axis=0)) > 3))


def _usual(squares: np.ndarray) -> np.ndarray:
    """Each column's mean, with the few largest values cut down to the next."""
    ceiling = np.quantile(np.nan_to_num(squares), 0.98, axis=0, method="lower")
    return np.fmin(squares, ceiling).mean(0)


def objective_terms(rows: Conditioned) -> np.ndarray:
    """Unbiased sᵢ, sᵢ² and cᵢ, with the axes (3, rows, columns)."""
    terms = np.empty((len(rows.rows.x), 3, rows.rows.x.shape[1]))
    for stream in rows.streams():
        blocks = [_marginals(stream, _terms) for _ in range(_CURVATURE_BLOCKS**stream.sampled)]
        terms[stream.places] = np.mean(blocks, axis=0)[: len(stream.places)]
    return terms.swapaxes(0, 1)


def neighbour_ratios(rows: Conditioned) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """ℓ(x′, u) - ℓ(x, u) at draws of u | x, with the axes (rows, draws, neighbours), in batches.

    It is -∞ for a neighbour that does not exist. With nothing to draw, one value is exact.
    """
    for stream in rows.streams():
        column, values, exists = rows.bound.columns.neighbours(stream.rows.x, np)
        changed = column[:, None] == np.arange(stream.rows.x.shape[1])
        others = as_float(np.where(changed, values[..., None], stream.rows.x[:, None]))
        ratios = np.where(exists[:, None], _marginals(stream, _log_ratios, others), -np.inf)
        yield stream.places, ratios[: len(stream.places)]


def _score(marginal: Marginal) -> Array:
    return marginal.score()


def _score_draws(marginal: SampledMarginal) -> Array:
    """One unbiased value of the score for each draw."""
    return marginal.g


def _terms(marginal: Marginal) -> Array:
    return jnp.stack([marginal.score(), marginal.squared_error(0.0), marginal.curvature()])


def _log_ratios(marginal: Marginal, others: Array) -> Array:
    return marginal.joint_log_ratios(others)


def _marginals(stream: Stream, view: Callable[..., Array], *more: np.ndarray) -> Array:
    """`view` of each row's marginal, from the stream's next draws."""
    inputs = stream.joint, stream.params, stream.rows, stream.advance()
    return _views(view, stream.motion, *inputs, *more)


@partial(compiled, static="view motion")
def _views(
    view: Callable[..., Array],
    motion: Motion,
    joint: Joint,
    params: Params,
    rows: Row,
    source: Source,
    *more: Array,
) -> Array:
    def of_row(row: Row, draws: Draws | Nodes | None, *more: Array) -> Array:
        if source.integrand and isinstance(draws, Nodes):
            return view(source.integrand.marginal(params, row.x, draws, view is _terms), *more)
        inputs = joint.given(row.c), params, row.x
        if view is _terms:  # They follow the support's fields, and the others its axes.
            draws = draws if isinstance(draws, Draws) else None
            return view(marginal_of(*inputs, draws, source.bend, motion))
        if isinstance(draws, Draws):
            return view(SampledMarginal(*inputs, draws, source.bend, motion), *more)
        return view(ExactMarginal(*inputs), *more)

    return jax.vmap(of_row)(rows, source.draws, *more)
