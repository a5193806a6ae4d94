"""log p̃(x) for each row: exact, by quadrature, or by annealed importance sampling."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from sm_latent._jax import compiled
from sm_latent._numbers import as_float, random_key
from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.model import Joint, Params
from sm_latent.sampling.annealing import log_mean
from sm_latent.sampling.hints import Hints
from sm_latent.sampling.modes import MOST_MODES
from sm_latent.sampling.quadrature import TOLERANCE, Grid
from sm_latent.sampling.row_paths import PARTICLES, RowPaths, Weighted

# The temperatures and rounds of each attempt. Between attempts the mixture is refitted.
_ATTEMPTS = (1, 1), (1, 1), (1, 2), (1, 4), (1, 4), (4, 2), (16, 2), (64, 1), (256, 1)
ERROR = 0.05  # A row is done at this error in nats, when its weights are worth about 400 draws.
# A poor mixture understates errors. So the first few attempts must do this much better, and after
# them a lone component is split.
_EARLY, _CAUTION = 3, 0.2
# For one and two dimensions: the nodes along an axis at each attempt, and their reach in widths.
_GRIDS = {1: ((PARTICLES, 8 * PARTICLES), 1e4), 2: ((48, 128), 50)}
_ROWS, _NUMBERS = 256, 1 << 24  # The most rows in a batch, and the most numbers held for them.


class Marginals(NamedTuple):
    """Each row's value, its Monte Carlo error, and whether modes may have been missed."""

    values: np.ndarray
    errors: np.ndarray
    unfinished: np.ndarray


class Integrals(NamedTuple):
    """Each row's value and error, and the attempt that gave them.

    For quadrature there are no `temperatures`, and `rounds` is the place of the grid that served.
    """

    values: np.ndarray
    errors: np.ndarray
    temperatures: np.ndarray
    rounds: np.ndarray


@np.errstate(all="ignore")
def log_marginals(
    bound: BoundModel, params: Params, rows: Row, seed: int, *, quadrature: bool
) -> Marginals:
    """Rows with nothing to integrate are exact, whatever holes other rows have."""
    count, joint = len(rows.x), bound.joint()
    result = Marginals(np.empty(count), np.zeros(count), np.zeros(count, bool))
    exact = ~np.isnan(rows.x).any(1) & (joint.size == 0)
    result.values[exact] = at_zero(bound, params, Row(rows.x[exact], rows.c[exact]))
    for chosen, paths in batches(bound, params, rows, np.flatnonzero(~exact), seed):
        found = integrate(paths, np.ones(len(chosen), bool), quadrature)
        result.values[chosen], result.errors[chosen] = found.values, found.errors
        result.unfinished[chosen] = paths.unfinished
    return result


def at_zero(bound: BoundModel, params: Params, rows: Row) -> np.ndarray:
    """ℓ with u = 0 and the centres in the holes. It is log p̃(x) if nothing is to be integrated."""
    joint, count = bound.joint(), len(rows.x)
    x = as_float(np.where(np.isnan(rows.x), bound.columns.centre, rows.x))
    size = _batch_size(joint.cost, _ROWS if count <= 8 * _ROWS else 32 * _ROWS)
    values, params = np.empty(count), as_float(params)
    for chosen in counted(_parts(np.arange(count), size), "batch"):
        own = np.resize(chosen, size)
        values[chosen] = np.asarray(_at_zero(joint, params, x[own], rows.c[own]))[: len(chosen)]
    return values


def batches(
    bound: BoundModel, params: Params, rows: Row, places: np.ndarray, seed: int, own: Any = None
) -> Iterator[tuple[np.ndarray, RowPaths]]:
    """The paths of the rows at `places`. `own` may give each row an x near one of its modes."""
    hints = Hints(bound)
    size = bound.joint().size + bound.layout.width * np.isnan(rows.x).any()
    parts = _parts(places, _batch_size(size * (16 * PARTICLES + 2 * MOST_MODES * size)))
    for chosen in counted(parts, "batch"):
        rng = np.random.default_rng(random_key(seed, chosen[0], own is None))
        some = Row(rows.x[chosen], rows.c[chosen])
        near = hints.near(some, None if own is None else own[chosen])
        yield chosen, RowPaths(rng, bound, params, some, near)


