"""The integral of a Gaussian over unknowns that are real or positive, as in the poster's model.

Expectation propagation replaces each wall z > 0 by a Gaussian *site* (Cunningham, Hennig and
Lacoste-Julien 2011). The unknowns are then drawn one at a time, each with its true wall in place of
its site, as Genz (1992) draws them with no sites. The sites let each draw allow for
the walls that are still to come, so the weights are nearly even. Their mean is unbiased whatever
the sites are, and for fixed uniform numbers it is smooth in θ, sites and all.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtri

from sm_latent._jax import compiled
from sm_latent._numbers import Numbers
from sm_latent.integrals.integrand import (
    BENT,
    Chart,
    Integrand,
    Integrands,
    batch_size,
    in_batches,
    unbent,
)
from sm_latent.model import Params
from sm_latent.model.sparsity import SHARP

FEWEST = 4  # Points of a row in a fit. Each level of its rule doubles them.
_SWEEPS, _MANY = (3, 16), 256  # Of expectation propagation: with fewer points, and with so many.
_DAMPING = 0.8  # All sites change at once, so full steps can cycle.
_FIRST = 1e-4  # Of its own precision: a site's start. Only walls may hold a singular Gaussian in.
_TAIL = 10.0  # Deviations beyond which the normal law's tail is taken as an exponential one.
_LEAST = 2.0**-24  # The uniform number that is nearest to 0 or 1.
_MOST_ROWS = 64  # In a compiled call.


def log_mass(
    integrand: Integrand, params: Params, chart: Chart, count: int, like: Chart | None = None
) -> Array:
    """From `count` points. Each row has random numbers of its own, which are always the same.

    Rows that are `like` one other in their holes have its Hessian, which is then taken only once.
    """
    cells = jnp.nan_to_num(stop_gradient(jnp.append(chart.x, chart.c)).astype(np.float32))
    bits = cells.view(np.uint32) * np.arange(1, 2 * len(cells), 2, dtype=np.uint32)
    key = jax.random.key(bits.sum(dtype=np.uint32))
    # A Latin hypercube, shifted at random.
    strata = np.random.default_rng(0).permuted(np.indices((count, integrand.size))[0], axis=0)
    uniforms = (strata / count + jax.random.uniform(key, (integrand.size,), np.float32)) % 1
    sweeps = _SWEEPS[count >= _MANY]
    return jax.nn.logsumexp(_points(integrand, params, sweeps, chart, uniforms, like)[1])


@np.errstate(all="ignore")
def weighted_points(
    rng: np.random.Generator, rows: Integrands, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """So many for each row, the logs of weights that add up to its integral, and their variance."""
    size = batch_size(rows.integrand.size * (rows.integrand.size + count), _MOST_ROWS)
    uniforms = rng.random((len(rows), count, rows.integrand.size)).astype(rows.chart.x.dtype)
    kernel = partial(_batch, rows.integrand, rows.params, _SWEEPS[count >= _MANY])
    z, log_weights = in_batches(kernel, size if len(rows) > 1 else 1, rows.chart, uniforms)
    weights = np.exp(log_weights - log_weights.max(1, keepdims=True))
    points = np.where(rows.kinds == BENT, unbent(z, rows.chart.bend[:, None]), z)
    return points, log_weights, weights.var(1) / weights.mean(1) ** 2


@compiled
def _batch(
    integrand: Integrand, params: Params, sweeps: int, chart: Chart, uniforms: Numbers
) -> tuple[Array, Array]:
    return jax.vmap(partial(_points, integrand, params, sweeps))(chart, uniforms)


def _points(
    integrand: Integrand,
    params: Params,
    sweeps: int,
    chart: Chart,
    uniforms: Numbers,
    like: Chart | None = None,
) -> tuple[Array, Array]:
    """The unknowns' own values and their log weights, which are NaN if no Gaussian is near."""
    like, at = like or chart, partial(integrand, params)
    like, centre = like._replace(bend=SHARP + 0 * like.bend), like.origin + 1
    value, slope = jax.value_and_grad(at, 1)(like._replace(x=chart.x, c=chart.c), centre)
    precision = -jax.hessian(at, 1)(like, centre)
    # From here on, the log integrand is value + pull·z - ½ zᵀ precision z.
    pull = slope + precision @ centre
    value -= (slope + pull) @ centre / 2
    # The last unknown is drawn first. Reversed, cells then follow the latents, and add no noise.
    precision, pull, places = jnp.flip(precision), jnp.flip(pull), jnp.flip(like.places)
    walls, sites = jnp.take(integrand.kinds, places) == BENT, jnp.zeros((2, len(pull)))
    walled = BENT in integrand.present
    with jax.disable_jit(False):  # `inlined` would unroll the loops.
        if walled:
            sites = sites.at[0].set(_FIRST * walls * jnp.diag(precision))
            sweep = partial(_sweep, precision, pull, walls)
            sites = jax.lax.fori_loop(0, sweeps, lambda _, sites: sweep(sites), sites)
        root = _root(precision, sites)
        white = solve_triangular(root, pull + sites[1], lower=True)
        uniforms = jnp.clip(uniforms, _LEAST, 1 - _LEAST).astype(white.dtype).T
        each = np.arange(len(pull)), root, jnp.diag(root), sites.T, walls, uniforms
        z, gains = jax.lax.scan(_draw, white[:, None] + 0 * uniforms, each, reverse=True)[1]
    value += (white**2 + np.log(2 * np.pi)).sum() / 2 - jnp.log(jnp.diag(root)).sum()
    gains = gains.sum(0) if walled else 0 * uniforms[0]
    return z[::-1].T, value + gains - np.log(len(gains))


def _root(precision: Array, sites: Array) -> Array:
    return jnp.linalg.cholesky(precision + jnp.diag(sites[0]), symmetrize_input=False)


def _sweep(precision: Array, pull: Array, walls: Array, sites: Array) -> Array:
    """Each site, as a precision and a pull, moves to match the mean and variance of its wall."""
    inverse = solve_triangular(_root(precision, sites), jnp.eye(len(pull)), lower=True)
    mean = ((inverse * (pull + sites[1])).sum(1)[:, None] * inverse).sum(0)
    cavity = jnp.stack([1 + 0 * mean, mean]) / (inverse**2).sum(0) - sites
    near, width, inside, _ = _cut(*cavity)
    hazard = jnp.exp(-(near**2) / 2 - jnp.log(inside)) / np.sqrt(2 * np.pi)
    mean, variance = width * (near + hazard), width**2 * (1 - hazard * (near + hazard))
    wanted = jnp.stack([1 + 0 * mean, mean]) / variance - cavity
    return sites + _DAMPING * jnp.where(walls, wanted - sites, 0)


def _draw(white: Array, given: tuple) -> tuple[Array, tuple[Array, Array]]:
    """Unknown i of each point, given those after it, and the gain in the point's log weight."""
    i, row, scale, site, wall, uniforms = given
    near, width, inside, log_inside = _cut(scale**2 - site[0], scale * white[i] - site[1])
    quantiles = _quantile(uniforms * jnp.where(wall, inside, 1))
    z = jnp.where(wall, width * (near - quantiles), (white[i] - quantiles) / scale)
    gains = jnp.where(wall, log_inside - white[i] ** 2 / 2 + jnp.log(scale), 0)
    return white - row[:, None] * z, (z, gains)


def _cut(precision: Array, pull: Array) -> tuple[Array, ...]:
    """exp(pull·z - ½ precision z²) on z > 0, as a normal law of no more than `_TAIL` deviations.

    The results are its mean in widths, its width, its chance of z > 0, and log(integral / √2π).
    """
    width = jax.lax.rsqrt(precision)
    near, share = jnp.maximum(pull * width, -_TAIL), _TAIL / jnp.maximum(-pull * width, _TAIL)
    inside, width = jax.lax.erfc(-near / np.sqrt(2)) / 2, width * share
    return near, width, inside, jnp.log(inside * width) + near**2 / 2 + (1 - share**2) / _TAIL**2


@jax.custom_jvp
def _quantile(chance: Array) -> Array:
    """That of the normal law. JAX's own is differentiated through its polynomials, far slower."""
    return ndtri(chance)


_quantile.defjvps(lambda change, value, _: change * np.sqrt(2 * np.pi) * jnp.exp(value**2 / 2))