def _batch_size(numbers: Any, most: int = _ROWS) -> int:
    return min(most, 1 << int(max(_NUMBERS // max(numbers, 1), 1)).bit_length() - 1)


def _parts(places: np.ndarray, size: int) -> list[np.ndarray]:
    return [places[start : start + size] for start in range(0, len(places), size)]


@compiled
def _at_zero(joint: Joint, params: Params, x: Array, c: Array) -> Array:
    u = jnp.zeros(joint.size)
    return jax.vmap(lambda x, c: joint.given(c)(params, x, u, u + 1))(x, c)


def integrate(
    paths: RowPaths, wanted: np.ndarray, quadrature: bool, error: float = ERROR
) -> Integrals:
    """The wanted rows, each by the cheapest method that is accurate enough for it."""
    count, waiting = len(wanted), wanted.copy()
    result = Integrals(*np.full((2, count), np.nan), *np.zeros((2, count), int))
    kinds = np.column_stack([paths.line.sum(1), paths.angles.sum(1)])
    for kind in np.unique(kinds[quadrature & (kinds.sum(1) <= max(_GRIDS))], axis=0):
        for grid in (0, 1):
            if len(rows := np.flatnonzero(waiting & (kinds == kind).all(1))):
                work = partial(_on_grid, grid, None)
                result.values[rows], result.errors[rows] = paths.each(work, rows)
                result.rounds[rows], waiting[rows] = grid, ~(result.errors[rows] < TOLERANCE)
    for attempt, (temperatures, rounds) in enumerate(counted(_ATTEMPTS, "attempt", at_most=True)):
        if not len(rows := np.flatnonzero(waiting)):
            break
        if attempt == _EARLY:
            paths.split(rows)
        found = paths.weighted(rows, temperatures, rounds)
        for whole, part in zip(result, (*estimate(found), temperatures, rounds), strict=True):
            whole[rows] = part
        again = result.errors[rows] > error * (_CAUTION if attempt < _EARLY else 1)
        waiting[rows] = again
        if again.any():
            paths.refit(rows[again], Weighted(*(part[again] for part in found)))
    return result


def estimate(found: Weighted) -> tuple[np.ndarray, np.ndarray]:
    """The log of the mean weight, and its error.

    The control variate (Owen and Zhou 2000) makes it exact for Gaussian modes that are apart.
    """
    values = log_mean(found.log_weights)
    weights = np.exp(found.log_weights - values[:, None])
    centred = found.control - found.control.mean(1, keepdims=True)
    # On angles alone the control is constant but for rounding, and must explain nothing.
    slope = np.nan_to_num((weights * centred).mean(1) / (centred**2).mean(1).clip(min=1e-3))
    adjusted = weights - slope[:, None] * (found.control - 1)
    mean = adjusted.mean(1).clip(min=1 / weights.shape[1])
    return values + np.log(mean), adjusted.std(1) / mean / np.sqrt(weights.shape[1])


def weighted_nodes(paths: RowPaths, rows: np.ndarray, grid: int) -> Weighted:
    """The nodes of randomly shifted grids, as weighted particles."""
    return paths.each(partial(_on_grid, grid, paths.rng), rows)


def _on_grid(which: int, rng: np.random.Generator | None, path: Any) -> Any:
    """Each component takes its share of the integrand, on a grid of its own.

    The result is the integrals and their errors or, with a generator, the weighted nodes.
    """
    base = path.base
    lines, size = base.line[0].sum(), (base.line | base.angles)[0].sum()
    (points, reach), shift = _GRIDS[size], rng.random(size) if rng else 0.5
    grid = Grid.of(np.arange(size) >= lines, points[which], reach, shift)
    order = np.argsort(-2 * base.line - base.angles, axis=1, kind="stable")[:, :size, None]
    roots = np.linalg.inv(base.inverses.astype(float))
    position = base.centres[:, :, None] + grid.nodes @ np.take_along_axis(
        roots.mT, order[:, None], 2
    )
    log_values = np.full(position.shape[:3], -np.inf)
    for component in np.flatnonzero(base.weights.any(0)):
        for start in range(0, len(grid.nodes), PARTICLES):
            here = slice(None), component, slice(start, start + PARTICLES)
            at = path.place(position[here])
            parts = base.components(at.position, np)
            log_values[here] = at.target + parts[:, component] - np.logaddexp.reduce(parts, 1)
    log_values += np.linalg.slogdet(roots)[1][..., None]
    if rng:
        log_weights = (log_values + grid.log_volumes).reshape(len(position), -1)
        position = position.reshape(*log_weights.shape, -1)
        return Weighted(position, 0 * position[..., :1], log_weights, 0 * log_weights[:, :1])
    values, errors = grid.integrate(log_values)
    total = logsumexp(values, 1)
    shares = np.exp(values - total[:, None])
    return total, np.where(shares == 0, 0, shares * errors).sum(1)
